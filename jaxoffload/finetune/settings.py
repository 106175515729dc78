"""The flags of the commands."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxoffload import _host
from jaxoffload.fit import gpus
from jaxoffload.fit.layouts import STATE_DTYPES

LONGEST_DEFAULT = 2048  # Of a row, in tokens.
# By objective. DPO's is TRL's default too. Adapters want ten times as much (Schulman et al., 2025).
RATES, LORA_RATES = {"sft": 2e-5, "dpo": 1e-6}, {"sft": 2e-4, "dpo": 1e-5}
LORA_ALPHA = 32.0  # With one alpha for every rank, one rate suits them all.
TRANSFERS = ("pinned", "direct", "callback")
# Pairs of flags that exclude each other. One on the command line replaces the other in --config.
RIVALS = [("steps", "epochs"), ("held_out", "eval_data"), ("held_out", "eval_split")]
# The settings that make a run what it is, with its model and its data.
RECIPE = ["steps", "epochs", "seq_len", "batch_size", "accumulate", "learning_rate", "held_out"]
RECIPE += ["seed", "objective", "beta", "schedule", "warmup", "weight_decay", "adam_betas"]
RECIPE += ["clip_norm", "balance_loss", "lora_rank", "lora_alpha", "lora_targets", "freeze"]
RECIPE += ["special_tokens", "data_weights"]
# Those that --continue may change.
CHANGEABLE = ["steps", "epochs", "learning_rate", "schedule", "warmup", "weight_decay", "clip_norm"]
# Those that it inherits beside the recipe, since they decide which models a run keeps.
KEEPING = ["eval_every", "save_minutes", "save_steps", "keep_checkpoints", "keep_best", "patience"]
HELP = functools.partial(argparse.HelpFormatter, max_help_position=32)  # One line for each flag.


@dataclass(frozen=True)
class Settings:
    """One field for each flag. None leaves the choice to us."""

    model: str
    data: Sequence[Path] = ()
    output: Path | None = None
    encoding: str | None = None
    chat_template: bool = True
    subset: str | None = None
    split: str | None = None
    columns: Sequence[str] = ()
    eval_data: Sequence[Path] = ()
    eval_split: str | None = None
    preview: int | None = None
    data_weights: Sequence[float] = ()
    special_tokens: Sequence[str] = ()
    template: str | None = None

    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] = ()
    freeze: Sequence[str] = ()

    objective: str = "sft"
    beta: float = 0.1
    steps: int | None = None
    epochs: float = 3.0
    seq_len: int | None = None
    batch_size: int = 8
    accumulate: int | None = None
    learning_rate: float = RATES["sft"]
    schedule: str = "cosine"
    warmup: float = 0.05
    weight_decay: float = 0.01
    adam_betas: Sequence[float] = (0.9, 0.999)
    clip_norm: float = 1.0
    balance_loss: float = 0.0
    held_out: float | None = None
    seed: int = 0

    eval_every: int | None = None
    save_minutes: float | None = None
    keep_checkpoints: int = 1
    report_to: Sequence[str] = ()
    save_steps: int | None = None
    keep_best: bool = False
    patience: int | None = None
    sample: Sequence[str] = ()
    sample_tokens: int = 64
    continue_: bool = False

    dtype: str | None = None
    state_dtype: str | None = None
    state_dir: Path | None = None
    stream_params: bool | None = None
    offload_activations: bool | None = None
    transfer: str | None = None
    attention: str | None = None
    host_memory: int | None = None

    gpu: str = "h100"
    gpu_memory: int | None = None
    devices: int = 1
    json: bool = False

    given: frozenset[str] = field(default=frozenset(), compare=False)  # No flag: those that were.

    @property
    def rows(self) -> int:
        """Of one update."""
        return self.batch_size * (self.accumulate or 1)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse(arguments: Sequence[str], is_plan: bool = False) -> Settings:
    """What the command would make of these flags."""
    add_flags(parser := argparse.ArgumentParser(), is_plan)
    return resolve(vars(parser.parse_args(arguments)), is_plan)


def resolve(given: dict[str, Any], is_plan: bool = False) -> Settings:
    """The flags that were given, over --config, over the defaults. Raises ValueError."""
    values = {}
    if path := given.pop("config", None):
        from jaxoffload.finetune import yaml_file  # PyYAML comes with an extra.

        flags = add_flags(argparse.ArgumentParser(), True)  # One file serves both commands.
        flags |= add_flags(argparse.ArgumentParser(), is_plan)
        values = yaml_file.read(path, {x: flag for x, flag in flags.items() if x != "config"})
    for pair in RIVALS:
        if given.keys() & pair:
            values = {name: x for name, x in values.items() if name not in pair}
    values |= given
    if "steps" in values and "epochs" in values:
        raise ValueError("--steps is not allowed with --epochs")
    for name in ["model"] if is_plan else ["model", "data"]:
        if name not in values:
            raise ValueError(f"--{name} is required, as a flag or in --config")
    if "gpu_memory" in values:
        values.setdefault("gpu", "rtx4090")
    _require_consistent(values)
    values["given"] = frozenset(values)
    values["continue_"] = values.pop("continue", False)
    rates = LORA_RATES if "lora_rank" in values else RATES
    values.setdefault("learning_rate", rates[values.get("objective", "sft")])
    if "lora_rank" in values:
        values.setdefault("lora_alpha", LORA_ALPHA)
    return Settings(**values)


def _require_consistent(values: dict[str, Any]) -> None:
    if "beta" in values and values.get("objective") != "dpo":
        raise ValueError("--beta needs --objective dpo. Those of Adam are --adam-betas")
    for name in ("lora_alpha", "lora_targets"):
        if name in values and "lora_rank" not in values:
            raise ValueError(f"{flag_of(name)} needs --lora-rank")
    if "freeze" in values and "lora_rank" in values:
        raise ValueError("--freeze is for a full fine-tune. --lora-targets chooses the adapters")


def evaluation_flags(parser: argparse.ArgumentParser) -> None:
    """It takes all of `finetune`'s, so that one --config serves both, but lists only its own."""
    own = {"config", "model", "data", "subset", "split", "columns", "encoding", "chat_template"}
    own |= {"seq_len", "batch_size", "dtype", "attention", "host_memory"}
    for name, flag in add_flags(parser).items():
        flag.help = flag.help if name in own else argparse.SUPPRESS
    for group in parser._action_groups:
        group.description = None
    parser.usage = "%(prog)s --model NAME --data SOURCE [flags]"
    parser.add_argument("--json", action="store_true", help="prints one JSON object")


