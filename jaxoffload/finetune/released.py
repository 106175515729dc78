"""What version 0.2.0 stored, as today's code expects it. No other module knows the difference.

Checkpoints have their own formats and readers, in `jaxoffload.checkpoint`.
"""

import datetime
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxoffload.finetune.harm import Health
from jaxoffload.finetune.settings import RECIPE, Settings, flag_of

TOKENS_CHANGED = (
    "Version 0.2.0 began that run and taught some data wrongly, so the same file may no longer "
    'resume it; with "prompt" and "completion", --no-chat-template does'
)


def upgrade_run(run: dict[str, Any], path: Path) -> dict[str, Any]:
    """The contents of finetune.json, which lies at `path`."""
    if (recipe := run.get("recipe")) is None:
        return run
    defaults: dict[str, Any] = {"commits": {}, "validates_on_all": True}
    if run.get("trained"):
        defaults["exported"] = True
    if "date" not in run:  # The first runs did not note it, but wrote their file on that day.
        defaults["date"] = datetime.date.fromtimestamp(path.stat().st_mtime).isoformat()
        defaults["if_tokens_differ"] = TOKENS_CHANGED
    if "settings" not in run:
        given = {flag_of(x)[2:]: recipe.get(flag_of(x)) for x in RECIPE}
        known = {name: value for name, value in given.items() if value is not None}
        defaults["settings"] = yaml.safe_dump(known, sort_keys=False)
    # A run from before a flag existed had what is now its default.
    flags = {flag_of(name): getattr(Settings, name) for name in RECIPE} | {"--eval-data": None}
    return _completed(run, defaults) | {"recipe": _completed(recipe, flags)}


def _completed(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return values | {key: x for key, x in defaults.items() if key not in values}


def upgrade_saved(extra: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's "layout" and "harm". Its layout once stood in finetune.json."""
    return extra | {"layout": extra["layout"] or run.get("layout"), "harm": extra["harm"] or 0}


def replay_health(records: Sequence[dict[str, Any]], watched: Sequence[str], size: int) -> Health:
    """For a checkpoint that stores none, from the log. `size` is the vocabulary's."""
    health = Health()
    for record in records:
        health = health.after(record, watched, size)
    return health


def name_of_model(folder: str) -> str:
    """It knew a folder by its path, and not by its contents."""
    return str(Path(folder).expanduser().resolve())


def token_key(flags: list[Any], contents: list[Any]) -> list[Any]:
    """What it hashed to name the file of a run's tokens."""
    libraries = ("transformers", "tokenizers", "jinja2")
    versions = [[importlib.metadata.version(name)] for name in libraries]
    return [*flags, ["0.2.0"], *versions, *contents]
