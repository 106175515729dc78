"""What a job asks of its disks: space, time and wear."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload._host import format_bytes
from jaxoffload.engine.memory import RATED_TERABYTES
from jaxoffload.finetune.sizing import estimate
from jaxoffload.finetune.sizing.job import Job, export_dtype
from jaxoffload.finetune.sizing.pace import DiskTime
from jaxoffload.fit.layouts import Layout
from jaxoffload.fit.search import Choice
from jaxoffload.llm.hub.source import INDEX, Source, read_json
from jaxoffload.state.block_file import BlockFile, aligned_bytes

# By default a run saves this often, and less often in proportion if a checkpoint is larger.
SAVE_MINUTES, SAVE_BYTES = 30, 100 << 30
MOST_HEADER_BYTES = 1 << 20  # What a model's files have beyond its weights, if all of them train.
NOTABLE_WEAR = 0.001  # The share of a drive's life from which a run is told what it writes.
ONE_CHECKPOINT = "With --save-minutes inf, the run makes only one checkpoint"
PROBE_BYTES, PROBE_BLOCK_BYTES, PROBE_SECONDS = 256 << 20, 16 << 20, 0.5


class Need(NamedTuple):
    """Space on a disk."""

    what: str
    size: int
    folder: Path | None  # It need not exist yet. None if `plan` is not told.
    present: int = 0  # The part of `size` that is there already.
    freed: int = 0  # The part that is free again when the export begins.
    is_last: bool = False  # Whether it is the export.
    remedy: str | None = None  # How to need less.


class Rates(NamedTuple):
    """Bytes a second, with direct I/O."""

    read: float
    written: float


USUAL_RATES = Rates(6e9, 6e9)  # Of a good NVMe drive, where none has been measured.


def nearest_existing(folder: Path) -> Path:
    return next(x for x in (folder, *folder.absolute().parents) if os.path.lexists(x))


def save_minutes(job: Job, layout: Layout) -> float:
    if job.settings.save_minutes is not None:
        return job.settings.save_minutes
    return round(SAVE_MINUTES * max(job.checkpoint_bytes(layout) / SAVE_BYTES, 1))


def needs(
    job: Job,
    choice: Choice,
    source: Source | None = None,
    saved: int = 0,
    updates: int | None = None,
    has_best: bool = False,
) -> list[Need]:
    """All that the job puts on disks.

    Args:
        source: Of the model. Without it, the files are counted from the shapes, and as absent.
        saved: How many checkpoints the run has already.
        updates: How many it has yet to make, if that is known.
        has_best: Whether it has kept its best weights already.
    """
    settings, state = job.settings, choice.host.footprint.disk
    each = job.checkpoint_bytes(choice.layout)
    keep, output = settings.keep_checkpoints, settings.output
    saves = math.inf if updates is None else updates
    if settings.save_minutes == math.inf and not settings.save_steps:
        saves = min(saves, 1)
    most = int(min(keep + 1, saved + saves))  # The new one is whole before an old one goes.
    count = {1: "a checkpoint", 2: "two checkpoints"}.get(most, f"{most} checkpoints")
    checkpoints = Need(
        f"{count} of {format_bytes(each)}",
        most * each,
        output,
        present=saved * each,
        freed=max(most - keep, 0) * each,
        remedy=ONE_CHECKPOINT if most > 1 and not (saved or settings.save_steps) else None,
    )

    files = _model_files(job, source)
    untrained = files.size - _stored_bytes(job)
    untrained = untrained if untrained > MOST_HEADER_BYTES and not job.roles.borrows else 0
    best = job.weight_bytes if settings.keep_best else 0
    found = [
        Need("--state-dir", state, settings.state_dir, freed=state),
        checkpoints,
        Need("the best weights and their successor", 2 * best, output, best * has_best, freed=best),
        Need("a copy of what is not trained", untrained, output, untrained * bool(saved)),
        files,
        Need("the export", _export_bytes(job, choice.layout) + untrained, output, is_last=True),
    ]
    return [need for need in found if need.size]


def peak(needs: Sequence[Need]) -> int:
    """The most that these add to a disk at once, in training or in the export."""
    training = sum(x.size - x.present for x in needs if not x.is_last)
    exporting = sum(x.size - x.present - x.freed for x in needs)
    return max(training, exporting, 0)


def _export_bytes(job: Job, layout: Layout) -> int:
    if job.roles.borrows:
        return job.weight_bytes
    dtype = export_dtype(layout.dtype) or job.model.stored_dtype
    return estimate.parameters(job.model) * np.dtype(dtype).itemsize


def _stored_bytes(job: Job) -> int:
    return estimate.parameters(job.model.base) * job.model.stored_dtype.itemsize


def _model_files(job: Job, source: Source | None) -> Need:
    size = _stored_bytes(job)
    if source is None:
        return Need("the model's files", size, None)
    if source.is_local:
        size = present = sum(path.stat().st_size for path in source.weight_files())
    else:
        if index := source.find(INDEX):  # It knows of a vision tower too.
            with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
                size = max(int(read_json(index)["metadata"]["total_size"]), size)
        cached = filter(Path.is_file, source.folder.glob("*.safetensors"))
        present = min(sum(path.stat().st_size for path in cached), size)
    return Need("the model's files", size, source.folder, present)


def require(needs: Sequence[Need]) -> None:
    """Raises unless each file system has space for all that goes to it."""
    systems: dict[int, tuple[Path, list[Need]]] = {}
    for need in needs:
        if need.folder:
            folder = nearest_existing(need.folder)
            systems.setdefault(_file_system(folder), (folder, []))[1].append(need)
    for folder, parts in systems.values():
        if (free := shutil.disk_usage(folder).free) >= peak(parts):
            continue
        refusal = (
            f"the disk of {folder} has {format_bytes(free)} free, but needs "
            f"{format_bytes(peak(parts), round_up=True)} at once: {_describe_needs(parts)}"
        )
        raise InputError(". ".join([refusal, *(x.remedy for x in parts if x.remedy)]))


def _file_system(folder: Path) -> int:
    return folder.stat().st_dev


def _describe_needs(needs: Sequence[Need]) -> str:
    parts = []
    for need in needs:
        if need.size > need.present:
            more = " more" if need.present else ""
            parts.append(f"{format_bytes(need.size - need.present)}{more} for {need.what}")
    return ", ".join(parts)


def measure(folder: Path, size: int) -> Rates:
    """Writes up to `size` bytes to a file that has no name, and reads them back."""
    file, block = BlockFile(folder), aligned_bytes(min(size, PROBE_BLOCK_BYTES))
    # Some file systems compress.
    block[:] = np.frombuffer(np.random.default_rng(0).bytes(block.size), np.uint8)

    def rate(transfer: Callable[[np.ndarray, int], None], most: int) -> tuple[float, int]:
        began, done = time.perf_counter(), 0
        while done < most and (not done or time.perf_counter() - began < PROBE_SECONDS):
            transfer(block, done)
            done += block.size
        return done / (time.perf_counter() - began), done

    with contextlib.closing(file):
        file.reserve(0, size := min(size, PROBE_BYTES))
        written, size = rate(file.write, size)
        return Rates(rate(file.read, size)[0], written)


def busy(choice: Choice, rates: Rates | None) -> DiskTime:
    own, rates = choice.host.footprint, rates or USUAL_RATES
    seconds = own.read / rates.read + own.written / rates.written
    updating = own.swept[0] / rates.read + own.swept[1] / rates.written
    return DiskTime(updating, seconds - updating)


def describe(
    job: Job, choice: Choice, needs: Sequence[Need], rates: Rates | None, updates: int
) -> list[str]:
    """Lines on the space, on each update, and on what so many updates write if that is much."""
    own, minutes = choice.host.footprint, save_minutes(job, choice.layout)
    lines = [f"{format_bytes(peak(needs))} of disk at once: {_describe_needs(needs)}"]
    seconds = job.pace(choice.layout, choice.machine, busy(choice, rates)).seconds
    if own.in_files:
        lines.append(
            f"{format_bytes(own.in_files)} of the model stay in its files. Each pass reads them."
        )
    if own.disk:
        lines.append(
            f"Each update reads {format_bytes(own.read)} from --state-dir and writes "
            f"{format_bytes(own.written)}."
        )
        if rates:
            lines.append(
                f"That takes {sum(busy(choice, rates)):,.1f} s at this disk's measured "
                f"{rates.read / 1e9:.2f} GB/s of "
                f"reading and {rates.written / 1e9:.2f} GB/s of writing."
            )
    elif job.settings.state_dir:
        lines.append("All fits the host's memory, so no update needs --state-dir.")
    # An update is seldom as quick as modelled, and a longer run saves more often.
    interval = math.ceil(min(60 * minutes / seconds, job.settings.save_steps or updates, updates))
    saves = math.ceil(updates / max(interval, 1))
    when = "at the end" if minutes == math.inf else f"one each {minutes:g} minutes"
    when = "one each --save-steps" if interval == job.settings.save_steps else when
    each = job.checkpoint_bytes(choice.layout)
    written = own.disk + updates * own.written + saves * each + _export_bytes(job, choice.layout)
    if (wear := written / (RATED_TERABYTES * 1e12)) < NOTABLE_WEAR:
        return lines
    run = "One update writes" if updates == 1 else f"{updates:,} updates write"
    return [
        *lines,
        f"{run} at least {written / 1e12:,.1f} TB, with the export and {saves:,} x "
        f"{format_bytes(each)} of checkpoints, {when}.",
        f"That is {wear:.1%} of the {RATED_TERABYTES} TB that a "
        "drive of 1 TB is usually rated for.",
    ]
