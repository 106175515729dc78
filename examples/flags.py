"""The command line of train_gpt_flax.py."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from gpt import PRESETS


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def parse(description: str | None) -> argparse.Namespace:
    parser = Parser(description=description)

    add = parser.add_argument_group("model and data").add_argument
    add("--preset", choices=PRESETS, default="tiny")
    add("--data", type=Path, metavar="FILE", help="text; by default, Python's reference manual")
    add("--encoding", help="of --data; by default, detected")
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
    add("--state-dtype", choices=["bfloat16", "float32"], help="of the Trainer's moments")
    add("--stream-params", action="store_true", help="keep the weights on the host too")

    add = parser.add_argument_group("results").add_argument
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--save-every", type=at_least(1), default=500, metavar="STEPS")
    add("--eval-every", type=at_least(1), default=250, metavar="STEPS")
    add("--eval-batches", type=at_least(1), default=16, metavar="COUNT")
    add("--sample-tokens", type=at_least(0), default=200, metavar="COUNT")
    add("--metrics", type=output_file, metavar="FILE", help="JSON Lines")
    add("--plot", type=picture_file, metavar="FILE", help="the loss and a timeline")

    args = parser.parse_args()
    args.uses_trainer = args.mode in ("offload", "delayed")
    trainer_only = {
        "--dtype float16": args.dtype == "float16",
        "--state-dtype": args.state_dtype,
        "--stream-params": args.stream_params,
    }
    for flag, given in trainer_only.items():
        if given and not args.uses_trainer:
            parser.error(f"{flag} needs --mode offload or delayed")
    if args.data and args.metrics and args.data.resolve() == args.metrics.resolve():
        parser.error("--metrics would overwrite --data")
    return args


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
