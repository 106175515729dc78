"""LoRA's folders, as `peft` has them."""

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.llm import lazy, targets
from jaxoffload.llm.config import FACTORS, OUTSIDE, Tuning
from jaxoffload.llm.embeddings import TABLES
from jaxoffload.llm.families import FAMILIES, WRAPPERS
from jaxoffload.llm.guards import require_positive
from jaxoffload.llm.hub import shards, storage
from jaxoffload.llm.hub.source import ADAPTER, ADAPTER_WEIGHTS, Document, Source, read_json
from jaxoffload.llm.model import Model
from jaxoffload.llm.network.backward import overlay

PREFIX, SUFFIXES = "base_model.model.", (".lora_A.weight", ".lora_B.weight")
HEAD = "lm_head.weight"
INNER = ".base_layer"  # With two adapters on one layer's experts, the second wraps the first.
MOST_RANK = 1 << 12
# Any other setting must be off. The tensors tell which modules have adapters.
KNOWN = {"peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"}
KNOWN |= {"base_model_name_or_path", "r", "lora_alpha", "use_rslora", "lora_dropout"}
KNOWN |= {"target_modules", "target_parameters", "exclude_modules", "modules_to_save"}
KNOWN |= {"layers_to_transform", "layers_pattern", "ensure_weight_tying", "fan_in_fan_out"}
KNOWN |= {"megatron_core", "qalora_group_size"}
OFF: Document = {"bias": ["none"], "init_lora_weights": [True, "gaussian", "eva", "orthogonal"]}


class Base(NamedTuple):
    """The model that an adapter belongs to."""

    name: str
    revision: str | None


class Adapter:
    """One in a folder or on the hub.

    Attributes:
        alpha: Divided by `rank`, it multiplies what the adapter adds.
    """

    def __init__(self, source: Source) -> None:
        self.source, self._document = source, read_json(*source.require(ADAPTER))
        document, name = self._document, source.name
        if document.get("peft_type") != "LORA":
            raise InputError(
                f"{name} is an adapter of type {document.get('peft_type')!r}, not LoRA"
            )
        for key, value in document.items():
            if value and key not in KNOWN and value not in OFF.get(key, ()):
                raise InputError(f"{name} has {key}={value!r}, which is not supported")
        require_positive(name, "r", document.get("r"), MOST_RANK)
        require_positive(name, "lora_alpha", document.get("lora_alpha"), None)
        self.rank: int = document["r"]
        self.alpha = document["lora_alpha"] * math.sqrt(
            self.rank if document.get("use_rslora") else 1
        )
        stored = storage.list_tensors(source.require(ADAPTER_WEIGHTS))
        self._tensors = {_short(tensor.key): tensor for tensor in stored}

    @property
    def base(self) -> Base:
        name, revision = map(self._document.get, ("base_model_name_or_path", "revision"))
        if not (name and isinstance(name, str) and isinstance(revision, str | None)):
            raise InputError(f"{self.source.name} has no base_model_name_or_path in its {ADAPTER}")
        return Base(name, revision)

    @property
    def vocabulary(self) -> int:
        """That of its own tables, or 0."""
        tables = [x for key, x in self._tensors.items() if not key.endswith(SUFFIXES) and x.shape]
        return min((x.shape[0] for x in tables), default=0)

    def tuning(self, model: Model) -> Tuning:
        adapted, whole = [], []
        for weight in targets.weights_of(model):
            if weight.keys[0] in TABLES and _short(weight.name) in self._tensors:
                whole.append(weight.keys[0])
            elif weight.takes_adapter and self._adapts(weight):
                adapted.append((weight.layer, weight.keys[0]))
        return Tuning((), self.rank, self.alpha, tuple(sorted(adapted)), tuple(whole))

    def params(self, model: Model) -> PyTree:
        """Lazy, in a tree with only what trains. `model` has its `tuning`."""
        unused = dict(self._tensors)

        def reader(place: _Place) -> lazy.Read:
            tensor = unused.pop(_short(place.name), None)
            if (
                not tensor
                or tensor.shape != place.stored_shape
                or tensor.dtype not in storage.DTYPES
            ):
                owner, wanted = self.source.name, place.stored_shape
                raise InputError(f"{owner} lacks {place.name}, as floats of shape {wanted}")
            if len(place.shape) == 2:
                return tensor.read
            whole = lambda: place.to_ours(tensor.read(0, math.prod(place.shape)))
            return lambda begin, end: whole().ravel()[begin:end]

        params: PyTree = {}
        for keys, shape, places in _places(model):
            leaf = lazy.join(shape, np.float32, list(map(reader, places)))
            params = overlay(params, _nested(keys, leaf))
        if model.config.tied and self._document.get("ensure_weight_tying"):
            unused.pop(HEAD, None)
        for tensor in unused.values():
            raise InputError(f"{self.source.name} has {tensor.key}, which is not supported")
        if (
            model.config.tied
            and "tokens" in params
            and not self._document.get("ensure_weight_tying")
        ):
            raise InputError(f"{self.source.name} unties its embedding, which is not supported")
        return params

    def _adapts(self, weight: targets.Weight) -> bool:
        module, _, parameter = _short(weight.name).rpartition(".")
        if module + SUFFIXES[0] not in self._tensors:
            return False
        if len(weight.shape) == 2 or module + INNER + SUFFIXES[0] in self._tensors:
            return True
        return any(x.endswith(parameter) for x in self._document.get("target_parameters") or [])


