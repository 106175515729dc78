"""The count of what a Trainer takes from its host and its disk, made from shapes alone."""

from typing import NamedTuple

import jax

from jaxoffload import _host, _trees
from jaxoffload._host import format_bytes
from jaxoffload.device.launch import Needs
from jaxoffload.engine import pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fusion.fused import Fused
from jaxoffload.state.stores import Tier, piece_bytes, total_bytes

RATED_TERABYTES = 600  # A usual warranty for a consumer drive of 1 TB.
# Beyond what the process holds at the start: for the compiler, and for loading and saving.
HEADROOM_BYTES = 256 << 20


class Footprint(NamedTuple):
    """The bytes of a Trainer's own arrays, over all processes."""

    host: int
    staged: int  # The part of `host` that the route holds.
    disk: int
    read: int  # From the disk, for each update.
    written: int
    in_files: int  # Borrowed weights that are not in RAM. `read` includes them.
    swept: tuple[int, int]  # The part of `read` and of `written` that is the update's own.


class Host(NamedTuple):
    """What the count must know of the machine.

    Attributes:
        is_device: Whether the CPU computes, so that the device's memory is the host's.
        process_bytes: What each process holds by itself. With GPUs it is at least CUDA's baseline.
        pool_limit_gib: Of XLA's pinned pool, in place of the environment's.
    """

    is_device: bool = False
    process_bytes: int = 0
    pool_limit_gib: int | None = None


class HostUse(NamedTuple):
    """Bytes on all hosts together.

    Attributes:
        footprint: The Trainer's own arrays.
        process: What the processes and CUDA take by themselves.
        beside: What else the Trainer takes, whatever its batch. It includes `pool_slack`.
        step: What its programs work in.
        pool_slack: What XLA's pinned pools take beyond what they hold.
        better_limit_gib: A limit for those pools that is needed, or that saves memory.
    """

    footprint: Footprint
    process: int
    beside: int
    step: int
    pool_slack: int
    better_limit_gib: int | None

    @property
    def outside(self) -> int:
        return self.process + self.beside + self.step

    @property
    def total(self) -> int:
        return self.footprint.host + self.outside


def process_bytes() -> int:
    """What a Trainer that is made now counts for this process."""
    return _host.resident_bytes() + HEADROOM_BYTES


def count(blueprint: Blueprint, host: Host, needs: Needs) -> HostUse:
    """The one sum that the Trainer's budget, `plan` and `finetune` all go by."""
    options, devices = blueprint.options, blueprint.model.mesh.size
    process, weights = host.process_bytes * blueprint.processes, total_bytes(blueprint.weight_types)
    slack, better = 0, None
    if host.is_device:
        step = needs.on_device + needs.activations
        beside = sum(blueprint.rings) * devices + (0 if options.stream_params else weights)
    else:
        step = needs.pinned + needs.activations
        process = max(process, pool.BASELINE_BYTES * devices)
        slack, better = _pool_slack(blueprint, needs.pinned, host.pool_limit_gib)
        beside = slack * devices
    if options.host_memory and not blueprint.spills_staged:
        beside += spare_weight_bytes(blueprint)
    own = footprint(blueprint, process + beside + step * devices)
    return HostUse(own, process, beside, step * devices, slack * devices, better)


def spare_weight_bytes(blueprint: Blueprint) -> int:
    """With a forecast in the device's weights, `evaluate` stages a copy without one."""
    delay = blueprint.options.delay
    return total_bytes(blueprint.weight_types) if delay and delay.lookahead else 0


def footprint(blueprint: Blueprint, outside: int = 0) -> Footprint:
    """If the processes hold `outside` bytes besides, which count against `host_memory`."""
    devices, kept = blueprint.model.mesh.size, room(blueprint, outside)
    spilled = {
        tier: max(total_bytes(types) - kept[tier] * devices, 0)
        for tier, types in blueprint.spillable.items()
    }
    host, staged = _bytes_without_a_disk(blueprint)
    pinned = [Tier.IN_FILES, Tier.FROZEN, Tier.WEIGHTS]
    if blueprint.stages_sums:
        pinned.append(Tier.GRADIENTS)
    in_files = spilled.get(Tier.IN_FILES, 0)

    def traffic(counts: dict[Tier, tuple[float, float]]) -> tuple[int, int]:
        read = sum(spilled.get(tier, 0) * reads for tier, (reads, _) in counts.items())
        written = sum(spilled.get(tier, 0) * writes for tier, (_, writes) in counts.items())
        return int(read), int(written)

    swept, passed = traffic(_in_the_update(blueprint)), traffic(_in_the_passes(blueprint))
    return Footprint(
        host=host - sum(spilled.values()),
        staged=staged - sum(spilled.get(tier, 0) for tier in pinned),
        disk=sum(spilled.values()) - in_files,
        read=swept[0] + passed[0],
        written=swept[1] + passed[1],
        in_files=in_files,
        swept=swept,
    )


