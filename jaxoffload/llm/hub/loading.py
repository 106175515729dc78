"""A model from a name on the hub or from a folder, with lazy weights that match its config."""

import contextlib
import dataclasses
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.llm import lazy
from jaxoffload.llm.config import DTYPE_KEYS, Tuning, read_config, text_document
from jaxoffload.llm.families import FAMILIES, WRAPPERS, Naming, namings_of
from jaxoffload.llm.hub import mxfp4, storage
from jaxoffload.llm.hub.source import ADAPTER, CONFIG, Document, Location, Source, read_json
from jaxoffload.llm.hub.storage import DTYPES, Storage, StoredTensor
from jaxoffload.llm.hub.tokenizer import Tokenizer, read_tokenizer
from jaxoffload.llm.model import Model

TIED = "tie_word_embeddings"


def load(
    name_or_folder: Location,
    revision: str | None = None,
    *,
    attention: str | None = None,
    dtype: DTypeLike = jnp.float32,
) -> tuple[Model, PyTree, Tokenizer]:
    """A pretrained model of a family in docs/models.md, with its weights and its tokenizer.

    The weights are lazy. Each has a `shape` and a `dtype`, and is read by `np.asarray(weight)` or,
    in part, by `weight[start:stop]`. The Trainer takes them as they are, and reads them in parts.
    Of a model that also sees or hears, they are those of the text model, and `export` passes the
    rest on. No pickle is opened, and no code of the model's is run.

    Args:
        name_or_folder: A folder that `transformers` wrote, or else a name on the Hugging Face hub.
        revision: A branch, tag or commit on the hub. By default the main branch.
        attention: "fused", "cudnn" or "blockwise". By default the quickest that passes a trial.
        dtype: What the weights are read as. The default holds all stored values exactly.

    Raises:
        InputError: For a missing or damaged file, and for any family, setting or tensor that is
            not implemented.
    """
    source, dtype = Source(name_or_folder, revision), weight_dtype(dtype)
    tokenizer = tokenizer_for(source, _model(_read_document(source), source.name, attention))
    return *load_weights(source, attention, dtype), tokenizer


def load_weights(
    source: Source,
    attention: str | None = None,
    dtype: DTypeLike | None = jnp.float32,
    tune: Callable[[Model], Tuning] = lambda model: Tuning(),
) -> tuple[Model, PyTree]:
    """`load`, without the tokenizer.

    Args:
        dtype: With None, each leaf has that of its files.
        tune: The weights are stacked for the tuning that it returns, but have no adapters.
    """
    model = _model(_read_document(source), source.name, attention)
    stored = storage.list_tensors(source.weight_files())
    naming, tensors, others = _sort_tensors(mxfp4.widen(stored, source.name), model, source.name)
    if model.config.tied and not _merge_head(tensors, model, naming):
        model = _model(_untied(model.document), source.name, attention)
    is_wrapped = model.document["model_type"] in WRAPPERS
    paths = source.fetch(*storage.PROCESSOR_FILES) if is_wrapped else []
    files = {path.name: path.read_bytes() for path in paths}
    files |= source.read_companions(*storage.LICENCES)
    found = dataclasses.replace(model.storage, naming=naming, untrained=others, files=files)
    model = dataclasses.replace(model.with_tuning(tune(model)), storage=found)
    return _with_weights(model, tensors, None if dtype is None else np.dtype(dtype), source.name)


def describe(
    name_or_folder: Location | Mapping[str, Any],
    revision: str | None = None,
    *,
    attention: str | None = None,
) -> Model:
    """The model that `load` would return, from its config.json alone.

    Only the weights can show whether the head is tied, or that their dtype is another.

    Args:
        name_or_folder: As for `load`. Or the path of a config.json, or that file's contents.
        revision, attention: As for `load`.
    """
    if isinstance(name_or_folder, Mapping):
        return _likeliest(dict(name_or_folder), "the model", attention)
    name = os.fspath(name_or_folder)
    if is_config_file(name):
        return _likeliest(read_json(Path(os.path.expanduser(name))), name, attention)  # noqa: PTH111
    return _likeliest(_read_document(Source(name, revision)), name, attention)


