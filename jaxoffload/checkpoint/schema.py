"""The numbers that a Trainer's checkpoint keeps beside its arrays. docs/checkpoints.md lists them.

These keys are the format. They follow no class of the engine, and never change their meaning.
"""

import math
from typing import Any, TypedDict


class Window(TypedDict):
    """The open window of accumulation."""

    length: int  # The Trainer's `accumulate`.
    micro_batches: int
    weight: float
    loss_sum: float


class LossScale(TypedDict):
    """Only with float16."""

    value: float
    streak: int
    in_use: float


class Norms(TypedDict):
    """Of an update that no step has reported yet."""

    total: float
    leaves: list[float]


class Flight(TypedDict):
    """The device's weights under a delay, which are stored as `visible` and `latest`."""

    dtype: str
    lags: bool  # Whether `visible` is older than the master weights.
    looks_ahead: bool  # Whether `latest` includes a forecast.


class Packed(TypedDict):
    """Leaves of the optimizer's state that are stored as a codec's planes."""

    codec: str
    fields: list[str]  # The names that the leaves would have.
    planes: list[str]  # The names of the stored arrays.
    bound: float


class Run(TypedDict):
    """A checkpoint's `metadata`."""

    steps: int
    windows: int
    updates: int
    window: Window
    loss_scale: LossScale | None
    unreported: Norms | None
    flight: Flight | None
    packed: list[Packed]


def from_format_1(metadata: dict[str, Any], trained_leaves: int) -> Run:
    old = metadata["progress"]
    scale, norm = old["loss_scale"], old["unreported_norm"]
    count, flight = old["micro_batches"], metadata["in_flight"]
    return Run(
        steps=old["steps"],
        windows=old["windows"],
        updates=old["updates"],
        window=Window(
            length=metadata["accumulate"],
            micro_batches=count,
            weight=float(count),
            loss_sum=old["loss_sum"] if count else 0.0,
        ),
        loss_scale=scale and LossScale(value=scale[0], streak=scale[1], in_use=old["window_scale"]),
        unreported=None if norm is None else Norms(total=norm, leaves=[math.nan] * trained_leaves),
        flight=(
            Flight(dtype=metadata["compute_dtype"], lags=True, looks_ahead=metadata["looks_ahead"])
            if flight
            else None
        ),
        packed=[],
    )
