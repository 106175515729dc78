"""--continue: what changes, and how the run notes it."""

from collections.abc import Mapping
from typing import Any

from jaxoffload._errors import InputError
from jaxoffload.finetune import recipe
from jaxoffload.finetune.console import say
from jaxoffload.finetune.running.output import Output, Record
from jaxoffload.finetune.settings import Settings


def reopen(output: Output, settings: Settings, changes: Mapping[str, Any], steps: int) -> Record:
    """What changes in finetune.json if the run goes on to so many steps. Says how it does."""
    if not settings.continue_:
        return {}
    step = output.saved()[-1].step
    if steps < step or (steps == step and changes.keys() - {"--steps", "--epochs"}):
        raise InputError(
            f"the run has made {step:,} steps, so --continue needs more than {steps:,}"
        )
    if not changes and not (output.is_trained and step < steps):  # Unless --patience has ended it.
        return {}
    records, schedule = output.read_metrics(step), recipe.schedule(settings, steps)
    updates = step - sum(record["grad_norm"] is None for record in records)
    was = f"was {records[-1]['learning_rate']:.3g}, and " if records else ""
    say(
        f"Continuing after step {step:,}{_listed(changes)}.\n  The rate {was}goes on at "
        f"{float(schedule(updates)):.3g}, as this recipe has it from the start. It ends at "
        f"{float(schedule(steps - 1)):.3g}."
    )
    history = [*output.run.get("continued", []), {"step": step, "changes": changes}]
    return {"continued": history, "trained": False, "exported": False}


def history(run: Record) -> str:
    """As comments for the run's settings."""
    each = run.get("continued", [])
    return "".join(f"# Continued after step {x['step']}{_listed(x['changes'])}.\n" for x in each)


def _listed(changes: Mapping[str, Any]) -> str:
    spell = lambda value: "not given" if value is None else value
    each = [f"{flag} was {spell(was)} and is {spell(now)}" for flag, (was, now) in changes.items()]
    return f": {'; '.join(each)}" if each else ""