def is_config_file(name: str) -> bool:
    return name.lower().endswith(".json") and not Source(name).is_local


def with_settings(model: Model, **settings: Any) -> Model:
    """With other values for these keys of its text model's config.json."""
    document = model.document | settings
    if model.document["model_type"] in WRAPPERS:
        outer = {key: x for key, x in settings.items() if key in model.document}
        document = model.document | outer | {"text_config": document["text_config"] | settings}
    config = read_config(document, "the model").with_tuning(model.config.tuning)
    return dataclasses.replace(model, config=config, document=document)


def as_stated(folder: Path) -> Model:
    """As `describe`, for a config.json that `load` has already held against its weights."""
    return _model(read_json(folder / CONFIG), os.fspath(folder), None)


def load_tokenizer(name_or_folder: Location, revision: str | None = None) -> Tokenizer:
    """The tokenizer that `load` would return. No weights are read or downloaded."""
    source = Source(name_or_folder, revision)
    return tokenizer_for(source, _model(_read_document(source), source.name, None))


def weight_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that the user asked for, if weights can have it."""
    with contextlib.suppress(TypeError):
        if dtype is not None and np.dtype(dtype) in DTYPES.values():
            return np.dtype(dtype)
    raise InputError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")


def tokenizer_for(source: Source, model: Model) -> Tokenizer:
    """That of the source, if the model has a row for each of its tokens."""
    tokenizer = read_tokenizer(source, model.document)
    # Tokens for padding or images may lie past the embedding, as no text is made of them.
    roles = {key for key in tokenizer.settings if key.endswith("_token")}
    spare = {tokenizer.id_of(tokenizer.settings[x]) for x in roles - {"bos_token", "eos_token"}}
    if set(range(model.config.vocabulary, tokenizer.size)) - spare:
        raise InputError(f"the tokenizer of {source.name} has more tokens than its model")
    return tokenizer


def _read_document(source: Source) -> Document:
    files = {path.name: path for path in source.fetch(CONFIG, ADAPTER)}
    if ADAPTER in files:
        raise InputError(
            f"{source.name} has an {ADAPTER}; merge the adapter into its model first, as "
            "`python -m jaxoffload export --merge` does"
        )
    if CONFIG not in files:
        raise InputError(f"{source.name} has no {CONFIG}")
    return read_json(files[CONFIG])


def _model(document: Document, name: str, attention: str | None) -> Model:
    stored, document = document, mxfp4.widen_document(document)
    config, parts = read_config(document, name), (document, text_document(document, name))
    stated = next(filter(None, (part.get(key) for part in parts for key in DTYPE_KEYS)), None)
    dtype = next((dtype for dtype in DTYPES.values() if dtype.name == stated), np.dtype("f4"))
    found = Storage(namings_of(document["model_type"])[0], is_widened=document is not stored)
    return Model(config, document, dtype, found, attention)


def _likeliest(document: Document, name: str, attention: str | None) -> Model:
    """Mistral Small 3.1 has a head of its own, though its config's default is to tie it."""
    model = _model(document, name, attention)
    wrapper = WRAPPERS.get(document["model_type"])
    if not wrapper or wrapper.is_usually_tied or TIED in document:
        return model
    if text_document(document, name).get(TIED):
        return model
    return _model(_untied(document), name, attention)


def _untied(document: Document) -> Document:
    text = {key: _untied(document[key]) for key in ["text_config"] if document.get(key)}
    return document | text | {TIED: False}


