"""Fine-tunes in each of the example's modes, side by side. All flags go to the example."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/train_gpt_flax.py"
MODES = ("optax", "dropin", "offload", "delayed")


def run(mode: str, flags: list[str]) -> tuple[list[dict[str, float]], int]:
    """The run's metrics and its peak resident bytes."""
    with tempfile.NamedTemporaryFile("r") as metrics:
        own = ["--mode", mode, "--metrics", metrics.name, "--sample-tokens", "0"]
        with subprocess.Popen([sys.executable, EXAMPLE, *flags, *own], stdout=sys.stderr) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"--mode {mode} failed")
        return list(map(json.loads, metrics)), usage.ru_maxrss * 1024


def main() -> None:
    _, flags = argparse.ArgumentParser(description=__doc__).parse_known_args()
    for mode in MODES:
        records, peak = run(mode, flags)
        losses = {r["step"]: f"{r['val_loss']:.3f}" for r in records if "val_loss" in r}
        seconds = statistics.median(r["seconds"] for r in records[len(records) // 2 :])
        if mode == MODES[0]:
            steps = " | ".join(f"Loss at {step}" for step in losses)
            print(f"| Mode | {steps} | Step | Peak host memory |\n{'|---' * (len(losses) + 3)}|")
        cells = [mode, *losses.values(), f"{1e3 * seconds:,.0f} ms", f"{peak / 2**30:.1f} GiB"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
