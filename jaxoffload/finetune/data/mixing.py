"""--data-weights: how often an epoch has each example, and the report on each source."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.finetune.data.dataset import Dataset, printable

MOST_REPEATS = 1000


def mix(
    data: Dataset, trained: np.ndarray, sources: Sequence[Path], weights: Sequence[float], seed: int
) -> np.ndarray:
    """The sequences of an epoch: the shortest that has every example, and each source's share."""
    parts = [trained[data.sources[trained] == index] for index in range(len(sources))]
    examples = [np.unique(data.groups[part]) for part in parts]
    for source in (x for x, own in zip(sources, examples, strict=True) if not own.size):
        raise InputError(f"{source} has no example to train on, so it can have no share")
    scale = max(len(own) / weight for own, weight in zip(examples, weights, strict=True))
    mixed, rng = [], np.random.default_rng(seed)
    for source, part, own, weight in zip(sources, parts, examples, weights, strict=True):
        copies, rest = divmod(round(min(scale * weight, 2**62)), len(own))
        if copies > MOST_REPEATS:
            raise InputError(
                f"--data-weights would repeat {source} {copies:,} times in an epoch, which is more "
                f"than the limit of {MOST_REPEATS:,}"
            )
        once_more = np.isin(data.groups[part], rng.choice(own, rest, replace=False))
        mixed += [np.tile(part, copies), part[once_more]]
    return np.concatenate(mixed)


def describe(data: Dataset, epoch: np.ndarray, sources: Sequence[Path]) -> list[str]:
    """A line for each source, if there are several. `epoch` has sequences, as `Rows` lists them."""
    if len(sources) < 2 or not data.by_file:
        return []
    count = lambda sequences, weights=None: np.bincount(
        data.sources[sequences], weights, len(sources)
    )
    is_first = np.diff(data.groups, prepend=-1) > 0
    taught = np.add.reduceat(data.taught, data.bounds[:-1], dtype=np.int64)
    examples, dealt = count(is_first), count(epoch[is_first[epoch]])
    tokens = count(epoch, taught[epoch])
    return [
        f"{printable(source.name)}: {examples[i]:,} examples; an epoch has {dealt[i]:,}, which "
        f"are {dealt[i] / dealt.sum():.0%} of its examples and {tokens[i] / tokens.sum():.0%} of "
        "its tokens in the loss"
        for i, source in enumerate(sources)
    ]
