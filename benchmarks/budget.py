"""Large models under `host_memory`: their peak memory and page cache. Linux 6.5 or newer.

`trainer` loads, steps, saves, steps, restores, steps and evaluates, and then compares its bits with
a run in RAM. `finetune` runs the command on a folder of random weights. The status is 1 if a run
exceeds its budget or gives other bits. All files are deleted at the end.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import json
import mmap
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
import xxhash

import jaxoffload
from benchmarks import timing
from benchmarks.memory import resident
from jaxoffload import llm
from jaxoffload._host import format_bytes, parse_bytes
from jaxoffload.checkpoint.files import as_bytes
from jaxoffload.llm import lazy

SIZES = ["model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "head_dim"]
SIZES += ["num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"]
MODELS = {
    "tiny": ("llama", 2, 64, 128, 16, 4, 2, 512, False),  # To try the benchmark itself.
    "tinyllama-1.1b": ("llama", 22, 2048, 5632, 64, 32, 4, 32000, False),
    "llama-3.2-1b": ("llama", 16, 2048, 8192, 64, 32, 8, 128256, True),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 128, 16, 8, 151936, True),
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 128, 32, 8, 151936, True),
}
PLAIN = (240, 2048, 2048)  # A stack of square layers.
LENGTH = 16
CACHESTAT = 451  # The system call's number on every architecture.


def cached_bytes(path: Path) -> int:
    whole, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    with path.open("rb") as file:
        if ctypes.CDLL(None).syscall(CACHESTAT, file.fileno(), whole, counts, 0):
            raise NotImplementedError("this system cannot count a file's cached pages")
    return int(counts[0]) * mmap.PAGESIZE


@dataclasses.dataclass
class Peaks:
    """Bytes. The system keeps the first, and the others are sampled."""

    resident: int = 0
    cached: int = 0  # In the page cache.
    together: int = 0


@contextlib.contextmanager
def watching(folder: Path, process: int) -> Iterator[Peaks]:
    """The page cache is that of the folder's files, with those that have no name."""
    peaks, ended = Peaks(), threading.Event()
    cached_bytes(Path(__file__))

    def watch() -> None:
        while not ended.wait(0.1):
            with contextlib.suppress(OSError):  # Files come and go.
                links = Path(f"/proc/{process}/fd").iterdir()
                paths = [x for x in links if x.resolve().is_relative_to(folder)]
                paths += folder.rglob("*")
                files = {path.stat().st_ino: path for path in paths if path.is_file()}
                cached = sum(map(cached_bytes, files.values()))
                own = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * mmap.PAGESIZE
                peaks.cached = max(peaks.cached, cached)
                peaks.together = max(peaks.together, own + cached)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        ended.set()
        thread.join()


def fingerprint(trainer: jaxoffload.Trainer) -> str:
    """Of every bit of the weights and the moments. `trainer.params` would copy the model."""
    state, total = trainer._pipeline.settle(), xxhash.xxh3_128()
    for encoded in [*state.master, *(group.encoded for group in state.optimizer.groups)]:
        for plane in encoded.planes:
            for part in plane.parts():
                with plane.lease(part) as values:
                    total.update(as_bytes(values))
    return total.hexdigest()


def describe(name: str) -> llm.Model:
    return llm.describe(dict(zip(SIZES, MODELS[name], strict=True)) | {"dtype": "bfloat16"})


def plain_loss(stack: jax.Array, x: jax.Array) -> jax.Array:
    layer = jax.checkpoint(lambda h, w: (h + 0.1 * jnp.tanh(h @ w), None))
    return jnp.mean(jax.lax.scan(layer, x.astype(stack.dtype), stack)[0].astype(jnp.float32) ** 2)


def problem(name: str) -> tuple[Callable[..., jax.Array], Any, Any]:
    """A loss, lazy weights and a batch."""
    rng = np.random.default_rng(0)
    if name == "plain":
        x = rng.standard_normal((LENGTH, PLAIN[1]), np.float32)
        return plain_loss, lazy.uniform(PLAIN, np.float32, [0]), x
    model = describe(name)
    tokens, targets = rng.integers(model.config.vocabulary, size=(2, 1, LENGTH), dtype=np.int32)
    batch = {"tokens": tokens, "targets": targets, "segments": np.ones_like(tokens)}
    batch |= {"positions": np.arange(LENGTH)[None], "weights": np.ones(tokens.shape, np.float32)}
    return model.loss, model.random_params(), batch


def train(name: str, state_dtype: str, budget: int | None, folder: Path) -> tuple[str, Peaks]:
    """Two steps. Returns the fingerprint and the peaks."""
    loss, params, batch = problem(name)
    options: dict[str, Any] = {"transfer": "direct", "stream_params": True, "clip_norm": 1.0}
    options |= {"state_dtype": state_dtype}
    options |= {"state_dir": folder, "host_memory": budget} if budget else {}

    def phase(what: str, action: Callable[[], Any]) -> Any:
        began, result = time.perf_counter(), action()
        peak = format_bytes(resident("VmHWM"))
        print(f"  {what}: {time.perf_counter() - began:.0f} s, peak {peak}", file=sys.stderr)
        return result

    adamw = jaxoffload.cpu_adamw(1e-4)
    with watching(folder, os.getpid()) as peaks:
        trainer = phase("load", lambda: jaxoffload.Trainer(loss, params, adamw, **options))
        step = lambda: (trainer.step(batch), trainer.skipped_updates)  # Which waits for the update.
        phase("step", step)
        if budget:
            phase("save", lambda: trainer.save(folder))
            phase("step", step)
            phase("restore", lambda: trainer.restore(folder))
        if phase("step", step)[1]:
            raise RuntimeError("an update was skipped")
        last = phase("evaluate", lambda: float(trainer.evaluate(loss, batch)))
        bits, peaks.resident = f"{last} {fingerprint(trainer)}", resident("VmHWM")
    return bits, peaks


