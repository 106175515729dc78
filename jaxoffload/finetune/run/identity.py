"""What makes a run this run, so that one folder never mixes two."""

import datetime
import json
from typing import Any

from jaxoffload._errors import InputError
from jaxoffload.finetune import released
from jaxoffload.finetune.data.dataset import Dataset
from jaxoffload.finetune.preparing import Origin
from jaxoffload.finetune.run.output import CONTENTS, Output
from jaxoffload.finetune.settings import RECIPE, Settings, flag_of
from jaxoffload.llm.hub.source import Source


class Identity:
    """Each part is held to the folder's earlier run once, as soon as it is known: the cheap first.

    Attributes:
        source: The model, at the commit that the run began with.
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
        for name in RECIPE:
            self._settle(flag_of(name), getattr(settings, name))

        self.source = source = Source(settings.model, self._earlier.get("revision"))
        if source.is_local:
            self._settle("--model", CONTENTS + source.digest(), released.name_of_model(source.name))
        else:
            self._settle("--model", source.name)
        self.origin = Origin(source.revision, datetime.date.today())
        if run := self._earlier:
            date, cache = datetime.date.fromisoformat(run["date"]), output.checkpoints
            self.origin = Origin(
                source.revision, date, run["commits"], cache, run["validates_on_all"]
            )

    def add_data(self, data: Dataset, held_out: Dataset) -> None:
        self._settle("--data", data.digest())
        self._settle("--eval-data", None if held_out is data else held_out.digest())
        self.origin = self.origin._replace(commits=data.found.commits | held_out.found.commits)

    def claim(self) -> None:
        """Writes it down. The folder must be held."""
        found = self._output.earlier.get("recipe")
        if found != self._earlier.get("recipe") and _as_stored(found) not in (None, self._recipe):
            raise self._refusal("it began while this one was reading its data")
        assert self.origin.date
        self._output.run.pop("if_tokens_differ", None)
        self._output.write_run(
            recipe=self._recipe,
            revision=self.origin.revision,
            date=self.origin.date.isoformat(),
            commits=self.origin.commits,
            validates_on_all=self.origin.validates_on_all,
        )

    def _settle(self, flag: str, value: Any, *aliases: str) -> None:
        now = self._recipe[flag] = _as_stored(value)
        if not self._earlier:
            return
        was = _as_stored(self._earlier.get("recipe", {}).get(flag))
        if was not in (now, *aliases):
            raise self._refusal(f"{flag} {self._difference(flag, was, now)}")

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

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self._output.folder} holds another run: {reason}. Repeat that run's command, choose "
            "another --output, or get that run's model with `python -m jaxoffload export`"
        )


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value))
