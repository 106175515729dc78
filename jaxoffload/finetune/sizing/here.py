"""Fits a job to the machine that it is about to run on, and says what was chosen."""

import datetime
import math
import sys
from collections.abc import Mapping

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload._host import format_bytes, how_to_free
from jaxoffload.engine import pool
from jaxoffload.finetune.sizing import drives
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.sizing.pace import Pace
from jaxoffload.fit import advice, machine
from jaxoffload.fit.gpus import FRACTION_SETTING
from jaxoffload.fit.layouts import STATE_DTYPES, Layout
from jaxoffload.fit.search import SPARE_SHARE, Choice, Search, spare_bytes
from jaxoffload.llm.network import trials
from jaxoffload.llm.network.layer import Implementations

NOTABLE_GAIN = 1.1


def try_kernels(job: Job, earlier: Layout | None, stored: Mapping[str, str]) -> Implementations:
    """On this machine's GPU. A resumed run keeps the `stored` ones, as long as they work."""
    dtype = np.dtype(job.with_precision_of(earlier).settings.dtype or "bfloat16")
    try:
        return machine.before_jax_starts(_try_kernels, job, dtype, stored)
    except RuntimeError as error:  # A kernel has taken the child process down.
        if job.settings.attention not in (None, "blockwise"):
            raise InputError(
                f"--attention {job.settings.attention} cannot be used: {error}"
            ) from None
        print(f"Warning: all is plain JAX, as trying the kernels failed: {error}", file=sys.stderr)
        return Implementations()


def _try_kernels(job: Job, dtype: np.dtype, stored: Mapping[str, str]) -> Implementations:
    wanted: dict[str, str | None] = {}
    for contest in trials.contests(job.model.config):
        if (name := stored.get(contest.title)) not in contest.implementations:
            continue
        assert name
        if obstacle := contest.obstacle(name, job.length, dtype):
            text = f"The run's {contest.title} was {name}, which cannot be used now: {obstacle}"
            print(f"{text}. Rounding will differ from here on.", file=sys.stderr)
        else:
            wanted[contest.title] = name
    if job.settings.attention:
        wanted["attention"] = job.settings.attention
    return trials.choose(job.model.config, job.length, dtype, wanted)


def decide(job: Job, data_bytes: int, earlier: Layout | None) -> Choice:
    """Looks at this machine, without starting JAX here, and chooses or raises `InputError`.

    Args:
        data_bytes: What this process holds of the examples.
        earlier: The layout of the checkpoint that the run resumes from.
    """
    free = machine.host_bytes()
    if job.has_disk:  # The Trainer fills its budget to the brim.
        free -= spare_bytes(free)
    limit = min(job.settings.host_memory or free, free)
    known = job, earlier, limit, machine.process_bytes(), data_bytes, machine.given_fraction()
    try:
        return machine.before_jax_starts(_decide, *known, True)
    except RuntimeError as error:  # XLA's own, or that of a child which it has aborted.
        print(f"The step's memory is estimated, as compiling it failed: {error}", file=sys.stderr)
        return machine.before_jax_starts(_decide, *known, False)


def _decide(
    job: Job,
    earlier: Layout | None,
    limit: int,
    process_bytes: int,
    data_bytes: int,
    fraction: float | None,
    compiles: bool,
) -> Choice:
    """The bytes are those of the process that will train, which may be this one's parent."""
    found = machine.look(limit, fraction)
    if found.gpu_memory:
        process_bytes = max(process_bytes, pool.BASELINE_BYTES * found.devices + data_bytes)
    found = found._replace(process_bytes=process_bytes)
    if not found.gpu_memory:  # There the step's exact size counts only under a tight budget.
        choice = Search(found).choose(job, earlier)
        is_tight = choice.host.total + choice.pool_bytes * found.devices > limit
        compiles &= job.has_disk and is_tight
    if compiles:
        print("Compiling the step, to see what fits.", file=sys.stderr, flush=True)
    search = Search(found, compiles)
    choice = search.choose(job, earlier)
    if compiles and not found.gpu_memory:  # The compiler ran in this process, which has grown.
        grown = max(machine.process_bytes(has_compiled=True), process_bytes)
        search.machine = found._replace(process_bytes=grown)
        choice = search.choose(job, earlier)
    if choice.missing_on_host or (choice.missing_on_device and choice.is_compiled):
        refusal = _refusal(job, choice, search.least_host_bytes(job, choice.layout))
        if earlier and not job.settings.state_dtype:
            refusal += (
                f" The run keeps its {earlier.state_dtype} state unless you pass --state-dtype."
            )
        suggestion = advice.advise(search, job.with_precision_of(earlier), earlier)
        raise InputError(f"{refusal} {suggestion}")
    return choice


