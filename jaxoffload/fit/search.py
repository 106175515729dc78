"""The search for a layout that fits a machine. The compiler confirms what an estimate suggests."""

import copy
import itertools
import math
import os
from collections.abc import Hashable
from dataclasses import dataclass

import jax
import numpy as np

from jaxoffload.device.launch import Needs
from jaxoffload.engine import memory, pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fit import dry_run
from jaxoffload.fit.gpus import FRACTION_SETTING, Gpu
from jaxoffload.fit.layouts import Job, Layout
from jaxoffload.fit.machine import Machine
from jaxoffload.spec.options import Allowance
from jaxoffload.spec.sharding import DATA_AXIS

# Left free on the host where a layout allows it, for loading and saving: this share of the
# Trainer's arrays, up to so many bytes. So a small model gives up nothing for it.
SPARE_SHARE, MOST_SPARE_BYTES = 0.05, 2 << 30
OPTIMISM = 0.7  # The compiler is asked about a layout if this much of the estimate would fit.
TRAFFIC_GAIN = 0.05  # Another layout is compiled only if it may save this share of disk traffic.


@dataclass(frozen=True)
class Choice:
    """A layout, with what it takes of a machine.

    Attributes:
        environment: XLA's settings, which must be made before JAX starts.
        pool_bytes: In JAX's pool, on each device.
        ring_bytes: Beside that pool, for the direct route.
        is_compiled: Whether `pool_bytes` is the compiler's figure, or an estimate.
        host: Counted. It includes the devices' bytes if the CPU computes.
        spare_bytes: What we would like to leave free on the host.
        budget: The Trainer's `host_memory`, if it gets `state_dir`.
    """

    machine: Machine
    layout: Layout
    environment: dict[str, str]
    pool_bytes: int
    ring_bytes: int
    is_compiled: bool
    host: memory.HostUse
    spare_bytes: int
    budget: int | None

    @property
    def device_bytes(self) -> int:
        return self.pool_bytes + self.ring_bytes

    @property
    def allowance(self) -> Allowance | None:
        """With it, a Trainer's count is this very one."""
        return Allowance(self.budget, self.host.process) if self.budget else None

    @property
    def traffic(self) -> int:
        """What an update reads from `state_dir` and writes to it."""
        return self.host.footprint.read + self.host.footprint.written

    @property
    def missing_on_device(self) -> int:
        gpu = self.machine.gpu_memory
        return max(self.pool_bytes - gpu.largest_pool(self.ring_bytes), 0) if gpu else 0

    @property
    def missing_on_host(self) -> int:
        return max(self.host.total - (self.machine.host_bytes or self.host.total), 0)

    def fits(self, with_spare: bool = False) -> bool:
        needed = self.host.total + (self.spare_bytes if with_spare else 0)
        return not self.missing_on_device and needed <= (self.machine.host_bytes or needed)


