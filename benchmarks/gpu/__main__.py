"""Checks results, memory and speed on this machine's GPU, offline, and writes one JSON report."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gpt

ROUTES = (
    "optax",
    "recipe",
    "dropin",
    "synchronous",
    "delayed",
    "streamed",
    "direct",
    "hidden",
    "packed",
)
UNTIMED = ("parity", *(f"planned {route}" for route in ROUTES[3:]))
CAPPED = ("capped optax", "capped synchronous")
TIMED = (
    "transfers",
    "transfers direct",
    "gradient_alone",
    *(f"training {route}" for route in ROUTES),
    "llama",
)
EXTRA = ("training compact", "training callback")
CAPPED_BATCH_SIZE = 2
DEFAULT_FRACTION = 0.75  # Of the GPU, that JAX takes.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, parts = parser.add_argument, [*UNTIMED, *CAPPED, *TIMED]
    add("--preset", choices=gpt.PRESETS, default="1b")
    add("--batch-size", type=int, default=32)
    add("--cap-gib", type=float, default=8, help="device memory for the capped parts")
    add("--parts", nargs="+", choices=[*parts, *EXTRA], default=parts, metavar="PART")
    add("--timeout", type=float, default=150, help="seconds for each part; thrice that for llama")
    add("--report", type=Path, default=Path("gpu-report.json"))
    return parser.parse_args()


def run(args: argparse.Namespace, part: str, batch_size: int, **environment: str) -> dict[str, Any]:
    start, timeout = time.perf_counter(), args.timeout * (3 if part == "llama" else 1)
    inherited = dict(os.environ)
    if "XLA_CLIENT_MEM_FRACTION" in environment:  # JAX refuses it beside its deprecated name.
        inherited.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "findings")
        command = [sys.executable, "-m", "benchmarks.gpu.parts", str(output), args.preset]
        try:
            child = subprocess.run(
                [*command, str(batch_size), *part.split()],
                env=inherited | environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
            )
            failure = {"error": child.stderr[-3000:], "exit_code": child.returncode}
            findings = failure if child.returncode else json.loads(output.read_text())
        except subprocess.TimeoutExpired:
            findings = {"error": f"no result within {timeout} seconds"}
    shown = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in findings.items()}
    print(f"{part} ({time.perf_counter() - start:.0f} s): {shown}", flush=True)
    return findings


def compare(report: dict[str, Any]) -> dict[str, float]:
    """Ratios across parts, for those that ran."""
    ratios = {}
    for route in ROUTES:
        run, plan = (report.get(f"{part} {route}", {}) for part in ("training", "planned"))
        for size, name in (("device_bytes", "peak"), ("host_bytes", "host peak")):
            if run.get(f"peak_{size}") and plan.get(size):
                ratios[f"{route}: {name} over plan"] = run[f"peak_{size}"] / plan[size]
    floor, delayed = (report.get(part, {}) for part in ("gradient_alone", "training delayed"))
    for route in ("hidden", "packed"):
        if "step_seconds" in floor and (
            step := report.get(f"training {route}", {}).get("step_seconds")
        ):
            ratios[f"{route}: step over gradient"] = step / floor["step_seconds"]
    if (
        "step_seconds" in floor
        and "step_seconds" in delayed
        and "up" in report.get("transfers", {})
    ):
        upload = report["transfers"]["weight_bytes"] / report["transfers"]["up"] / 1e9
        floor = floor["step_seconds"] + upload
        ratios["delayed: step over gradient and upload"] = delayed["step_seconds"] / floor
    return ratios


def main(args: argparse.Namespace) -> bool:
    report: dict[str, Any] = {"preset": args.preset, "batch_size": args.batch_size}
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def run_untimed(part: str) -> None:
        if part in UNTIMED:
            report[part] = run(args, part, args.batch_size, **sharing)
        elif limit := report["machine"].get("device_bytes"):
            fraction = f"{DEFAULT_FRACTION * args.cap_gib * 2**30 / limit:.4f}"
            report[part] = run(args, part, CAPPED_BATCH_SIZE, XLA_CLIENT_MEM_FRACTION=fraction)
        else:  # The CPU backend has no cap to set.
            report[part] = run(args, part, CAPPED_BATCH_SIZE)

    fraction = str(DEFAULT_FRACTION)
    report["machine"] = run(args, "machine", 1, XLA_CLIENT_MEM_FRACTION=fraction, **sharing)
    try:
        with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as threads:
            list(threads.map(run_untimed, [p for p in args.parts if p in UNTIMED + CAPPED]))
        for part in (p for p in args.parts if p in TIMED + EXTRA):
            report[part] = run(args, part, args.batch_size)
    finally:
        report["ratios"] = compare(report)
        args.report.write_text(json.dumps(report, indent=2))
    failed = [part for part in ["machine", *args.parts] if "error" in report[part]]
    capped = report.get("capped synchronous", {})
    failed += ["capped synchronous"] * (capped.get("trains") is False)
    print(f"ratios: {report['ratios']}\nfailed: {failed}\nWrote {args.report}")
    return not failed


if __name__ == "__main__":
    sys.exit(0 if main(parse()) else 1)