def find_base(base: Base, adapter_folder: Path) -> Source:
    """A relative path was given from some folder, most often the one that holds the adapter's."""
    beside = adapter_folder.absolute().parent / base.name
    if not Source(base.name).is_local and not base.revision and Source(beside).is_local:
        return Source(beside)
    return Source(*base)


def _short(name: str) -> str:
    """The same in each class that loads a model."""
    return re.sub(r"^((base_model|model|language_model|transformer)\.)*", "", name)


def _nested(keys: list[str], leaf: Any) -> PyTree:
    return functools.reduce(lambda tree, key: {key: tree}, reversed(keys), leaf)


class _Place(NamedTuple):
    """A tensor of the file. Experts lie [(expert, rank), inputs] and [outputs, (rank, expert)]."""

    name: str
    shape: tuple[int, ...]  # As we hold it.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if len(self.shape) == 2:
            return self.shape
        experts, rows, columns = self.shape
        return (rows, columns * experts) if self._is_second else (experts * rows, columns)

    @property
    def _is_second(self) -> bool:
        return len(self.shape) == 3 and self.name.endswith(SUFFIXES[1])

    def to_ours(self, values: np.ndarray) -> np.ndarray:
        if self._is_second:
            return np.moveaxis(values.reshape(*self.shape[1:], -1), -1, 0)
        return values.reshape(self.shape)

    def to_stored(self, values: np.ndarray) -> np.ndarray:
        return (np.moveaxis(values, 0, -1) if self._is_second else values).reshape(
            self.stored_shape
        )


def _places(model: Model) -> Iterator[tuple[list[str], tuple[int, ...], list[_Place]]]:
    """The path and the shape of each leaf that trains, with its tensors."""
    config, shapes = model.config, model.shapes()
    names = {
        (x.layer, x.keys[0]): x.name for x in targets.weights_of(model) if x.keys[-1] != "bias"
    }
    leaves = zip(
        jax.tree.leaves_with_path(shapes), jax.tree.leaves(model.trains(shapes)), strict=True
    )
    for path, leaf in (pair for pair, trains in leaves if trains):
        keys = [entry.key for entry in path]
        if keys[0] not in config.stacks:
            yield keys, leaf.shape, [_Place(PREFIX + names[OUTSIDE, keys[0]], leaf.shape)]
            continue
        factor = next(i for i, ending in enumerate(FACTORS) if keys[1].endswith(ending))
        module, places = keys[1].removesuffix(FACTORS[factor]), []
        for number in config.stacks[keys[0]]:
            name = names[number, module].rpartition(".")[0]
            if module == "experts_in" and "experts_out" in config.all_layers[number].adapted:
                name += INNER
            places.append(_Place(PREFIX + name + SUFFIXES[factor], leaf.shape[1:]))
        yield keys, leaf.shape, places


def tensors(model: Model, params: PyTree) -> dict[str, shards.Tensor]:
    """Those of the file, in float32. `params` need only have what trains."""
    found = {}
    for keys, _, places in _places(model):
        leaf = functools.reduce(dict.__getitem__, keys, params)
        for index, place in enumerate(places):
            found[place.name] = _tensor(leaf, None if keys[0] in TABLES else index, place)
        if model.config.tied and keys[0] == "tokens":  # `peft` wants it under both names.
            found[PREFIX + HEAD] = found[places[0].name]
    return found


def _tensor(leaf: Any, layer: int | None, place: _Place) -> shards.Tensor:
    def pieces() -> Iterator[shards.Piece]:
        if layer is not None:
            yield size, lambda: np.ascontiguousarray(place.to_stored(leaf[layer]), np.float32)
            return
        count, width = place.shape
        for start in range(0, count, step := max(lazy.PIECE // width, 1)):
            rows = slice(start, min(start + step, count))
            yield 4 * width * (rows.stop - start), functools.partial(leaf.__getitem__, rows)

    size = 4 * math.prod(place.shape)
    return shards.Tensor(place.stored_shape, "F32", size, pieces)


def document(model: Model, base: Base) -> Document:
    """The contents of adapter_config.json."""
    tuning, weights = model.config.tuning, list(targets.weights_of(model))
    possible = [x for x in weights if x.takes_adapter]
    chosen = [x for x in possible if (x.layer, x.keys[0]) in tuning.adapted]
    uneven = {x.keys[0] for x in possible if x not in chosen}
    layer = FAMILIES[model.config.family].layer

    def target(weight: targets.Weight) -> str:
        """`peft` takes all whose name ends so."""
        name = _short(weight.name).removesuffix(".weight")
        if model.document["model_type"] in WRAPPERS:  # A tower has such names too.
            return f"language_model.{name}"
        return name if weight.keys[0] in uneven else name.removeprefix(layer.format(weight.layer))

    whole = [_short(x.name).removesuffix(".weight") for x in weights if x.keys[0] in tuning.whole]
    found = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": tuning.rank,
        "lora_alpha": int(tuning.alpha) if tuning.alpha % 1 == 0 else tuning.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": model.config.linear == "dense",
        "inference_mode": True,
        "target_modules": sorted({target(x) for x in chosen if len(x.shape) == 2}),
        "modules_to_save": whole or None,
    }
    if experts := sorted({target(x) for x in chosen if len(x.shape) == 3}):
        found["target_parameters"] = experts
    if whole and model.config.tied:
        found["ensure_weight_tying"] = True
    return found