def run_trainer(args: argparse.Namespace, folder: Path) -> bool:
    def alone(budget: int | None) -> tuple[str, Peaks]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(train, args.model, args.state_dtype, budget, folder).result()

    bits, peaks = alone(budget := parse_bytes(args.host_memory, "--host-memory"))
    is_within = report(peaks, budget)
    if not args.compare:
        return is_within
    want, in_ram = alone(None)
    print(f"In RAM: a peak of {in_ram.resident / 2**30:.2f} GiB. Same bits: {bits == want}")
    return is_within and bits == want


def run_finetune(args: argparse.Namespace, folder: Path) -> bool:
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    pairs = tokenizers.ByteLevelBPETokenizer({x: i for i, x in enumerate(letters)}, [])
    pairs.add_special_tokens(letters[-1:])
    tokenizer = llm.Tokenizer(json.loads(pairs.to_str()), {"eos_token": letters[-1]})
    model = describe(args.model)
    llm.export(folder / "model", model, model.random_params(), tokenizer)
    (folder / "data.jsonl").write_text('{"text": "The disk takes the rest."}\n' * 4)

    flags = f"--model model --host-memory {args.host_memory} --steps {args.steps}"
    flags += " --batch-size 1 --seq-len 32 --learning-rate 1e-4"
    flags += (
        " --lora-rank 16" if args.lora else f" --state-dir state --state-dtype {args.state_dtype}"
    )
    command = [sys.executable, "-m", "jaxoffload"]
    plan = [*command, "plan", "--json", "--gpu", "rtx4090", *flags.split()]
    planned = json.loads(subprocess.check_output(plan, cwd=folder))["host_bytes"]
    flags += " --data data.jsonl --held-out 0 --output run"
    said, peaks = watched([*command, "finetune", *flags.split()], folder)
    if not (own := re.search(r"([\d.]+) GiB of the host's", said)):
        sys.exit("finetune did not say what it counts")
    for what, count in ("plan --gpu rtx4090", planned), ("finetune", float(own[1]) * 2**30):
        print(f"{what} counts {count / 2**30:.2f} GiB: {count / peaks.resident:.1%} of the peak")
    budget, result = parse_bytes(args.host_memory, "--host-memory"), folder / "run"
    is_within = report(peaks, budget)
    losses = [json.loads(x)["loss"] for x in (result / "metrics.jsonl").read_text().splitlines()]
    if args.lora:
        is_within &= report(
            watched([*command, "export", "--output=run", "--merge"], folder)[1], budget
        )
        result /= "merged"
    before, after = (
        llm.load(x)[1]["blocks"]["query"]["weight"][0] for x in (folder / "model", result)
    )
    print(f"Losses: {losses}. {np.mean(before != after):.0%} of the first matrix has changed.")
    return is_within and bool(np.any(before != after))


def watched(command: list[str], folder: Path) -> tuple[str, Peaks]:
    """With what it has printed."""
    began, said = time.perf_counter(), ""
    with (
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as child,
        watching(folder, child.pid) as peaks,
    ):
        for line in child.stdout or ():
            print(f"{time.perf_counter() - began:5.0f} s  {line}", end="", file=sys.stderr)
            said += line
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[3]} failed")
    peaks.resident = usage.ru_maxrss * 1024
    return said, peaks


def report(peaks: Peaks, budget: int) -> bool:
    print(
        f"Peaks under {format_bytes(budget)}: {peaks.resident / 2**30:.2f} GiB resident, "
        f"{format_bytes(peaks.cached)} of page cache, {peaks.together / 2**30:.2f} GiB together",
        flush=True,
    )
    return peaks.together > 0 and max(peaks.resident, peaks.together) <= budget


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    trainer, finetune = commands.add_parser("trainer"), commands.add_parser("finetune")
    trainer.set_defaults(run=run_trainer, model="plain", host_memory="1.5GiB")
    finetune.set_defaults(run=run_finetune, model="qwen3-4b", host_memory="8GiB")
    trainer.add_argument("--no-compare", dest="compare", action="store_false", help="with RAM")
    finetune.add_argument("--lora", action="store_true", help="with no state_dir, and then merges")
    finetune.add_argument("--steps", type=int, default=2)
    for command, models in (trainer, ["plain", *MODELS]), (finetune, list(MODELS)):
        command.add_argument("--model", choices=models)
        command.add_argument("--host-memory")
        command.add_argument("--state-dtype", default="int8")
        command.add_argument("--directory", default=".", help="on the disk to use")
    args = parser.parse_args()
    print(f"{args.model}, {args.state_dtype} state; {timing.hardware()}", flush=True)
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        return 0 if args.run(args, Path(folder).resolve()) else 1


if __name__ == "__main__":
    sys.exit(main())
