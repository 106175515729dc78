"""What makes a run this run, so that one folder never mixes two."""

import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any

import yaml

from jaxoffload._errors import InputError
from jaxoffload.finetune import released
from jaxoffload.finetune.data.dataset import Dataset
from jaxoffload.finetune.preparing import Origin
from jaxoffload.finetune.running.output import CONTENTS, RUN, Output
from jaxoffload.finetune.settings import CHANGEABLE, KEEPING, RECIPE, RIVALS, Settings, flag_of
from jaxoffload.finetune.start import Start
from jaxoffload.llm.hub.source import read_json


class Identity:
    """Each part is held to the folder's earlier run once, as soon as it is known: the cheap first.

    Attributes:
        start: The model, at the commit that the run began with.
        changes: For each flag that --continue changes, its old value and its new one.
        origin: What else the run keeps from its first start.
    """

    def __init__(self, settings: Settings, output: Output) -> None:
        if output.lost:
            raise InputError(
                f"{output.lost}, so it is not known which run that folder holds. Put a whole copy "
                "back, or get the run's model with `python -m jaxoffload export`"
            )
        self._output, self._earlier = output, output.earlier
        self._recipe: dict[str, Any] = {}
        self._may_change = [flag_of(name) for name in CHANGEABLE if settings.continue_]
        self.changes: dict[str, list[Any]] = {}
        if settings.continue_:
            settings = self._inherited(settings)
        revisions = self._earlier.get("revision"), self._earlier.get("base_revision")
        self.start = start = Start(settings, revisions)
        for name in RECIPE:
            self._settle(flag_of(name), getattr(start.settings, name))

        if (source := start.source).is_local:
            digest = source.digest() if start.adapter else start.base_digest
            self._settle("--model", f"{CONTENTS}{digest}", released.name_of_model(source.name))
        else:
            self._settle("--model", source.name)
        if start.adapter:
            require_its_base(source.folder, start)
            if self._earlier.get("base_digest", start.base_digest) != start.base_digest:
                raise self._refusal("the base of --model has other weights or another config.json")
        self.origin = Origin(datetime.date.today())
        if run := self._earlier:
            date, cache = datetime.date.fromisoformat(run["date"]), output.checkpoints
            self.origin = Origin(date, run["commits"], cache, run["validates_on_all"])

    def _inherited(self, settings: Settings) -> Settings:
        """A flag that is not given again stays as it was."""
        folder = self._output.folder
        if not self._earlier:
            raise InputError(f"--continue needs a run, and {folder} holds none")
        self._output.require_whole_checkpoint()
        if not self._output.saved():
            raise InputError(
                f"--continue needs the checkpoints of {folder}, which are gone. To train on from "
                "its model, give that as --model, with another --output"
            )
        given = settings.given.union(*(pair for pair in RIVALS if settings.given & {*pair}))
        kept = {x: self._earlier["recipe"][flag_of(x)] for x in RECIPE if x not in given}
        before = yaml.safe_load(self._earlier.get("settings", "{}"))
        kept |= {x: before[x] for x in KEEPING if x in before and x not in given}
        return dataclasses.replace(settings, **kept, given=given.union(kept))

    def add_data(self, data: Dataset, held_out: Dataset) -> None:
        self._settle("--data", data.digest())
        self._settle("--eval-data", None if held_out is data else held_out.digest())
        self.origin = self.origin._replace(commits=data.found.commits | held_out.found.commits)

    def claim(self, **more: Any) -> None:
        """Writes it down, at once with `more`. The folder must be held."""
        found = self._output.earlier.get("recipe")
        if found != self._earlier.get("recipe") and _as_stored(found) not in (None, self._recipe):
            raise self._refusal("it began while this one was reading its data")
        assert self.origin.date
        settings = self.start.settings
        self._output.run.pop("if_tokens_differ", None)
        self._output.write_run(
            recipe=self._recipe,
            revision=self.start.source.revision,
            base_revision=self.start.base.revision,
            base_digest=self.start.base_digest,
            keep_best=settings.keep_best,
            is_reshaped=any(
                [settings.lora_rank, settings.freeze, settings.special_tokens, settings.template]
            ),
            date=self.origin.date.isoformat(),
            commits=self.origin.commits,
            validates_on_all=self.origin.validates_on_all,
            **more,
        )

    def _settle(self, flag: str, value: Any, *aliases: str) -> None:
        now = self._recipe[flag] = _as_stored(value)
        if not self._earlier:
            return
        was = _as_stored(self._earlier.get("recipe", {}).get(flag))
        if was in (now, *aliases):
            return
        if flag not in self._may_change:
            raise self._refusal(f"{flag} {self._difference(flag, was, now)}", flag)
        self.changes[flag] = [was, now]

    def _difference(self, flag: str, was: Any, now: Any) -> str:
        if flag == "--model" and str(was).startswith(CONTENTS):
            return "has other weights or another config.json"
        if flag == "--eval-data" and not (was and now):
            return "was given" if was else "was not given"
        if flag == "--data" and (reason := self._earlier.get("if_tokens_differ")):
            return f"gives other tokens. {reason}"
        if flag in ("--data", "--eval-data"):
            return "gives other tokens"
        was, now = ("not given" if x is None else x for x in (was, now))
        return f"was {was} and is now {now}"

    def _refusal(self, reason: str, flag: str | None = None) -> InputError:
        if flag in [flag_of(name) for name in CHANGEABLE]:
            reason += ". To take that run on with this change, add --continue"
        elif self._may_change:
            reason += f". --continue changes only {', '.join(self._may_change)}"
        return InputError(
            f"{self._output.folder} holds another run: {reason}. Repeat that run's command, choose "
            "another --output, or get that run's model with `python -m jaxoffload export`"
        )


def require_its_base(adapter: Path, start: Start) -> None:
    """An adapter of ours knows a base in a folder by its contents."""
    run = read_json(adapter / RUN) if (adapter / RUN).is_file() else {}
    if start.base.is_local and run.get("base_digest") not in (None, start.base_digest):
        raise InputError(
            f"{start.base.name} is not the model that {adapter} was trained on: it has other "
            "weights or another config.json"
        )


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value))
