"""`finetune --objective dpo` beside TRL's DPOTrainer, on a tiny random Llama in float32.

It needs `pip install trl`, and the hub for a tokenizer. Each step takes all the pairs, so the two
need not agree on an order. The pairs are plain text: after a chat template, TRL also scores the
line break that follows the end of the turn.
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl

from benchmarks.two_stages import MODEL, PAIRS
from jaxoffload import __main__, llm
from jaxoffload.finetune.running.output import METRICS

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
STEPS, RATE, BETA, TOLERANCE = 20, 1e-3, 0.1, 1e-4
NAMES = {"loss": "loss", "margin": "rewards/margins", "grad_norm": "grad_norm"}


def ours(folder: Path, pairs: list[dict[str, str]]) -> list[dict[str, float]]:
    (folder / "pairs.json").write_text(json.dumps(pairs))
    files = {"model": "model", "data": "pairs.json", "output": "ours"}
    flags = f"--objective dpo --beta {BETA} --steps {STEPS} --learning-rate {RATE} --warmup 0 "
    flags += "--schedule constant --no-chat-template --seq-len 48 --accumulate 2 --dtype float32"
    paths = [f"--{flag}={folder / name}" for flag, name in files.items()]
    if status := __main__.main(["finetune", *paths, *flags.split()]):
        sys.exit(status)
    return list(map(json.loads, (folder / "ours" / METRICS).read_text().splitlines()))


def theirs(folder: Path, pairs: list[dict[str, str]]) -> list[dict[str, float]]:
    config = trl.DPOConfig(
        output_dir=str(folder / "theirs"),
        beta=BETA,
        max_steps=STEPS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        per_device_train_batch_size=len(pairs),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, reference = (load(folder / "model", dtype=torch.float32) for _ in range(2))
    trainer = trl.DPOTrainer(
        model,
        reference,
        args=config,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "model"),
    )
    trainer.train()
    return trainer.state.log_history[:STEPS]


def main() -> int:
    pairs = list(map(json.loads, PAIRS.read_text().splitlines()))
    pairs = [x | {side: " " + x[side] for side in ("chosen", "rejected")} for x in pairs]
    tokenizer = llm.load_tokenizer(MODEL)
    model = llm.describe({"model_type": "llama", "vocab_size": tokenizer.size} | SIZES)
    with tempfile.TemporaryDirectory() as name:
        llm.export(Path(name, "model"), model, model.random_params(), tokenizer, dtype="float32")
        records = list(zip(ours(Path(name), pairs), theirs(Path(name), pairs), strict=True))
    print("| Step | jaxoffload | TRL |\n|---|---|---|")
    for a, b in records:
        print(f"| {a['step']} | {a['loss']:.6f} | {b['loss']:.6f} |")
    worst = {x: np.max([abs(a[x] - b[y]) for a, b in records]) for x, y in NAMES.items()}
    print("The largest differences:", ", ".join(f"{x} {y:.1e}" for x, y in worst.items()))
    return int(not all(x < TOLERANCE for x in worst.values()))


if __name__ == "__main__":
    sys.exit(main())