def _refusal(job: Job, choice: Choice, needed: int) -> str:
    gpu, host_bytes = choice.machine.gpu_memory, choice.machine.host_bytes or 0
    if (missing := needed - host_bytes) > 0:
        text = f"this job needs {format_bytes(needed)} of host memory, but has "
        text += f"{format_bytes(host_bytes)}."
        if job.settings.host_memory == host_bytes:
            return f"{text} Raise --host-memory by {format_bytes(missing, round_up=True)}."
        if job.has_disk:  # What is freed adds to the spare too.
            missing = math.ceil(missing / (1 - SPARE_SHARE))
        return f"{text} {how_to_free(missing)}"
    assert gpu
    text = f"this job needs {format_bytes(choice.device_bytes)} and a margin on each GPU, "
    text += f"which has {format_bytes(gpu.free)} free of {format_bytes(gpu.total)}."
    if gpu.fraction:
        text += f" {FRACTION_SETTING} gives JAX {gpu.fraction:.0%} of it; try without."
    return text


def describe(choice: Choice, earlier: Layout | None = None) -> str:
    """The verdict comes first."""
    found, gpu = choice.machine, choice.machine.gpu_memory
    device = f"{format_bytes(choice.device_bytes)} on each of {found.devices} x {found.name}"
    if not choice.is_compiled:
        device = f"about {device}"
    if gpu:
        device += f" ({format_bytes(gpu.free)} free of {format_bytes(gpu.total)})"
    lines = [
        "It may not fit the GPU." if choice.missing_on_device else "It fits this machine.",
        device,
        f"{format_bytes(choice.host.total)} of the host's {format_bytes(found.host_bytes or 0)}",
        f"Choice: {choice.layout}",
        *(f"{name}={value}" for name, value in choice.environment.items()),
        *loss_of_precision(choice.layout),
    ]
    if earlier and not choice.layout.continues(earlier):
        lines.append(
            f"The checkpoint has {earlier.arithmetic}, so rounding will differ from here on."
        )
    return "\n  ".join(lines)


def loss_of_precision(layout: Layout) -> list[str]:
    """A line on it, if there is any."""
    if (name := layout.state_dtype) == STATE_DTYPES[0]:
        return []
    kind = "Packed int8" if name == "int8" else name
    return [f"{kind} state is lossy. --state-dtype float32 is exact, and larger."]


def describe_kernels(implementations: Implementations) -> str:
    fused = [part for part, name in implementations._asdict().items() if name == "fused"]
    others = "".join(f", fused {part.replace('_', ' ')}" for part in fused if part != "attention")
    return f"{implementations.attention} attention{others}"


def describe_pace(job: Job, pace: Pace, updates: int) -> str:
    total = datetime.timedelta(seconds=round(updates * pace.seconds))
    return (
        f"Modelled: {job.tokens / pace.seconds:,.0f} tokens a second, "
        f"{pace.seconds:,.1f} s an update, "
        f"and {total} for {updates:,} of them. The {pace.limit} is the limit."
    )


def describe_larger_batch(job: Job, choice: Choice, rates: drives.Rates | None) -> list[str]:
    """The disk's traffic is much the same for any batch. JAX may start in this process."""
    if not (choice.host.footprint.disk and choice.machine.gpu_memory):
        return []
    size = 2 * math.ceil(job.rows / (job.settings.accumulate or 1))
    larger = job.changed({"batch_size": size})._replace(rows=2 * job.rows)
    other = Search(choice.machine).choose(larger)

    def speed(job: Job, choice: Choice) -> float:
        return (
            job.tokens / job.pace(choice.layout, choice.machine, drives.busy(choice, rates)).seconds
        )

    gain = speed(larger, other) / speed(job, choice)
    wear = other.host.footprint.written / (2 * choice.host.footprint.written)
    if not other.fits() or (gain < NOTABLE_GAIN and wear * NOTABLE_GAIN > 1):
        return ["A larger batch would gain little."]
    return [
        f"--batch-size {size} would run at {gain:.2f} times the speed, and write {wear:.2f} times "
        "as much for each token (modelled)."
    ]
