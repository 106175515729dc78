"""LoRA from examples/island_lora.yaml, continued once, and asked through `peft` and once merged."""

import argparse
from pathlib import Path

from benchmarks.against_pytorch import answers
from jaxoffload import __main__, finetune

CONFIG, DATA = Path("examples/island_lora.yaml"), Path("examples/island.jsonl")


def report(name: str, folder: Path) -> None:
    """`transformers` hands an adapter's folder to `peft`."""
    pairs = list(answers(folder, DATA))
    print(f"| {name} | {sum(a == b for a, b in pairs)} of {len(pairs)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    finetune.run(config=CONFIG, output=output)
    report("The adapter after 3 epochs", output)
    finetune.run(config=CONFIG, output=output, continue_=True, epochs=10, schedule="cosine")
    report("Continued to 10", output)
    if status := __main__.main(["export", "--output", str(output), "--merge"]):
        raise SystemExit(status)
    report("Merged, in bfloat16", output / "merged")


if __name__ == "__main__":
    main()
