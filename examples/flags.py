"""The command line of train_gpt_flax.py."""

import argparse
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from gpt import PRESETS
from jaxoffload.fit.gpus import GPUS


class Parser(argparse.ArgumentParser):
    """Says what is wrong in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def parse(description: str | None, argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(description=description)

    add = parser.add_argument_group("model and data").add_argument
    add("--preset", choices=PRESETS, help="a new model of this size; by default, tiny")
    add("--init-from", metavar="NAME", help="a GPT-2 on the Hugging Face hub, or its folder")
    add("--data", type=Path, metavar="FILE", help="text; by default, Python's reference manual")
    add("--encoding", help="of --data; by default, UTF-8")
    add("--seq-len", type=at_least(1), help="by default, the model's context")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=at_least(0), default=1000)
    add("--batch-size", type=at_least(1), default=16)
    add("--learning-rate", type=rate, help="at its peak; by default, one that suits the model")
    add("--warmup-steps", type=at_least(0), help="of the learning rate")
    add("--seed", type=at_least(0), default=0)

    add = parser.add_argument_group("offloading").add_argument
    add(
        "--mode",
        choices=["optax", "dropin", "offload", "delayed"],
        default="delayed",
        help="a jitted loop with optax.adamw or cpu_adamw, or the Trainer without or with a delay",
    )
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--state-dtype", choices=["int8", "bfloat16", "float32"], help="of the Trainer's state")
    add("--state-dir", type=local_folder, metavar="DIR", help="keep that state on this disk")
    add("--stream-params", action="store_true", help="keep the weights on the host too")
    add("--plan", nargs="?", const="h100", choices=GPUS, help="only say what this GPU would need")

    add = parser.add_argument_group("several devices").add_argument
    add("--mesh", type=mesh_shape, metavar="DATA[xMODEL]", help="ways to split batch and weights")
    add("--distributed", action="store_true", help="join the job that Slurm or MPI started")
    add("--coordinator", metavar="HOST:PORT", help="join a job started by hand, at process 0")
    add("--num-processes", type=at_least(1), metavar="COUNT")
    add("--process-id", type=at_least(0), metavar="INDEX")

    add = parser.add_argument_group("results").add_argument
    add("--export", type=local_folder, metavar="DIR", help="the trained model, for transformers")
    add("--checkpoint", type=local_folder, metavar="DIR", help="save here, and resume from here")
    add("--save-every", type=at_least(1), default=500, metavar="STEPS")
    add("--eval-every", type=at_least(1), default=250, metavar="STEPS")
    add("--eval-batches", type=at_least(1), default=16, metavar="COUNT")
    add("--sample-tokens", type=at_least(0), default=200, metavar="COUNT")
    add("--metrics", type=output_file, metavar="FILE", help="JSON Lines")
    add("--plot", type=picture_file, metavar="FILE", help="the loss and a timeline")

    args = parser.parse_args(argv)
    args.uses_trainer = args.mode in ("offload", "delayed")
    args.distributed |= args.coordinator is not None
    if problem := find_conflict(args):
        parser.error(problem)
    return args


def find_conflict(args: argparse.Namespace) -> str | None:
    trainer_only = {
        "--dtype float16": args.dtype == "float16",
        "--state-dtype": args.state_dtype,
        "--state-dir": args.state_dir,
        "--stream-params": args.stream_params,
        "--plan": args.plan,
        "--mesh": args.mesh,
        "--distributed or --coordinator": args.distributed,
    }
    for flag, given in trainer_only.items():
        if given and not args.uses_trainer:
            return f"{flag} needs --mode offload or delayed"
    if args.preset and args.init_from:
        return "--preset and --init-from each choose the model; give one of them"
    if (args.coordinator, args.num_processes, args.process_id).count(None) in (1, 2):
        return "--coordinator, --num-processes and --process-id go together"
    if args.coordinator and args.process_id >= args.num_processes:
        return "--process-id must be below --num-processes"
    files = {"--data": args.data, "--metrics": args.metrics, "--plot": args.plot}
    named = [(flag, path) for flag, path in files.items() if path]
    for (first, path), (second, other) in itertools.combinations(named, 2):
        if is_same(path, other):
            return f"{second} would overwrite {first}"
    if args.export and args.init_from and is_same(args.export, Path(args.init_from)):
        return "--export would overwrite --init-from"
    return None


def is_same(path: Path, other: Path) -> bool:
    return path.expanduser().resolve() == other.expanduser().resolve()


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return float(text)


def mesh_shape(text: str) -> dict[str, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"must look like 8 or 2x4, not {text}")
    return {"data": int(match[1]), "model": int(match[2] or 1)}


def local_folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"needs a local or mounted folder, not {text}")
    return Path(text)


def output_file(text: str) -> Path:
    """Checked now, so that a long run does not end in an error."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def picture_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".jpg", ".jpeg", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .jpg, .svg or .pdf")
    return output_file(text)
