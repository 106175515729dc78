"""The smallest change of flags that makes a job fit."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxoffload._machine import format_bytes
from jaxoffload.finetune.choice import Choice, Job, choose
from jaxoffload.finetune.machine import Machine

SHORTEST = 128  # Rows that are worth proposing, in tokens.
CHOSEN = ("stream_params", "transfer", "state_dtype", "accumulate", "dtype")


class Remedy(NamedTuple):
    """A job that fits by count and estimate, and the flags that make it."""

    flags: list[str]
    job: Job
    choice: Choice

    def describe(self, device_bytes: int, host_bytes: int) -> str:
        return (
            f"The smallest change that fits is {' '.join(self.flags)}: then each device needs "
            f"{format_bytes(device_bytes)} and the host {format_bytes(host_bytes)}."
        )


def remedies(job: Job, machine: Machine) -> Iterator[Remedy]:
    """From the smallest: undoing flags that override our choice, fewer rows, a disk, shorter rows.

    Each is the least of its kind, given that the smaller kinds were not enough.
    """
    settings = job.settings
    given = [name for name in CHOSEN if getattr(settings, name) is not None]

    def attempt(freed: tuple[str, ...], **changes: Any) -> Remedy | None:
        changes = {name: x for name, x in changes.items() if x != _value(job, name)}
        values: dict[str, Any] = dict.fromkeys(freed) | changes
        changed = dataclasses.replace(settings, **values)
        rows = changed.rows if changed.rows != settings.rows else job.rows
        new = Job(job.model, changed, rows, changed.seq_len or job.length)
        choice = choose(new, machine)
        if not ((freed or changes) and choice.fits_device and choice.fits_host()):
            return None
        flags = [_flag(name, x) for name, x in changes.items()]
        for name in freed:
            value = 1 if name == "accumulate" else getattr(choice.layout, name)
            if name == "accumulate" and choice.layout.accumulate > 1:
                flags.append("no --accumulate")
            elif value != getattr(settings, name):
                flags.append(_flag(name, value))
        return Remedy(flags, new, choice)

    subsets = [x for size in range(len(given) + 1) for x in itertools.combinations(given, size)]
    batches = range(1, _value(job, "batch_size"))
    disks = [settings.state_dir] if settings.state_dir else [None, Path("DIR")]
    for disk in disks:
        if not attempt(tuple(given), state_dir=disk, batch_size=1) and not attempt(
            tuple(given), state_dir=disk
        ):
            continue
        yield from filter(None, (attempt(freed, state_dir=disk) for freed in subsets))
        for freed in subsets:
            yield from _largest(
                batches, lambda n, x=freed, y=disk: attempt(x, state_dir=y, batch_size=n)
            )
    lengths = range(SHORTEST, job.length, SHORTEST)
    for disk, changes in itertools.product(disks, ({}, {"batch_size": 1})):
        yield from _largest(
            lengths, lambda n, x=disk, y=changes: attempt(tuple(given), state_dir=x, seq_len=n, **y)
        )


def _value(job: Job, name: str) -> Any:
    return job.length if name == "seq_len" else getattr(job.settings, name)


def _flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    return f"--{'no-' * (not value)}{flag}" if isinstance(value, bool) else f"--{flag} {value}"


def _largest(sizes: range, attempt: Callable[..., Remedy | None]) -> Iterator[Remedy]:
    """The remedy with the largest of `sizes` that fits, if one does."""
    best = attempt(sizes[0]) if sizes else None
    sizes = sizes[1:]
    while best and sizes:
        middle = len(sizes) // 2
        found = attempt(sizes[middle])
        best, sizes = (found, sizes[middle + 1 :]) if found else (best, sizes[:middle])
    if best:
        yield best