def _sort_tensors(
    stored: list[StoredTensor], model: Model, owner: str
) -> tuple[Naming, dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The files' naming, the text model's tensors by their full names, and all the others."""
    family, namings = FAMILIES[model.config.family], namings_of(model.document["model_type"])
    keys, is_wrapped = {tensor.key for tensor in stored}, model.document["model_type"] in WRAPPERS
    norm = lambda naming: family.tensor_names(naming, ["final_norm", "scale"])[0]
    naming = next((x for x in namings if norm(x) in keys), namings[0])
    texts: dict[str, StoredTensor] = {}
    others: dict[str, StoredTensor] = {}
    for tensor in (tensor for tensor in stored if not tensor.key.endswith(family.buffers)):
        name, group = tensor.key, texts
        if name != naming.head and not name.startswith(naming.prefix):
            if is_wrapped or re.fullmatch(family.untrained, name):
                group = others
            else:  # Some files leave the prefix out.
                name = naming.prefix + name
        if group.setdefault(name, tensor) is not tensor:
            raise InputError(f"{owner} has the tensor {tensor.key} twice")
        if group is texts and tensor.dtype not in DTYPES:
            raise InputError(
                f"{tensor.key} of {owner} is stored as {tensor.dtype}; supported are "
                f"{', '.join(DTYPES)}"
            )
    return _with_layout(naming, model, texts), texts, others


def _with_layout(naming: Naming, model: Model, tensors: Mapping[str, StoredTensor]) -> Naming:
    """That of the first experts. A tensor that lies otherwise is refused later."""
    family = FAMILIES[model.config.family]
    number = next((i for i, x in enumerate(model.config.all_layers) if x.has_experts), None)
    for found in (naming._replace(experts=layout) for layout in family.layouts):
        if family.tensor_names(found, ["experts_in", "weight"], number)[0].format(0) in tensors:
            return found
    return naming


def _with_weights(
    model: Model, unused: dict[str, StoredTensor], dtype: np.dtype | None, owner: str
) -> tuple[Model, PyTree]:
    """The model with all that its tensors tell, and its weights in `dtype`."""
    counts, exact = Counter[str](), set[str]()

    def take(name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (tensor := unused.pop(name, None)) is None:
            raise InputError(f"{owner} lacks the tensor {name}")
        if tensor.shape != shape:
            raise InputError(f"{name} of {owner} has shape {tensor.shape}, not {shape}")
        counts[tensor.dtype] += math.prod(shape)
        exact.update([name] * (tensor.dtype == "F32"))
        return tensor

    weights = [
        storage.join(leaf.shape, dtype, [take(part.name, part.shape) for part in parts])
        for leaf, parts in model.base.parts()
    ]
    for name in sorted(unused):
        if not re.fullmatch(FAMILIES[model.config.family].untrained, name):
            raise InputError(
                f"{owner} has the tensor {name}, which is no part of the {model.config.family} "
                "model that its config.json describes"
            )
    usual = counts.most_common(1)[0][0]
    found = dataclasses.replace(
        model.storage,
        float32=frozenset(() if usual == "F32" else exact),
        untrained=model.storage.untrained | unused,
    )
    model = dataclasses.replace(model, stored_dtype=DTYPES[usual], storage=found)
    return model, jax.tree.structure(model.base.shapes()).unflatten(weights)


def _merge_head(tensors: dict[str, StoredTensor], model: Model, naming: Naming) -> bool:
    """A tied matrix may be stored under either name or both. False if the two differ."""
    if (head := tensors.get(naming.head)) is None:
        return True
    (name,) = FAMILIES[model.config.family].tensor_names(naming, ["tokens", "embedding"])
    table = tensors.setdefault(name, head)
    read = lambda tensor, piece: np.asarray(tensor.read(*piece), np.float32)
    agree = lambda piece: np.array_equal(read(head, piece), read(table, piece), equal_nan=True)
    is_matrix = len(table.shape) == 2 and all(table.shape)  # Any other shape is refused later.
    is_pair, pieces = table is not head and is_matrix, lazy.pieces(math.prod(table.shape))
    if is_pair and (head.shape != table.shape or not all(map(agree, pieces))):
        return False
    del tensors[naming.head]
    return True
