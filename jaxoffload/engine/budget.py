"""Holds a Trainer to `host_memory`, and to what the host has."""

import logging
import math

from jaxoffload import _host
from jaxoffload._host import format_bytes
from jaxoffload.device.launch import Needs
from jaxoffload.device.route import Route
from jaxoffload.engine import memory, pool
from jaxoffload.engine.blueprint import Blueprint

log = logging.getLogger("jaxoffload")


class Budget:
    """Shares RAM out among the tiers, and takes it back as programs turn out to need it.

    What a step needs depends on its batch, which a Trainer does not know when it is made.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._resident = blueprint, _host.resident_bytes()
        process = max(memory.process_bytes(), blueprint.options.process_bytes)
        self._host = memory.Host(blueprint.model.platform == "cpu", process)
        self._needs = Needs()  # The most that any program has needed.
        self._use = memory.count(blueprint, self._host, self._needs)
        self._logged: str | None = None

    def require(self, processes_here: int) -> None:
        """Raises unless the Trainer fits its budget, and this host its processes' share."""
        blueprint, use = self._blueprint, self._use
        self._require_within_budget(use)
        share = (use.footprint.host + use.beside) / blueprint.processes
        if not self._host.is_device:  # CUDA's libraries load as the first step compiles.
            share += max(pool.BASELINE_BYTES - self._resident, 0)
        advice = ""
        if use.better_limit_gib:
            advice = f" {pool.SETTING}={use.better_limit_gib} caps XLA's pinned pool."
        self._require_of_host(math.ceil(share * processes_here), "this model", advice)
        on_disk = use.footprint.disk
        if blueprint.spills_staged:
            on_disk += memory.spare_weight_bytes(blueprint)
        blueprint.store.require_disk(on_disk // blueprint.processes)

    def allot(self) -> None:
        """Before anything is allocated."""
        self._blueprint.allot(memory.room(self._blueprint, self._use.outside))

    def admit(self, needs: Needs, route: Route) -> None:
        """Makes room for a new program, or raises and leaves all as it was. No update may run."""
        blueprint, before = self._blueprint, self._use
        most = Needs(*map(max, needs, self._needs))
        after = memory.count(blueprint, self._host, most)
        if blueprint.options.host_memory:
            _host.return_freed_memory()  # The compiler's, which would stand beside the step's.
        self._require_within_budget(after)
        if more := (most.activations - self._needs.activations) * blueprint.model.mesh.size:
            freed = before.footprint.host - after.footprint.host
            self._require_of_host((more - freed) // blueprint.processes, "offload_activations")
        if after.outside > before.outside and blueprint.options.host_memory:
            blueprint.allot(memory.room(blueprint, after.outside), route.unpinned)
        self._needs, self._use = most, after
        if (notice := memory.wear_notice(after.footprint)) != self._logged:
            log.info("jaxoffload: %s", notice)
            self._logged = notice

    def _require_within_budget(self, use: memory.HostUse) -> None:
        blueprint, options = self._blueprint, self._blueprint.options
        needed = -(-use.total // blueprint.processes)
        if options.host_memory is None or needed <= options.host_memory:
            return
        parts = {
            "the process itself": use.process,
            "the Trainer's arrays and buffers": use.footprint.host + use.beside,
            "the step": use.step,
        }
        each = [f"{format_bytes(n // blueprint.processes)} for {x}" for x, n in parts.items() if n]
        advice = "A smaller batch takes less, and lazy params take nothing until they are read."
        if not options.state_dir:
            advice = "With state_dir, a disk takes what does not fit."
        elif not (blueprint.spills_staged and options.stream_params):
            advice = "With transfer='direct' and stream_params=True, the weights and the gradients "
            advice += "can go to the disk too."
        raise MemoryError(
            f"host_memory is {format_bytes(options.host_memory)}, but this needs at least "
            f"{format_bytes(needed, round_up=True)}: {', '.join(each)}. {advice}"
        )

    def _require_of_host(self, needed: int, what: str, more_advice: str = "") -> None:
        available, source = _host.memory_limit()
        if needed <= available:
            return
        advice = (
            "state_dtype=jnp.int8 saves up to 9 bytes a parameter, state_dir up to 12, and "
            "delay=None and accumulate=1 about 4 each."
        )
        if self._blueprint.options.state_dir:
            advice = "With transfer='direct', a lower host_memory sends more to the disk."
        raise MemoryError(
            f"{what} needs {needed} bytes ({format_bytes(needed)}) of host memory, but {source} "
            f"leaves {format_bytes(available)}. {_host.how_to_free(needed - available)} "
            f"{advice}{more_advice}"
        )