def room(blueprint: Blueprint, outside: int) -> dict[Tier, int]:
    """Each device's RAM for the tiers that may spill. The hottest is served first."""
    left, devices = 0, blueprint.model.mesh.size
    if budget := blueprint.options.host_memory:
        fixed = _bytes_without_a_disk(blueprint)[0]
        fixed -= sum(map(total_bytes, blueprint.spillable.values()))
        left = max(budget * blueprint.processes - outside - fixed, 0) // devices
    shares = {}
    for tier in sorted(blueprint.spillable, reverse=True):
        shares[tier] = min(left, sum(piece_bytes(blueprint.spillable[tier])))
        left -= shares[tier]
    return shares


def _bytes_without_a_disk(blueprint: Blueprint) -> tuple[int, int]:
    """All the arrays and buffers if none were spilled, and the part that the route holds."""
    model, encodings = blueprint.model, blueprint.encodings
    stored = sum(map(total_bytes, blueprint.stored_types.values()))
    staged = total_bytes(blueprint.staged_types)
    staged += (blueprint.rings.down + blueprint.link_buffer_bytes) * model.mesh.size
    sums = 0 if blueprint.stages_sums else sum(map(total_bytes, blueprint.sum_types))
    moments = {i for own in encodings for indices, _ in own.moments for i in indices}
    others = [x for i, x in enumerate(jax.tree.leaves(blueprint.state_types)) if i not in moments]
    others += [leaf.type for leaf in model.frozen if not leaf.is_streamed]
    host = stored + staged + sums + _trees.nbytes(others) + _unfused_bytes(blueprint)
    host += blueprint.handover_bytes * model.mesh.size
    return host + blueprint.sweep_buffer_bytes(blueprint.store) * blueprint.processes, staged


def _in_the_update(blueprint: Blueprint) -> dict[Tier, tuple[float, float]]:
    """How often it reads and writes a byte of each tier. Two copies take turns."""
    is_master = any(own.shares_weights for own in blueprint.encodings)
    return {
        Tier.MOMENTS: (1, 1),
        Tier.MASTER: (1, 1),
        Tier.GRADIENTS: (1 / blueprint.copies, 0),
        Tier.WEIGHTS: (is_master / blueprint.copies, 1 / blueprint.copies),
    }


def _in_the_passes(blueprint: Blueprint) -> dict[Tier, tuple[float, float]]:
    """Likewise for an update's forward and backward passes, if nothing is handed over."""
    batches, copies = blueprint.options.accumulate, blueprint.copies
    fetches = 2 * batches if blueprint.options.stream_params else 1
    return {
        Tier.IN_FILES: (fetches, 0),
        Tier.GRADIENTS: ((batches - 1) / copies, batches / copies),
        Tier.FROZEN: (fetches, 0),
        Tier.WEIGHTS: (fetches / copies, 0),
    }


def _unfused_bytes(blueprint: Blueprint) -> int:
    """A jitted optimizer's results stand beside the old state until all are computed."""
    if blueprint.is_fused:
        return 0
    weights = [blueprint.model.master_types()] * blueprint.copies
    return _trees.nbytes([blueprint.state_types, weights])


def pool_allocations(blueprint: Blueprint) -> list[int]:
    """What each GPU takes from XLA's pinned pool."""
    return piece_bytes(blueprint.staged_types) if blueprint.route_type.uses_pool else []


def _pool_slack(
    blueprint: Blueprint, scratch: int, limit_gib: int | None
) -> tuple[int, int | None]:
    """For each GPU, and a better limit. If the limit is too low, it is for the least that works."""
    if not (allocations := pool_allocations(blueprint)):
        return 0, None
    allocations.append(scratch)
    tightest = pool.tightest_limit_gib(allocations)
    least = pool.reserved_bytes(allocations, tightest << 30)
    try:
        taken = pool.reserved_bytes(allocations, limit_gib << 30 if limit_gib else pool.limit())
    except MemoryError:
        return least - sum(allocations), tightest
    return taken - sum(allocations), tightest if least < taken else None


def unfused_notice(blueprint: Blueprint) -> str | None:
    """Says that one of our optimizers misses the kernel's fused pass, why, and at what cost."""
    if isinstance(analysis := blueprint.analysis, Fused) or not analysis.is_ours:
        return None
    return (
        f"this optimizer is not fused, because {analysis.reason}. It runs jitted on the CPU "
        f"device, several times slower and in {format_bytes(_unfused_bytes(blueprint))} more of "
        "host memory."
    )


def wear_notice(own: Footprint) -> str | None:
    if not (written := own.written):
        return None
    return (
        f"each update writes {written} bytes ({format_bytes(written)}) to state_dir. A drive "
        f"rated for {RATED_TERABYTES} TB written lasts {RATED_TERABYTES * 10**12 // written:,} "
        "such updates."
    )
