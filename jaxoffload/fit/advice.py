"""The smallest change of settings that makes a job fit."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxoffload._host import format_bytes
from jaxoffload.engine import pool
from jaxoffload.fit.layouts import Changes, Job, Layout
from jaxoffload.fit.search import Choice, Search

# What can be changed, from what a user gives up last to what costs nothing.
BY_COST = ["seq_len", "state_dir", "batch_size", "dtype", "state_dtype", "delay", "accumulate"]
BY_COST += ["offload_activations", "stream_params", "transfer", pool.SETTING]
MOST_SUGGESTIONS = 3  # That the compiler may turn down.


def advise(
    search: Search,
    job: Job,
    earlier: Layout | None = None,
    is_enough: Callable[[Choice], bool] = Choice.fits,
) -> str:
    """One sentence. A run that resumes from `earlier` is not told to become another run."""

    def may_fit(changes: Changes) -> bool:
        changed = job.changed(changes)
        return any(is_enough(search.weigh(changed, x)) for x in changed.layouts(search.machine))

    for _ in range(MOST_SUGGESTIONS):
        if not (changes := smallest_change(job.alternatives(earlier), may_fit)):
            break
        changed = job.changed(changes)
        choice = search.choose(changed)
        if is_enough(choice):
            if pool.SETTING in changes:
                changes[pool.SETTING] = choice.environment[pool.SETTING]
            return (
                f"The smallest change that fits is {job.spell(changes, choice.layout)}: then each "
                f"device needs {format_bytes(choice.device_bytes)} and the host "
                f"{format_bytes(choice.host.total)}."
            )
    return "No change of settings was found that fits this machine."


def smallest_change(
    alternatives: Mapping[str, Sequence[Any]], fits: Callable[[Changes], bool]
) -> Changes | None:
    """The changes to make, or None if not even all of them together are enough.

    A setting changes only as far as the cheaper ones cannot make up for.

    Args:
        alternatives: For settings in `BY_COST`, their other values, each smaller than the last.
        fits: Whether the job fits with these changes.
    """
    changes = {name: alternatives[name][-1] for name in BY_COST if alternatives.get(name)}
    if not fits(changes):
        return None
    for name in ("seq_len", "state_dir"):  # A disk is not worth rows that are a little longer.
        if fits(rest := {key: value for key, value in changes.items() if key != name}):
            changes = rest
    for name in list(changes):
        if fits(rest := {key: value for key, value in changes.items() if key != name}):
            changes = rest
        else:
            values = alternatives[name]
            is_enough = lambda value, rest=rest, name=name: fits(rest | {name: value})
            changes[name] = values[bisect.bisect(values, False, hi=len(values) - 1, key=is_enough)]
    return changes
