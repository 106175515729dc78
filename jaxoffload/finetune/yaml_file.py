"""Flags as a YAML file: what --config reads, and what a run leaves of its settings."""

import argparse
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxoffload.finetune import synonyms

MOST_BYTES = 1 << 20
NULL, FLOAT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:float"
PATHS = ("model", "data", "eval_data", "output", "state_dir", "template")
VARIABLE = re.compile(r"\$\{?(\w+)", re.ASCII)
# Not part of a run: they say where it is, or make the command do something else.
UNSAID = ("output", "preview", "gpu", "gpu_memory", "devices", "json", "given", "continue_")
PRIVATE = ("sample", "sample_tokens")  # They change no bit of it.


def read(path: Path, flags: Mapping[str, argparse.Action]) -> dict[str, Any]:
    """The values that the file gives, or a ValueError that names its bad line.

    A flag gets its value as the text that was written. YAML's own types would make a string of
    `1e-5`, and the number 8 of `010`.
    """
    try:
        with path.open("rb") as file:
            if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
                raise ValueError(f"{path} is over the limit of 1 MiB for --config")
        root = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f'{path} must have lines such as "learning_rate: 1e-5"')
    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"{where}: a key must be the name of a flag")
        if (name := key.value.replace("-", "_")) not in flags:
            advice = synonyms.explain(name, flags)
            raise ValueError(f"{where}: unknown key {key.value[:80]!r}. {advice}")
        if name in values:
            raise ValueError(f"{where}: {name} is given twice")
        try:
            values[name] = None if node.tag == NULL else _value(node, flags[name])
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{where}: {name}: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _value(node: yaml.Node, flag: argparse.Action) -> Any:
    if flag.nargs in (None, 0):
        return _scalar(node, flag)
    if flag.dest == "columns" and isinstance(node, yaml.MappingNode):
        return [_column(key, value) for key, value in node.value] or None
    if flag.dest == "columns" and isinstance(node, yaml.ScalarNode):
        return re.split(r",?\s+(?=\w+=)", node.value)  # A column's name may have spaces.
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if isinstance(flag.nargs, int) and len(items) != flag.nargs:
        raise argparse.ArgumentTypeError(f"must be a list of {flag.nargs} values")
    return [_scalar(item, flag) for item in items] or None


def _column(key: yaml.Node, value: yaml.Node) -> str:
    if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
        raise argparse.ArgumentTypeError('must have entries such as "prompt: question"')
    return f"{key.value}={'' if value.tag == NULL else value.value}"


def _expanded(text: str) -> str:
    """As a shell would give it to the flag."""
    for name in VARIABLE.findall(text):
        if not os.getenv(name):
            raise argparse.ArgumentTypeError(f"the variable {name} is not set")
    return os.path.expandvars(text)


def _scalar(node: yaml.Node, flag: argparse.Action) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        more = f" or a list of them, each a {flag.metavar}" if flag.nargs == "+" else ""
        raise argparse.ArgumentTypeError(f"must be a single value{more}")
    if flag.nargs == 0:
        if (switch := yaml.SafeLoader.bool_values.get(node.value.lower())) is None:
            raise argparse.ArgumentTypeError(f"must be true or false, not {node.value!r}")
        return switch
    text = _expanded(node.value) if flag.dest in PATHS else node.value
    text = "inf" if node.tag == FLOAT and text.lower() == ".inf" else text
    value = flag.type(text) if callable(flag.type) else text
    if flag.choices and value not in flag.choices:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(flag.choices)}, not {value!r}")
    return value


def describe(settings: Mapping[str, Any], is_model_local: bool) -> str:
    """As `read` takes it. People publish the text, so it leaves out what is on this machine."""
    given = {x: value for x, value in settings.items() if value not in (None, (), [])}
    local = ["model"] * is_model_local
    local += [x for x in ("data", "eval_data") if any(map(os.path.lexists, given.get(x, ())))]
    local += ["template"] * os.path.lexists(os.path.expanduser(given.get("template", "")))  # noqa: PTH111
    local += ["state_dir"] * ("state_dir" in given) + ["output"]
    unsaid = {*local, *UNSAID, *PRIVATE, *["epochs"] * ("steps" in given)}
    unsaid |= set() if given["objective"] == "dpo" else {"beta"}
    plain = lambda x: str(x) if isinstance(x, Path) else x
    kept = {
        name: list(map(plain, value)) if isinstance(value, list | tuple) else value
        for name, value in given.items()
        if name not in unsaid
    }
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in local)
    return f"# For finetune --config. Paths are left out, so add {flags}.\n" + yaml.safe_dump(
        kept, sort_keys=False
    )
