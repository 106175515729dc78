"""Runs `finetune`, asks transformers for the taught answers, and repeats the recipe in PyTorch.

Other flags go to `finetune`. The data must be JSON Lines with "messages". PyTorch gets the same
sequences in each step, but one to a row, so that the comparison also checks the packing.
examples/island.jsonl suits it: conversations that a model wrote, about an invented island.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from jaxoffload import __main__
from jaxoffload.finetune import preparing, recipe
from jaxoffload.finetune.data.packing import Batch
from jaxoffload.finetune.running.output import METRICS
from jaxoffload.finetune.settings import Settings, parse
from jaxoffload.finetune.start import Start


def answers(folder: Path, data: Path) -> Iterator[tuple[str, str]]:
    """Each conversation's last answer, as taught and as generated until the model stops."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for line in data.read_text().splitlines():
        *asked, taught = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
        answer = tokens[prompt["input_ids"].shape[1] :]
        yield taught["content"], str(tokenizer.decode(answer, skip_special_tokens=True))


def unpacked(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and targets, padded on the right, where no real token sees them."""
    labels = np.where(batch["weights"] > 0, batch["targets"], -100)
    places = [
        (row, segments == segment)
        for row, segments in enumerate(batch["segments"])
        for segment in range(1, segments.max() + 1)
    ]
    pad = lambda values, fill: torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(values[place]).long() for place in places], True, fill
    )
    return pad(batch["tokens"], 0), pad(labels, -100)


def _on_disk(like: torch.Tensor, folder: Path | None) -> torch.Tensor:
    with tempfile.TemporaryFile(dir=folder) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=tuple(like.shape)))


def pytorch_losses(settings: Settings) -> Iterator[float]:
    split = preparing.prepare(Start(settings)).split
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    groups = [
        {"params": [x for x in model.parameters() if (x.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, settings.weight_decay), (False, 0.0))
    ]
    (b1, b2), schedule = settings.adam_betas, recipe.schedule(settings, split.steps)
    optimizer = torch.optim.AdamW(groups, betas=(b1, b2), fused=True)
    for weight in model.parameters() if settings.state_dir else ():
        moments = {name: _on_disk(weight, settings.state_dir) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = moments | {"step": torch.zeros(())}
    for step in range(split.steps):
        rows = split.epochs.rows_of(step)
        tokens, targets = unpacked(split.training.batch(rows, len(rows)))
        loss = torch.nn.functional.cross_entropy(
            model(tokens).logits.flatten(0, 1), targets.ravel()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or np.inf)
        for group in optimizer.param_groups:
            group["lr"] = float(schedule(step))
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--compared", type=int, help="how many of the steps PyTorch takes")
    args, arguments = parser.parse_known_args()
    if status := __main__.main(["finetune", *arguments]):
        return status
    settings = parse(arguments)
    assert settings.output and settings.data
    pairs = list(answers(settings.output, settings.data[0]))
    for taught, generated in pairs:
        print(f"{'same' if taught == generated else f'not {taught!r}'}: {generated!r}")
    print(f"{sum(a == b for a, b in pairs)} of {len(pairs)} answers are as taught", flush=True)

    lines = (settings.output / METRICS).read_text().splitlines()
    ours, differences = (json.loads(line)["loss"] for line in lines), []
    print("| Step | jaxoffload | PyTorch |\n|---|---|---|")
    both = zip(ours, pytorch_losses(settings), strict=True)
    for step, pair in enumerate(itertools.islice(both, args.compared), 1):
        print(f"| {step} | {pair[0]:.5f} | {pair[1]:.5f} |", flush=True)
        differences.append(abs(pair[0] - pair[1]))
    print(f"The largest difference is {max(differences):.1e}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
