"""GPT-2 models in the folder format of Hugging Face's transformers, in and out."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

import export_folder
import gpt
from corpus import InputError, Tokenizer
from export_folder import INDEX, SIGNATURE, WEIGHTS
from hub import Source
from subwords import END_OF_TEXT, Subwords

# Our modules and theirs. The matrices of both map inputs to outputs, so nothing is transposed.
MODULES = {
    "tokens": "wte",
    "positions": "wpe.weight",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}
SIZES = {
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "context": "n_positions",
    "vocabulary": "vocab_size",
}
# What gpt.py computes. Each is also the default in transformers.
SETTINGS = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
PREFIX = "transformer."
EMBEDDING, HEAD = "wte.weight", "lm_head.weight"  # One matrix, stored under either name or both.
# What an export keeps of tokenizer_config.json, besides each token's role, such as pad_token.
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
TOKENIZER_SETTINGS = (*TOKEN_LISTS, "chat_template", "padding_side", "truncation_side")
SHARD_BYTES = 2 << 30


def load(name: str) -> tuple[gpt.GPT, Any, Subwords]:
    """The weights are lazy: each is read, tensor by tensor, when the Trainer asks for it."""
    source = Source(name)
    model, tokenizer = gpt.GPT(_read_config(source)), _read_tokenizer(source)
    if tokenizer.size > model.config.vocabulary:
        raise InputError(f"the tokenizer of {name} has more tokens than its model")
    stored = dict(_list_tensors(source))

    def read(names: list[str], shape: tuple[int, ...]) -> np.ndarray:
        weight = np.empty(shape, np.float32)
        for part, tensor in zip(weight.reshape(len(names), -1), names, strict=True):
            path, key, _ = stored[tensor]
            with safetensors.safe_open(path, "numpy") as file:
                part[...] = file.get_tensor(key).reshape(-1)
        return weight

    if HEAD in stored:
        shape = stored.setdefault(EMBEDDING, stored[HEAD])[2]
        if stored[HEAD][2] != shape or not np.array_equal(
            read([HEAD], shape), read([EMBEDDING], shape), equal_nan=True
        ):
            raise InputError(f"{HEAD} of {name} differs from {EMBEDDING}; they must be tied")

    def lazily(path: Any, leaf: Any) -> gpt.HostWeight:
        names = _tensor_names(path, model.config)
        shape = leaf.shape[1:] if path[0].key == "blocks" else leaf.shape
        for tensor in names:
            if tensor not in stored:
                raise InputError(f"{name} lacks the tensor {tensor}")
            if (found := stored[tensor][2]) != shape:
                raise InputError(f"{tensor} of {name} has shape {found}, not {shape}")
        return gpt.HostWeight(leaf.shape, partial(read, names, leaf.shape))

    return model, jax.tree.map_with_path(lazily, model.shapes()), tokenizer


def export(folder: Path, config: gpt.Config, params: Any, tokenizer: Tokenizer) -> None:
    subwords = tokenizer if isinstance(tokenizer, Subwords) else Subwords.single_bytes()
    end = None if subwords.id_of(END_OF_TEXT) is None else END_OF_TEXT
    settings = {"bos_token": end, "eos_token": end} | subwords.settings
    roles = [role for role in ("bos_token", "eos_token", "pad_token") if role in settings]
    documents = {
        "config.json": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        | {theirs: getattr(config, ours) for ours, theirs in SIZES.items()}
        | {f"{role}_id": subwords.id_of(settings[role]) for role in roles}
        | SETTINGS
        | SIGNATURE,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": config.context,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        | settings,
        "tokenizer.json": subwords.document,
    }
    with export_folder.replacing(folder) as staging:
        if index := _write_tensors(staging, config, params):
            documents[INDEX] = index
        for file, document in documents.items():
            (staging / file).write_text(json.dumps(document, indent=2))


def _tensor_names(path: Any, config: gpt.Config) -> list[str]:
    """Their names for one of our leaves: several, if it stacks the layers."""
    keys = [entry.key for entry in path]
    layers = [""]
    if keys[0].startswith("block"):
        number = keys.pop(0).partition("_")[2]
        layers = [f"h.{i}." for i in ([number] if number else range(config.layers))]
    suffix = "".join(".bias" if key == "bias" else ".weight" for key in keys[1:])
    return [layer + MODULES[keys[0]] + suffix for layer in layers]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_config(source: Source) -> gpt.Config:
    found = _read_json(source.require("config.json"))
    if (kind := found.get("model_type")) != "gpt2":
        raise InputError(f"{source.name} is a model of type {kind!r}; only 'gpt2' is supported")
    sizes: dict[str, Any] = {ours: found.get(theirs) for ours, theirs in SIZES.items()}
    for ours, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{source.name} has {SIZES[ours]}={size!r} in its config.json")
    if sizes["width"] % sizes["heads"]:
        raise InputError(f"{source.name} has an n_head that does not divide its n_embd")
    for key, value in (SETTINGS | {"n_inner": 4 * sizes["width"]}).items():
        if found.get(key) not in (None, value):
            raise InputError(f"{source.name} has {key}={found[key]!r}; only {value!r} is supported")
    return gpt.Config(**sizes)


def _read_tokenizer(source: Source) -> Subwords:
    whole = source.find("tokenizer.json")
    paths = [whole] if whole else [source.require("vocab.json"), source.require("merges.txt")]
    document = _read_json(paths[0])
    try:
        if whole:
            tokenizer = Subwords(document)
        else:
            lines = paths[1].read_text("utf-8").splitlines()
            merges = [line for line in lines if not line.startswith("#version")]
            tokenizer = Subwords.byte_pairs(document, merges)
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"{' or '.join(map(str, paths))} is damaged: {error}") from None
    try:
        return _with_additions(tokenizer, source)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"the added tokens or chat template of {source.name}: {error}") from None


def _with_additions(tokenizer: Subwords, source: Source) -> Subwords:
    """Adds what transformers keeps beside the vocabulary, in its newer files or its older ones."""
    optional = lambda file: _read_json(path) if (path := source.find_optional(file)) else {}
    found = optional("tokenizer_config.json")
    added = {int(index): token for index, token in found.get("added_tokens_decoder", {}).items()}
    if not added:
        found |= optional("special_tokens_map.json")
        added = {index: {"content": text} for text, index in optional("added_tokens.json").items()}
    if template := source.find_optional("chat_template.jinja"):
        found["chat_template"] = template.read_text("utf-8")

    spelling = lambda token: token["content"] if isinstance(token, dict) else token
    is_role = lambda key: key.endswith("_token") and not key.startswith("add_")
    roles = {key: spelling(token) for key, token in found.items() if is_role(key)}
    settings = {key: found[key] for key in TOKENIZER_SETTINGS if found.get(key)}
    special = list(roles.values())
    for key in TOKEN_LISTS:
        if isinstance(settings.get(key), list):
            settings[key] = list(map(spelling, settings[key]))
            special += settings[key]
    for text in special:  # One that is in the vocabulary must be matched whole too.
        if (index := tokenizer.id_of(text)) is not None:
            added.setdefault(index, {"content": text})
    added = {i: {"special": token["content"] in special} | token for i, token in added.items()}
    return tokenizer.extended(added, roles | settings)


def _list_tensors(source: Source) -> Iterator[tuple[str, tuple[Path, str, tuple[int, ...]]]]:
    """Each tensor's name, and its file, its key there and its shape."""
    if whole := source.find(WEIGHTS):
        paths = [whole]
    elif index := source.find(INDEX):
        files = set(_read_json(index).get("weight_map", {}).values())
        paths = [source.require(file) for file in sorted(files)]
    else:
        raise InputError(f"{source.name} has no {WEIGHTS}; other formats are not supported")
    for path in paths:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        yield from ((key.removeprefix(PREFIX), (path, key, shapes[key])) for key in shapes)


def _write_tensors(folder: Path, config: gpt.Config, params: Any) -> dict[str, Any] | None:
    """Returns the index, if it takes several files."""
    shards: list[dict[str, np.ndarray]] = [{}]
    size = lambda shard: sum(tensor.nbytes for tensor in shard.values())
    for path, leaf in jax.tree.leaves_with_path(params):
        tensors = np.asarray(leaf) if path[0].key == "blocks" else [np.asarray(leaf)]
        for name, tensor in zip(_tensor_names(path, config), tensors, strict=True):
            if shards[-1] and size(shards[-1]) + tensor.nbytes > SHARD_BYTES:
                shards.append({})
            shards[-1][PREFIX + name] = tensor

    count, weight_map = len(shards), dict[str, str]()
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else WEIGHTS
        try:
            safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot export to {folder.parent}: {error}") from None
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(map(size, shards))}, "weight_map": weight_map}
    return index if count > 1 else None
