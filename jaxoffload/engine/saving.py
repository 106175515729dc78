"""What a checkpoint of a Trainer holds. docs/checkpoints.md describes it."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from jaxoffload import _trees, checkpoint
from jaxoffload.checkpoint import CheckpointError
from jaxoffload.engine.host import Host, Progress
from jaxoffload.engine.loss_scale import LossScale
from jaxoffload.engine.weights import Snapshot
from jaxoffload.model.leaves import Leaf
from jaxoffload.state.host_array import HostArray

Named = dict[str, HostArray]


def save(
    directory: str | os.PathLike[str], keep: int, host: Host, params: list[HostArray], extra: Any
) -> str:
    # With an update in flight, the device's weights cannot be derived from the master's.
    in_flight = host.visible is not host.latest or host.latest.looks_ahead
    arrays = _lasting(host, params, host.progress)
    if in_flight:
        arrays |= _snapshots(host, host.visible, host.latest)
    metadata = {
        "progress": dataclasses.asdict(host.progress),
        "accumulate": host.options.accumulate,
        "compute_dtype": host.options.compute_dtype.name,
        "in_flight": in_flight,
        "looks_ahead": host.latest.looks_ahead,
    }
    return str(checkpoint.save(directory, arrays, metadata, keep, host.cluster, extra=extra))


def verify(
    directory: str | os.PathLike[str], host: Host, params: list[HostArray], extra: Any
) -> Callable[[], Any]:
    """Checks a checkpoint through and through, and returns the function that loads it."""
    stored, options = checkpoint.open_newest(directory, host.cluster), host.options
    metadata = stored.metadata
    progress = _progress(metadata["progress"], options.scales_loss)
    if progress.micro_batches and metadata["accumulate"] != options.accumulate:
        raise CheckpointError(
            f"{stored.path} was saved in the middle of a window of accumulate="
            f"{metadata['accumulate']}, but this Trainer has accumulate={options.accumulate}"
        )

    arrays = _lasting(host, params, progress)
    resumes_flight = (
        metadata["in_flight"]
        and options.delay is not None
        and metadata["compute_dtype"] == options.compute_dtype.name
    )
    if resumes_flight:
        visible, latest = (
            Snapshot(host.buffers[0]),
            Snapshot(host.buffers[1], metadata["looks_ahead"]),
        )
        arrays |= _snapshots(host, visible, latest)
    stored.require_match(arrays, ("params", "opt_state"), convertible=("opt_state",))
    host.cluster.together(lambda: stored.verify({name: a.boxes() for name, a in arrays.items()}))
    restored = stored.extra(extra)

    def load() -> Any:
        host.cluster.together(lambda: stored.load(arrays))
        host.progress = progress
        if resumes_flight:
            host.visible, host.latest = visible, latest
        else:
            host.publish_master()
        return restored

    return load


def _progress(fields: dict[str, Any], scales_loss: bool) -> Progress:
    progress = Progress(**fields)
    if not scales_loss:
        progress.loss_scale, progress.window_scale = None, 1.0
    elif progress.loss_scale is None:
        progress.loss_scale, progress.window_scale = LossScale(), LossScale().value
    else:
        progress.loss_scale = LossScale(*progress.loss_scale)
    return progress


def _lasting(host: Host, params: list[HostArray], progress: Progress) -> Named:
    state = _trees.by_name(host.optimizer.state)
    arrays = _named("params", host.model.arrays, params)
    arrays |= {f"opt_state{name}": array for name, array in state.items()}
    if progress.micro_batches:
        arrays |= _named("accumulated", host.model.trained, host.accumulated)
    return arrays


def _snapshots(host: Host, visible: Snapshot, latest: Snapshot) -> Named:
    leaves = host.model.trained
    return _named("visible", leaves, visible.arrays) | _named("latest", leaves, latest.arrays)


def _named(group: str, leaves: Sequence[Leaf], arrays: Sequence[HostArray]) -> Named:
    return {group + leaf.name: array for leaf, array in zip(leaves, arrays, strict=True)}
