"""How long `finetune` takes to load conversations, beside `datasets.map` with the same tokenizer.

    python -m benchmarks.data --text tinyshakespeare.txt --counts 10000 50000

Each has three questions and answers, cut from the text at random. Every run has its own process.
`datasets` reads the JSON Lines file, and then renders and tokenizes it in batches. That makes no
mask for the loss, so it does less than we do.
"""

import argparse
import datetime
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write(path: Path, text: str, count: int) -> None:
    draw = random.Random(0)

    def turn(role: str, longest: int) -> dict[str, str]:
        start = draw.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + draw.randrange(20, longest)].strip()}

    with path.open("w") as file:
        for _ in range(count):
            turns = [turn(*x) for x in [("user", 200), ("assistant", 600)] * 3]
            print(json.dumps({"messages": turns}), file=file)


def ours(model: str, path: Path) -> Callable[[], int]:
    from jaxoffload.finetune.data import dataset, finding, tokenizing
    from jaxoffload.llm.hub import loading

    tokens = tokenizing.Encoder(loading.load_tokenizer(model), model, 2048, datetime.date.today())
    return lambda: dataset.load(finding.Selection([path]), tokens, path.parent).ids.size


def theirs(model: str, path: Path) -> Callable[[], int]:
    import datasets
    import pyarrow.compute
    import tokenizers
    import transformers

    from jaxoffload.llm.hub import loading

    datasets.disable_progress_bars()
    same = loading.load_tokenizer(model)  # AutoTokenizer would drop a step of SmolLM2's.
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(same.document)),
        chat_template=same.chat_template,
        **same.named_tokens,
    )

    def tokenize(batch: dict[str, list]) -> dict[str, list]:
        return {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    def run() -> int:
        data = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "cache"))
        data = data.map(tokenize, batched=True, remove_columns="messages", new_fingerprint="ids")
        return pyarrow.compute.sum(pyarrow.compute.list_value_length(data.data["ids"])).as_py()

    return run


def measure(prepare: Callable[[str, Path], Callable[[], int]], model: str, path: Path) -> str:
    run = prepare(model, path)
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    wall, cpu, before = time.perf_counter(), time.process_time(), peak()
    tokens = run()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{wall:.1f} | {cpu:.1f} | {peak() - before:,.0f} | {tokens:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="any long text in English")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 50_000])
    flags = parser.parse_args()
    print("| Conversations | Loader | Seconds | CPU seconds | Peak memory added, MiB | Tokens |")
    for count in flags.counts:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "chats.jsonl", flags.text.read_text(), count)
            for name, prepare in (("jaxoffload", ours), ("`datasets.map`", theirs)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    row = process.submit(measure, prepare, flags.model, path).result()
                print(f"| {count:,} | {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
