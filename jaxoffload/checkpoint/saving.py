"""Puts a Trainer's state into a checkpoint, and takes it out again.

The names of the arrays and the keys of the metadata are the format, which docs/checkpoints.md
specifies. They follow no class of the engine, and never change their meaning.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload import _trees
from jaxoffload._types import PyTree
from jaxoffload.checkpoint import directory, extras
from jaxoffload.checkpoint.format1 import Format1
from jaxoffload.checkpoint.format2 import Format2
from jaxoffload.checkpoint.reader import Checkpoint, CheckpointError, Json
from jaxoffload.engine.host_state import HostState
from jaxoffload.engine.pipeline import Pipeline
from jaxoffload.engine.progress import LossScale, Norms, Progress, Window
from jaxoffload.engine.weights import Snapshot
from jaxoffload.spec.leaves import Leaf
from jaxoffload.spec.options import Options
from jaxoffload.state import boxes
from jaxoffload.state.arrays import LocalArray, Reader
from jaxoffload.state.boxes import Box
from jaxoffload.state.codecs import Codec, Encoded, PackedMoments

Named = dict[str, LocalArray]

# The codecs whose planes are stored as they are, by their names in the format.
CODECS: dict[str, Codec] = {"adam16": PackedMoments()}


class Checkpointer:
    """Saves and restores one pipeline, and remembers which checkpoints are its own."""

    def __init__(self, pipeline: Pipeline, has_given_state: bool) -> None:
        self._pipeline, self._lineage = pipeline, directory.Lineage()
        self._uncached = bool(pipeline.options.state_dir or pipeline.options.host_memory)
        self._has_given_state = has_given_state  # By `opt_state=`, or by a restore.

    def save(self, root: str | os.PathLike[str], keep: int, extra: PyTree) -> str:
        pipeline = self._pipeline
        state, progress = pipeline.settle(), pipeline.progress
        metadata, arrays = _metadata(progress, pipeline.options), _params(state)
        for fields, encoded, codec in _groups(state):
            if codec is None:
                arrays.update(zip(fields, encoded.fields, strict=True))
                continue
            planes = {f"packed{i}:{fields[0]}": plane for i, plane in enumerate(encoded.planes)}
            arrays |= planes
            metadata["packed"].append(
                {"codec": codec, "fields": fields, "planes": list(planes), "bound": encoded.bound}
            )
        arrays |= _pending(pipeline, progress, metadata["flight"] is not None)
        path = directory.save(
            root,
            arrays,
            metadata,
            pipeline.cluster,
            keep=keep,
            lineage=self._lineage,
            extra=extra,
            uncached=self._uncached,
        )
        return str(path)

    def save_params(self, root: str | os.PathLike[str], extra: PyTree) -> str:
        pipeline = self._pipeline
        arrays = _params(pipeline.settle())
        path = directory.save(
            root,
            arrays,
            _metadata(pipeline.progress, pipeline.options),
            pipeline.cluster,
            keep=1,
            lineage=directory.Lineage(),  # It knows no other checkpoint, so none is deleted.
            extra=extra,
            uncached=self._uncached,
        )
        return str(path)

    def restore(self, root: str | os.PathLike[str], like: PyTree) -> PyTree:
        """Overwrites nothing that cannot be made again, until every byte has been checked."""
        pipeline = self._pipeline
        state = pipeline.settle(may_be_damaged=True)
        options, cluster = pipeline.options, pipeline.cluster
        stored = directory.open_newest(root, cluster, self._uncached)
        metadata = stored.metadata
        if isinstance(stored, Format1):
            metadata = _from_format_1(metadata, len(state.master))
        if (window := metadata["window"])["micro_batches"] and window[
            "length"
        ] != options.accumulate:
            raise CheckpointError(
                f"{stored.path} was saved in the middle of a window of accumulate="
                f"{window['length']}, but this Trainer has accumulate={options.accumulate}"
            )

        progress, is_delayed = _progress(metadata, pipeline), _resumes_delay(metadata, options)
        arrays = _params(state) | _pending(pipeline, progress, is_delayed)
        moments = _StoredState(state, stored, metadata["packed"])
        _require_match(stored, moments.types, arrays | moments.expected)
        extra = extras.read(stored, like)

        early = self._replaceable(stored, moments.unconverted)
        arrays |= {name: x for name, x in moments.unconverted.items() if name not in early}
        wanted = {name: array.boxes() for name, array in arrays.items()} | moments.converted_boxes()

        def check() -> None:
            if early and isinstance(stored, Format2):
                stored.load_in_one_pass(early)
            stored.verify(wanted, alone=cluster.size == 1)  # Last, so it stays in the page cache.

        def load() -> None:
            self._has_given_state = True
            cluster.together(lambda: stored.load(arrays))
            moments.finish()
            if is_delayed:
                pipeline.progress = progress
            else:
                shown = pipeline.publish()
                pipeline.progress = replace(progress, visible=shown, latest=shown)
            self._lineage.resume(stored)

        if not early:
            cluster.together(check)
            with pipeline.overwriting():
                load()
            return extra

        with pipeline.overwriting():
            try:
                cluster.together(check)
            except BaseException as error:
                failure = error  # Raised once the pipeline counts as whole again.
                for array in early.values():
                    array.fill(lambda _: np.zeros(()))
                state.optimizer.initialize()
            else:
                load()
                return extra
        raise failure

    def _replaceable(self, stored: Checkpoint, state: Named) -> Named:
        """The moments that may be checked as they are loaded, since `initialize` can undo that.

        Only the fused optimizers' moments are partitioned. The rest of a state may have been set by
        the user, or may depend on weights that are gone.
        """
        pipeline = self._pipeline
        is_new = pipeline.is_whole and not (self._has_given_state or pipeline.progress.windows)
        if not (is_new and isinstance(stored, Format2)):
            return {}
        return {
            name: x for name, x in state.items() if x.partition and stored.is_stored_as(name, x)
        }


class _StoredState:
    """How the optimizer's state gets its values, when either side may have packed it.

    The caller loads `unconverted`, and then calls `finish`.

    Attributes:
        expected: The leaves of the Trainer's state, by name.
        types: What the checkpoint holds, with packed leaves as they would read.
        unconverted: The arrays that are stored just as the Trainer takes them.
    """

    def __init__(self, state: HostState, stored: Checkpoint, records: Json) -> None:
        self._state, self._stored = state, stored
        self._records = {field: record for record in records for field in record["fields"]}
        self.types = dict(stored.types)
        for record in records:
            shape, dtypes = stored.types[record["planes"][0]].shape, CODECS[record["codec"]].fields
            for field, dtype in zip(record["fields"], dtypes, strict=True):
                self.types[field] = jax.ShapeDtypeStruct(shape, dtype)

        self.expected, self.unconverted = Named(), Named()
        self._bounds: list[tuple[Encoded, float]] = []
        self._converted: list[tuple[list[str], Encoded]] = []
        for fields, encoded, codec in _groups(state):
            self.expected.update(zip(fields, encoded.fields, strict=True))
            record = self._records.get(fields[0])
            if record and (record["codec"], record["fields"]) == (codec, fields):
                self.unconverted.update(zip(record["planes"], encoded.planes, strict=True))
                self._bounds.append((encoded, record["bound"]))
            elif record or codec:
                self._converted.append((fields, encoded))
            else:
                self.unconverted.update(zip(fields, encoded.fields, strict=True))

    def converted_boxes(self) -> dict[str, list[Box]]:
        """What `finish` will read."""
        return {
            name: encoded.planes[0].boxes()
            for fields, encoded in self._converted
            for field in fields
            for name in (self._records[field]["planes"] if field in self._records else [field])
        }

    def finish(self) -> None:
        for encoded, bound in self._bounds:
            encoded.bound = bound
        for fields, encoded in self._converted:
            self._state.fill(encoded, list(map(self._reader, fields)))

    def _reader(self, field: str) -> Reader:
        if (record := self._records.get(field)) is None:
            return lambda box: self._stored.read(field, box)

        def decode(box: Box) -> np.ndarray:
            planes = [self._stored.read(name, box).ravel() for name in record["planes"]]
            fields = CODECS[record["codec"]].decode(planes, record["bound"])
            return fields[record["fields"].index(field)].reshape(boxes.extent(box))

        return decode


def _groups(state: HostState) -> Iterator[tuple[list[str], Encoded, str | None]]:
    """The leaves that are encoded together: their names, they, and their codec if it is stored."""
    names = [f"opt_state{name}" for name in _trees.by_name(state.types)]
    codecs = {type(codec): name for name, codec in CODECS.items()}
    for indices, encoded in state.optimizer.groups:
        yield [names[index] for index in indices], encoded, codecs.get(type(encoded.codec))


def _require_match(
    stored: Checkpoint, types: Mapping[str, jax.ShapeDtypeStruct], expected: Named
) -> None:
    problems = [
        f"it has {name}, which this Trainer lacks"
        for name in types
        if name.startswith(("params", "opt_state")) and name not in expected
    ]
    for name, here in expected.items():
        if (there := types.get(name)) is None:
            problems.append(f"it lacks {name}")
            continue
        are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (there, here))
        converts = are_floats and name.startswith(("opt_state", "accumulated"))
        is_same = there.dtype.name == here.dtype.name  # Byte order aside.
        if there.shape != here.shape or not (is_same or converts):
            problems.append(
                f"{name} is {there.dtype}{there.shape} there, but {here.dtype}{here.shape} here"
            )
    stored.refuse(sorted(problems, key=lambda x: "opt_state" in x))  # Those follow from others.


def _params(state: HostState) -> Named:
    return _named("params", state.model.own, state.params[: len(state.model.own)])


def _pending(pipeline: Pipeline, progress: Progress, is_delayed: bool) -> Named:
    """An open window's gradient, and the device's weights under a delay."""
    leaves, arrays = pipeline.state.model.trained, Named()
    if progress.window.weight:
        arrays |= _named("accumulated", leaves, pipeline.accumulator.sums(progress.windows))
    if is_delayed:
        arrays |= _named("visible", leaves, progress.visible.arrays)
        arrays |= _named("latest", leaves, progress.latest.arrays)
    return arrays


def _named(group: str, leaves: Sequence[Leaf], arrays: Sequence[LocalArray]) -> Named:
    return {group + leaf.name: array for leaf, array in zip(leaves, arrays, strict=True)}


def _metadata(progress: Progress, options: Options) -> Json:
    window, scale, norms = progress.window, progress.loss_scale, progress.unreported
    # Under a delay, the device's weights cannot be derived from the master's.
    is_delayed = progress.visible is not progress.latest or progress.latest.looks_ahead
    flight = _flight(options, progress.windows, progress.latest.looks_ahead)
    return {
        "steps": progress.steps,
        "windows": progress.windows,
        "updates": progress.updates,
        "window": {
            "length": int(options.accumulate),
            "micro_batches": window.micro_batches,
            "weight": window.weight,
            "loss_sum": window.loss_sum,
        },
        "loss_scale": scale
        and {"value": scale.value, "streak": scale.streak, "in_use": progress.window_scale},
        "unreported": norms and {"total": norms.total, "leaves": norms.leaves},
        "flight": flight if is_delayed else None,
        "packed": [],
    }


def _flight(options: Options, windows: int, looks_ahead: bool) -> Json:
    lags = options.delays(windows - 1)
    return {"dtype": options.compute_dtype.name, "lags": lags, "looks_ahead": looks_ahead}


def _resumes_delay(metadata: Json, options: Options) -> bool:
    """The device's stored weights are taken up only if this Trainer's delay would make the same."""
    windows = metadata["windows"]
    own = _flight(options, windows, options.forecasts(windows - 1))
    return options.delay is not None and metadata["flight"] == own


def _progress(metadata: Json, pipeline: Pipeline) -> Progress:
    """Its snapshots name the buffers that `visible` and `latest` would be loaded into."""
    window, scale = metadata["window"], metadata["loss_scale"]
    norms, flight = metadata["unreported"], metadata["flight"]
    progress = Progress(
        visible=Snapshot(pipeline.buffers[0]),
        latest=Snapshot(pipeline.buffers[-1], flight is not None and flight["looks_ahead"]),
        steps=metadata["steps"],
        windows=metadata["windows"],
        updates=metadata["updates"],
        window=Window(window["micro_batches"], window["weight"], window["loss_sum"]),
        unreported=Norms(norms["total"], norms["leaves"]) if norms else None,
    )
    if not pipeline.options.scales_loss:
        return progress
    if scale is None:
        return replace(progress, loss_scale=LossScale(), window_scale=LossScale().value)
    loss_scale = LossScale(scale["value"], scale["streak"])
    return replace(progress, loss_scale=loss_scale, window_scale=scale["in_use"])


def _from_format_1(metadata: Json, trained_leaves: int) -> Json:
    old = metadata["progress"]
    count, scale, norm = old["micro_batches"], old["loss_scale"], old["unreported_norm"]
    flight = {
        "dtype": metadata["compute_dtype"],
        "lags": True,
        "looks_ahead": metadata["looks_ahead"],
    }
    return {key: old[key] for key in ("steps", "windows", "updates")} | {
        "window": {
            "length": metadata["accumulate"],
            "micro_batches": count,
            "weight": float(count),
            "loss_sum": old["loss_sum"] if count else 0.0,
        },
        "loss_scale": scale
        and {"value": scale[0], "streak": scale[1], "in_use": old["window_scale"]},
        "unreported": None
        if norm is None
        else {"total": norm, "leaves": [math.nan] * trained_leaves},
        "flight": flight if metadata["in_flight"] else None,
        "packed": [],
    }