def add_flags(parser: argparse.ArgumentParser, is_plan: bool = False) -> dict[str, argparse.Action]:
    """Returns them by name. A flag that is not given is absent from what the parser returns."""
    flags: dict[str, argparse.Action] = {}
    parser.usage = f"%(prog)s --model NAME{' --data SOURCE --output DIR' * (not is_plan)} [flags]"
    parser.formatter_class = HELP

    def add(flag: str, metavar: str | None, text: str, kind: Any = None, **options: Any) -> None:
        default = getattr(Settings, name := flag[2:].replace("-", "_"), None)
        if metavar and default not in (None, ()):
            shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
            text += f" (default: {shown})"
        options |= {"type": kind, "metavar": metavar} if metavar else {}
        flags[name] = group.add_argument(flag, help=text, default=argparse.SUPPRESS, **options)

    count = _number(int, "a whole number from 1 to 2**24", lambda x: 1 <= x <= 2**24)
    positive = _number(float, "a positive number up to 1e6", lambda x: 0 < x <= 1e6)
    amount = _number(float, "a number from 0 to 1e6", lambda x: 0 <= x <= 1e6)
    share = _number(float, "at least 0 and below 1", lambda x: 0 <= x < 1)
    is_span = lambda x: 0 <= x < 1 or (1 <= x <= 2**24 and x.is_integer())
    span = _number(float, "a share below 1 or a whole number of steps", is_span)
    seed = _number(int, "a whole number of at least 0", lambda x: x >= 0)
    minutes = _number(float, "a number of at least 0", lambda x: 0 <= x <= math.inf)
    rank = _number(int, "a whole number from 1 to 4096", lambda x: 1 <= x <= 4096)
    switch = argparse.BooleanOptionalAction

    group = parser.add_argument_group("files")
    add("--config", "FILE", "YAML with any flags; those given here win", _path)
    add("--model", "NAME", "on the hub or in a folder; it may be an adapter")
    add("--data", "SOURCE", "files, folders or data sets on the hub", _path, nargs="+")
    add("--output", "DIR", "for the model and the run's files", _path)
    add("--continue", None, "takes that run on, longer or at another rate", action="store_true")

    group = parser.add_argument_group("data")
    add("--data-weights", "W", "each source's share of the examples", positive, nargs="+")
    add("--subset", "NAME", "of a data set that has several")
    add("--split", "NAME", "of a data set (default: train)")
    add("--columns", "KEY=COLUMN", "such as prompt=question", nargs="+")
    add("--eval-data", "SOURCE", "for validation, in place of --held-out", _path, nargs="+")
    add("--eval-split", "NAME", "of --eval-data, or else of --data")
    add("--preview", "N", "only prints N examples, as they are taught", count)
    add("--encoding", "NAME", "of the data, if not UTF-8, UTF-16 or UTF-32", _encoding)
    add("--chat-template", None, 'for "prompt" and "completion" (default: yes)', action=switch)
    add("--template", "SOURCE", "a chat template, from a file or a model", _text)
    add("--special-tokens", "TOKEN", "added if missing, and read as tokens", _text, nargs="+")

    group = parser.add_argument_group("what trains", "By default, every weight.")
    add("--lora-rank", "R", "adapters alone, at ten times the usual rate", rank)
    add("--lora-alpha", "A", f"over the rank, their scale (default: {LORA_ALPHA:g})", positive)
    add("--lora-targets", "PATTERN", "such as q_proj (default: all matrices)", _text, nargs="+")
    add("--freeze", "PATTERN", "holds such tensors still", _text, nargs="+")

    group = parser.add_argument_group("recipe")
    add("--objective", "NAME", "sft, or dpo for preferences", choices=("sft", "dpo"))
    add("--beta", "X", "DPO's hold on the first model", positive)
    add("--epochs", "N", "passes over the data", positive)
    add("--steps", "N", "updates, in place of --epochs", count)
    add("--seq-len", "N", f"tokens in a row (default: up to {LONGEST_DEFAULT})", count)
    add("--batch-size", "N", "rows on all GPUs together", count)
    add("--accumulate", "N", "batches in an update (default: as few as fit)", count)
    add("--learning-rate", "RATE", f"at its peak; for DPO {RATES['dpo']}", positive)
    add("--schedule", "NAME", "%(choices)s", choices=("cosine", "linear", "constant"))
    add("--warmup", "N", "steps, or a share of them", span)
    add("--weight-decay", "X", "of the matrices", amount)
    add("--adam-betas", "B", "of the two moments", share, nargs=2)
    add("--clip-norm", "X", "of the gradient; 0 for none", amount)
    add("--balance-loss", "X", "the factor of the routers' auxiliary loss", amount)
    add("--held-out", "SHARE", "for validation (default: 0.05, up to 200)", share)
    add("--seed", "N", "of the split and the order", seed)

    group = parser.add_argument_group("progress")
    add("--eval-every", "N", "steps (default: a tenth of the run)", count)
    add("--save-minutes", "N", "between checkpoints (default: 30, or more if large)", minutes)
    add("--save-steps", "N", "between checkpoints, besides", count)
    add("--keep-checkpoints", "N", "the newest ones", count)
    add("--keep-best", None, "exports the lowest validation loss", action=switch)
    add("--patience", "N", "stops after so many validations with no gain", count)
    add("--sample", "PROMPT", "answered at each validation", _text, nargs="+")
    add("--sample-tokens", "N", "in such an answer at most", count)
    add("--report-to", "NAME", "%(choices)s", nargs="*", choices=("tensorboard", "wandb"))

    group = parser.add_argument_group("memory", "What is not given is chosen to fit.")
    add("--dtype", "NAME", "to compute in: %(choices)s", choices=STATE_DTYPES[:2])
    add("--state-dtype", "NAME", "of the optimizer: %(choices)s", choices=STATE_DTYPES)
    add("--state-dir", "DIR", "a disk for what RAM cannot hold", _path)
    add("--stream-params", None, "fetches each layer as it is needed", action=switch)
    add("--offload-activations", None, "keeps them on the host until backward", action=switch)
    add("--transfer", "NAME", "to the GPU: %(choices)s", choices=TRANSFERS[: 2 if is_plan else 3])
    add("--attention", "NAME", "%(choices)s", choices=("fused", "cudnn", "blockwise"))
    found = "unlimited" if is_plan else "what is free"
    add("--host-memory", "SIZE", f"such as 62GiB (default: {found})", _size)

    if is_plan:
        group = parser.add_argument_group("plan")
        add(
            "--gpu",
            "NAME",
            "such as rtx4090; docs/fitting.md lists them",
            str.lower,
            choices=list(gpus.GPUS),
        )
        add("--gpu-memory", "SIZE", "of a card that is otherwise like --gpu, or an rtx4090", _size)
        add("--devices", "N", "how many of them", count)
        add("--json", None, "prints one JSON object", action="store_true")
    return flags


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=_path, required=True, metavar="DIR", help="as given to finetune")
    add("--step", type=int, help="of an older checkpoint that the run has kept")
    add("--to", type=_path, metavar="OTHER", help="writes there, and leaves DIR as it is")
    add("--merge", action="store_true", help="adds an adapter to its model (default: DIR/merged)")
    add("--dtype", choices=STATE_DTYPES[:2], help="of a merged model (default: the base's)")
    add("--model", help="where the run's first model is now, if it is needed and has moved")


def _number(kind: type, wanted: str, is_valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return convert


def _path(text: str) -> Path:
    try:
        if not text:
            raise ValueError("it is empty")
        _host.local_path(text, "it")
    except (ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text).expanduser()


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid text") from None
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be blank")
    return text


def _size(text: str) -> int:
    try:
        return _host.parse_bytes(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{text!r} is no text encoding") from None
    return text
