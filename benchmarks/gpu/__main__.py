"""Checks results, memory and speed on this machine's GPU, offline, and keeps one JSON report.

The status is 0 if all the parts that were asked for passed, 1 if one failed, and else 2.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import gpt

Findings = dict[str, Any]

LOOP_ROUTES = ("optax", "recipe", "dropin")
TRAINER_ROUTES = ("synchronous", "delayed", "streamed", "direct", "hidden", "packed")
PARTS = (
    "llama",  # It gives the figures that matter most, so it must not wait for the rest.
    "kernels",
    "experts",
    "parity",
    *(f"planned {route}" for route in TRAINER_ROUTES),
    "capped optax",
    "capped synchronous",
    "transfers",
    "transfers direct",
    "gradient_alone",
    *(f"training {route}" for route in LOOP_ROUTES + TRAINER_ROUTES),
    "activations",
    "tiles batch",
    "tiles row",
    "disk",
)
EXTRA = ("training compact", "training callback")
CHILD = [sys.executable, "-m", "benchmarks.gpu.parts"]
CAPPED_BATCH_SIZE = 2
DEFAULT_FRACTION = 0.75  # Of the GPU, that JAX takes.


class Size(NamedTuple):
    """A workload, and the GiB that its hungriest parts need, with some to spare."""

    preset: str
    batch_size: int
    pool_gib: float  # For Optax, all on the GPU.
    host_gib: float  # For the delayed Trainer.
    cap_gib: float  # Enough for the Trainer, and too little for Optax.


# Those parts take 28.5 and 33.6 GiB (run), 10.1 and 12.8, and 4.1 and 7.2 (compiled and counted).
SIZES = (Size("1b", 32, 34, 38, 8), Size("gpt2-medium", 16, 12, 16, 4), Size("gpt2", 8, 5, 9, 1.75))


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--preset", choices=gpt.PRESETS, help="by default, the largest that every part can hold")
    add("--batch-size", type=int)
    add("--cap-gib", type=float, help="device memory for the capped parts")
    add("--parts", nargs="+", choices=PARTS + EXTRA, default=PARTS, metavar="PART")
    add("--timeout", type=float, default=590, help="seconds for each part")
    add("--report", type=Path, default=Path("gpu-report.json"), help="an earlier one is added to")
    return parser.parse_args(argv)


def run(part: str, preset: str, batch_size: int, timeout: float, fraction: float) -> Findings:
    """In a process of its own, which has the GPU to itself."""
    start = time.perf_counter()
    environment = {name: x for name, x in os.environ.items() if not name.endswith("_MEM_FRACTION")}
    if part not in ("llama", "experts"):  # They set their own.
        environment["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.4f}"
    place = Path.cwd() if part == "disk" else None  # /tmp may be in RAM.
    with tempfile.TemporaryDirectory(dir=place) as folder, Path(folder, "log").open("wb") as log:
        output = Path(folder, "findings")
        if place:  # So its files go even if it is killed.
            environment["TMPDIR"] = folder
        command = [*CHILD, str(output), preset, str(batch_size), *part.split()]
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            problem = f"exit code {code}" if (code := child.wait(timeout)) else None
        except subprocess.TimeoutExpired:
            problem = f"no result within {timeout:g} seconds"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With the processes that it started.
            child.wait()
        text = Path(log.name).read_text(errors="replace")
        failure = {"error": problem, "log": text[-3000:]}
        findings: Findings = failure if problem else json.loads(output.read_text())
    if warnings := [line for line in text.splitlines() if "jaxoffload: " in line]:
        findings["warnings"] = warnings
    shown = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in findings.items()}
    print(f"{part} ({time.perf_counter() - start:.0f} s): {shown}", flush=True)
    return findings


def size_for(machine: Findings) -> Size:
    pool, host = ((machine[key] or 0) / 2**30 for key in ("device_bytes", "host_bytes"))
    return next((x for x in SIZES if x.pool_gib <= pool and x.host_gib <= host), SIZES[-1])


def begin(args: argparse.Namespace) -> Findings:
    """The report to add to. Its parts are compared, so they share a machine and a workload."""
    report: Any = {}
    if args.report.exists():
        with contextlib.suppress(ValueError):
            report = json.loads(args.report.read_text())
        if not (isinstance(report, dict) and {"machine", "preset", "outcomes"} <= report.keys()):
            sys.exit(f"{args.report} is no report to add to. Name another with --report.")
    machine = run("machine", "tiny", 1, args.timeout, DEFAULT_FRACTION)
    if "error" in machine:
        sys.exit(f"JAX does not start:\n{machine['log']}")
    if machine["platform"] == "cpu" and not args.preset:
        sys.exit("JAX sees no GPU. To try the check itself on the CPU, pass --preset tiny.")

    size = size_for(machine)
    given = {key: x for key in ("preset", "batch_size", "cap_gib") if (x := getattr(args, key))}
    workload = {"preset": size.preset, "batch_size": size.batch_size, "cap_gib": size.cap_gib}
    report = workload | given | {"machine": machine} | report
    before = report["machine"] | report
    now = given | {key: machine[key] for key in ("device", "jax")}
    for key, value in now.items():
        if before[key] != value:
            sys.exit(f"{args.report} has {key} {before[key]}, not {value}. Name another --report.")
    return report


def compare(report: Findings) -> dict[str, float]:
    """Ratios across parts, for those that ran."""
    figure = lambda part, name: report.get(part, {}).get(name)
    pairs = {
        f"{route}: {name} over plan": (
            figure(f"training {route}", f"peak_{size}"),
            figure(f"planned {route}", size),
        )
        for route in TRAINER_ROUTES
        for size, name in (("device_bytes", "peak"), ("host_bytes", "host peak"))
    }
    floor = figure("gradient_alone", "step_seconds")
    step = lambda route: figure(f"training {route}", "step_seconds")
    pairs |= {f"{x}: step over gradient": (step(x), floor) for x in ("hidden", "packed")}
    if floor and (rate := figure("transfers", "up")):
        upload = figure("transfers", "weight_bytes") / rate / 1e9
        pairs["delayed: step over gradient and upload"] = step("delayed"), floor + upload
    return {name: top / bottom for name, (top, bottom) in pairs.items() if top and bottom}


def outcome(findings: Findings | None) -> str:
    if findings is None:
        return "not run"
    return "failed" if "error" in findings else "skipped" if "skipped" in findings else "passed"


def save(report: Findings, path: Path) -> None:
    report["ratios"], report["outcomes"] = compare(report), {}
    for part in PARTS + tuple(x for x in EXTRA if x in report):
        report["outcomes"].setdefault(outcome(report.get(part)), []).append(part)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_text(json.dumps(report, indent=2))
        draft.replace(path)


def main(args: argparse.Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # As on Ctrl-C, the part must end with us.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    report = begin(args)
    save(report, args.report)
    for part in args.parts:
        rows, fraction = report["batch_size"], DEFAULT_FRACTION
        if part.startswith("capped"):
            rows, cap = CAPPED_BATCH_SIZE, report["cap_gib"] * 2**30
            fraction *= min(cap / (report["machine"]["device_bytes"] or cap), 1)
        report[part] = run(part, report["preset"], rows, args.timeout, fraction)
        save(report, args.report)
    print(f"ratios: {report['ratios']}\n{args.report} now has: {report['outcomes']}")
    outcomes = {outcome(report[part]) for part in args.parts}
    return 1 if "failed" in outcomes else 2 if "skipped" in outcomes else 0


if __name__ == "__main__":
    sys.exit(main(parse()))