class Search:
    """Fits jobs to one machine, and remembers what the compiler has said.

    Args:
        compiles: Whether the compiler confirms each choice. Otherwise the estimate decides.
        gpu: The card to compile for, if it is not one of JAX's own devices.
    """

    def __init__(self, machine: Machine, compiles: bool = False, gpu: Gpu | None = None) -> None:
        self.machine, self.gpu, self._compiles = machine, gpu, compiles
        self._steps: dict[Hashable, dry_run.CompiledStep] = {}
        self._scale = OPTIMISM if compiles else 1.0  # Of the estimate's activations.
        self._mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | None = None
        if machine.devices > 1 and compiles and not gpu:
            self._mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (DATA_AXIS,))
        elif machine.devices > 1:
            self._mesh = jax.sharding.AbstractMesh((machine.devices,), (DATA_AXIS,))

    def choose(self, job: Job, earlier: Layout | None = None) -> Choice:
        """The best layout that fits, or else the nearest miss. A resumed run has an `earlier`."""
        candidates = job.layouts(self.machine, earlier)
        # To leave that one would change the run's bits, which no estimate may decide.
        for layout in (x for x in candidates if x.continues(earlier)):
            if self._confirm(job, layout).fits():
                break
        search = self._least_traffic if self._budget(job) else self._first_in_ram
        if choice := search(job, candidates, earlier):
            return choice
        misses = (self.weigh(job, layout) for layout in candidates)
        return self._confirm(job, min(misses, key=_distance).layout)

    def weigh(self, job: Job, layout: Layout) -> Choice:
        """By the compiler's figures if it has given them, and else by the estimate."""
        found, blueprint = self.machine, self.blueprint(job, layout)
        compiled = self._steps.get(job.program(layout))
        step = compiled or self._estimate(job, layout, blueprint)
        host = memory.Host(found.gpu_memory is None, found.process_bytes)
        spare = spare_bytes(memory.footprint(blueprint).host)

        environment = {}
        if (gpu := found.gpu_memory) and gpu.fraction is None:
            environment[FRACTION_SETTING] = gpu.fraction_for(step.pool_bytes, sum(blueprint.rings))
        use = memory.count(blueprint, host, step.needs)
        if job.limits_pool and _needs_pool_limit(use, (found.host_bytes or math.inf) - spare):
            environment[pool.SETTING] = str(use.better_limit_gib)
            host = host._replace(pool_limit_gib=use.better_limit_gib)
            use = memory.count(blueprint, host, step.needs)

        if budget := self._budget(job):
            with_disk = self.blueprint(job, layout, budget)
            spilling = memory.count(with_disk, host, step.needs)
            spilled = spilling.footprint.disk + spilling.footprint.in_files
            if use.total <= budget < spilling.total + spilled:
                budget = None  # Only the buffers for the disk would make it need one.
            else:
                blueprint, use = with_disk, spilling
        return Choice(
            machine=found,
            layout=layout,
            environment=environment,
            pool_bytes=step.pool_bytes,
            ring_bytes=sum(blueprint.rings),
            is_compiled=compiled is not None,
            host=use,
            spare_bytes=spare,
            budget=budget,
        )

    def compile(self, job: Job, layout: Layout) -> dry_run.CompiledStep:
        if (key := job.program(layout)) in self._steps:
            return self._steps[key]
        loss, args = job.call(layout)
        blueprint = self.blueprint(job, layout, self._budget(job))
        step = self._steps[key] = dry_run.compile_step(loss, blueprint, args, self.gpu)
        # So that the next layout is not compiled only to be turned down for the same reason.
        if (estimate := job.estimate(layout, self.machine)).activations:
            activations = step.pool_bytes - estimate.weights - estimate.logits
            self._scale = max(self._scale, activations / estimate.activations)
        return step

    def blueprint(self, job: Job, layout: Layout, budget: int | None = None) -> Blueprint:
        return job.blueprint(layout, self._mesh, budget)

    def least_host_bytes(self, job: Job, layout: Layout) -> int:
        """The buffers for a disk grow with the budget, so a larger one may be short again."""
        other = copy.copy(self)
        while (choice := other.weigh(job, layout)).missing_on_host:
            other.machine = other.machine._replace(host_bytes=choice.host.total)
        return choice.host.total

    def _estimate(self, job: Job, layout: Layout, blueprint: Blueprint) -> dry_run.CompiledStep:
        estimate = job.estimate(layout, self.machine)
        in_pool = estimate.on_device(self._scale)
        working = in_pool if layout.stream_params else in_pool - estimate.weights
        # Only the compiler knows the pinned scratch. If it will not be asked, allow a whole leaf.
        pinned = 0 if self._compiles else max(memory.pool_allocations(blueprint), default=0)
        return dry_run.CompiledStep(in_pool, Needs(working, pinned, estimate.offloaded))

    def _confirm(self, job: Job, layout: Layout) -> Choice:
        """Compiles, unless the host is too small whatever the step takes of a GPU."""
        choice = self.weigh(job, layout)
        if not self._compiles or (choice.missing_on_host and self.machine.gpu_memory):
            return choice
        self.compile(job, layout)
        return self.weigh(job, layout)

    def _budget(self, job: Job) -> int | None:
        return self.machine.host_bytes if job.has_disk else None

    def _first_in_ram(
        self, job: Job, candidates: list[Layout], earlier: Layout | None
    ) -> Choice | None:
        for spares, layout in itertools.product((True, False), candidates):
            with_spare = spares and not layout.continues(earlier)
            if not self.weigh(job, layout).fits(with_spare):
                continue
            if (choice := self._confirm(job, layout)).fits(with_spare):
                return choice
        return None

    def _least_traffic(
        self, job: Job, candidates: list[Layout], earlier: Layout | None
    ) -> Choice | None:
        """Of those that need no disk, that is the first. Each compilation may change the order."""
        while fitting := [x for x in (self.weigh(job, y) for y in candidates) if x.fits()]:
            fitting = [x for x in fitting if x.layout.continues(earlier)] or fitting
            # The pinned route would save the rings' few bytes, but hides no update and cannot
            # send more to the disk if a step needs it.
            fitting = [x for x in fitting if x.ring_bytes or not x.traffic] or fitting
            least, *others = sorted(fitting, key=lambda x: (x.traffic, x.host.footprint.written))
            best = next(x for x in fitting if x is least or _is_as_good(x, least))
            if best.is_compiled or not self._compiles:
                return best
            for other in others:
                if other.is_compiled and (1 - TRAFFIC_GAIN) * other.traffic < best.traffic:
                    return other
            self.compile(job, best.layout)
        return None


def spare_bytes(size: int) -> int:
    return min(int(SPARE_SHARE * size), MOST_SPARE_BYTES)


def _is_as_good(choice: Choice, least: Choice) -> bool:
    """A layout that is preferred does not lose for the RAM that its buffers take from the state."""
    is_as_exact = choice.layout[:2] == least.layout[:2]
    is_close = choice.traffic <= least.traffic + 2 * choice.ring_bytes
    return bool(least.traffic and choice.machine.gpu_memory) and is_as_exact and is_close


def _distance(miss: Choice) -> tuple[bool, int, int]:
    return miss.missing_on_device > 0, miss.missing_on_host, miss.missing_on_device


def _needs_pool_limit(use: memory.HostUse, available: float) -> bool:
    """Whether the user has set no limit for XLA's pinned pool, and the default does not do."""
    if not use.better_limit_gib or os.getenv(pool.SETTING) or pool.preallocates():
        return False
    return use.better_limit_gib << 30 > pool.limit() or use.total > available
