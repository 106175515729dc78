"""From patterns on the names that `transformers` gives tensors, to the weights that train."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxoffload._errors import InputError
from jaxoffload.llm.config import OUTSIDE
from jaxoffload.llm.families import FAMILIES, naming_in_memory, namings_of
from jaxoffload.llm.model import Model

ROUTERS = ("router", "shared_gate")  # `peft` can wrap few of them.


class Weight(NamedTuple):
    """One layer's share of a leaf."""

    layer: int
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    name: str  # In a model that `transformers` has loaded.

    @property
    def takes_adapter(self) -> bool:
        is_matrix = self.keys[-1] in ("weight", "kernel")
        return self.layer != OUTSIDE and is_matrix and self.keys[0] not in ROUTERS


def weights_of(model: Model) -> Iterator[Weight]:
    """Without any adapters."""
    family, naming = FAMILIES[model.config.family], naming_in_memory(model.document["model_type"])
    for path, leaf in jax.tree.leaves_with_path(model.base.shapes()):
        keys = [entry.key for entry in path]
        if not (numbers := model.config.stacks.get(keys[0])):
            yield Weight(OUTSIDE, tuple(keys), leaf.shape, *family.tensor_names(naming, keys))
        for number in numbers or ():
            (name,) = family.tensor_names(naming, keys[1:], number)
            yield Weight(number, tuple(keys[1:]), leaf.shape[1:], name)


def frozen(model: Model, patterns: Sequence[str]) -> tuple[tuple[int, str], ...]:
    """As `Tuning` has them."""
    weights = list(weights_of(model))
    chosen = _matching(model, weights, patterns, "--freeze", "tensor")
    if len(chosen) == len(weights):
        raise InputError("--freeze matches every tensor, which leaves nothing to train")
    return tuple(sorted((x.layer, ".".join(x.keys)) for x in chosen))


def adapted(model: Model, patterns: Sequence[str]) -> tuple[tuple[int, str], ...]:
    """Likewise. Without patterns, all that can have an adapter."""
    chosen = [weight for weight in weights_of(model) if weight.takes_adapter]
    if patterns:
        chosen = _matching(model, chosen, patterns, "--lora-targets", "matrix of the layers")
    return tuple(sorted((x.layer, x.keys[0]) for x in chosen))


def _matching(
    model: Model, weights: list[Weight], patterns: Sequence[str], flag: str, kind: str
) -> list[Weight]:
    """A pattern matches any run of whole parts of a name, such as "q_proj" or "layers.[0-3]"."""
    forms = lambda x: (fnmatch.translate(form) for form in (x, f"*.{x}", f"{x}.*", f"*.{x}.*"))
    compiled = {pattern: re.compile("|".join(forms(pattern))) for pattern in patterns}
    chosen, used = [], set[str]()
    for weight in weights:
        is_whole, part = False, None
        for names in _spellings(model, weight):
            hits = {x: set(filter(regex.match, names)) for x, regex in compiled.items()}
            used.update(pattern for pattern, found in hits.items() if found)
            matched = set[str]().union(*hits.values())
            is_whole |= len(matched) == len(names)
            part = min(matched, default=part)
        if is_whole:
            chosen.append(weight)
        elif part:
            raise InputError(f"{flag} matches {part}, but not the rest of {weight.name}")
    for pattern in (x for x in patterns if x not in used):
        example = next(x.name for x in weights if x.takes_adapter)
        raise InputError(f"{flag} {pattern!r} matches no {kind}. Their names are like {example}")
    return chosen


def _spellings(model: Model, weight: Weight) -> Iterator[list[str]]:
    """Its name in memory, and the names of its parts in each kind of folder."""
    family, config = FAMILIES[model.config.family], model.config
    namings, layer = namings_of(model.document["model_type"]), weight.layer
    yield [weight.name]
    if config.tied and weight.keys[0] == "tokens":
        yield [namings[0].head]
    for naming, layout in itertools.product(namings, family.layouts or [None]):
        place = [*weight.keys], None if layer == OUTSIDE else layer
        names = family.tensor_names(naming._replace(experts=layout), *place)
        experts = range(config.experts if "{}" in names[0] else 1)
        yield [name.format(expert) for expert in experts for name in names]
