"""Reads a config.json, and refuses by name whatever the decoder does not compute."""

import dataclasses
import sys
from typing import Any

from jaxoffload.llm.config import Config, Llama3Scaling, Rope
from jaxoffload.llm.errors import InputError
from jaxoffload.llm.families import FAMILIES
from jaxoffload.llm.source import Document

REFUSED = {
    "quantization_config": "quantized weights are not supported",
    "quantization": "quantized weights are not supported",
    "auto_map": "a model's own code is never run",
}
SWITCHES = ("tied", "qkv_bias", "attention_out_bias", "mlp_bias")
DERIVED = ("kv_heads", "head_dim", "window")  # Null is a valid value for these.


def read_config(document: Document, name: str) -> Config:
    """`name` is the model's, for messages."""
    kind = document.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(f"{name} is a model of type {kind!r}; supported are {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    for key, reason in REFUSED.items():
        if document.get(key):
            raise InputError(f"{name} has {key} in its config.json, but {reason}")
    for key, value in family.only.items():
        if document.get(key) not in (None, value):
            raise InputError(f"{name} has {key}={document[key]!r}; only {value!r} is supported")

    fields: dict[str, Any] = dict(family.defaults)
    fields |= {ours: document[key] for ours, key in family.settings.items() if key in document}
    if kind.startswith("qwen") and not document.get("use_sliding_window"):
        fields["window"] = None
    for ours, key in family.settings.items():
        value = fields.get(ours)
        if ours in SWITCHES:
            if not isinstance(value, bool | None):
                raise InputError(f"{name} has {key}={value!r}, which must be true or false")
            fields[ours] = bool(value)
        elif value is not None or not (ours in DERIVED or key == "n_inner"):
            _require_positive(name, key, value, whole=ours != "norm_eps")

    _derive_sizes(fields, kind, name)
    if kind != "gpt2":
        fields["window"] = _read_window(document, name, fields.get("window"), fields["layers"])
        fields["rope"] = _read_rope(document, name, fields["context"])
    return Config(kind, **fields)


def _require_positive(name: str, key: str, value: Any, whole: bool = False) -> None:
    kinds, limit = ((int,), 2**31) if whole else ((int, float), sys.float_info.max)
    if type(value) not in kinds or not 0 < value < limit:
        wanted = "a positive 32-bit integer" if whole else "a positive number"
        raise InputError(f"{name} has {key}={value!r}, which must be {wanted}")


def _derive_sizes(fields: dict[str, Any], kind: str, name: str) -> None:
    """Fills in the sizes that follow from others."""

    def quotient(whole: str, part: str) -> int:
        if fields[whole] % fields[part]:
            keys = FAMILIES[kind].settings
            raise InputError(
                f"{name} has {keys[part]}={fields[part]}, which does not divide its "
                f"{keys[whole]}={fields[whole]}"
            )
        return fields[whole] // fields[part]

    fields["mlp_width"] = fields["mlp_width"] or 4 * fields["width"]
    fields["head_dim"] = fields.get("head_dim") or quotient("width", "heads")
    fields["kv_heads"] = fields.get("kv_heads") or fields["heads"]
    quotient("heads", "kv_heads")
    if kind != "gpt2" and fields["head_dim"] % 2:
        raise InputError(f"{name} has head_dim={fields['head_dim']}, but RoPE needs an even one")


def _read_window(document: Document, name: str, window: int | None, layers: int) -> int | None:
    """One scan runs all layers, so they must all have the window, or none of them."""
    if (types := document.get("layer_types")) is not None:
        if isinstance(types, list) and len(types) == layers:
            if types.count("full_attention") == layers:
                return None
            if types.count("sliding_attention") == layers and window:
                return window
        raise InputError(
            f"{name} has layer_types that are not supported: its {layers} layers must all be "
            "'full_attention', or all 'sliding_attention' with a sliding_window in use"
        )
    if window is None or document["model_type"] == "mistral":
        return window
    full = document.get("max_window_layers", 28)
    if not isinstance(full, int) or 0 < full < layers:
        raise InputError(
            f"{name} has use_sliding_window with max_window_layers={full!r}; a window on only "
            "some of the layers is not supported"
        )
    return None if full > 0 else window


def _read_rope(document: Document, name: str, context: int) -> Rope:
    """From `rope_theta` and `rope_scaling`, or from `rope_parameters`, which replaces both."""
    spelling = "rope_scaling" if document.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := document.get(spelling) or {}, dict):
        raise InputError(f"{name} has {spelling}={given!r}, which must be an object")
    rest = dict(given)
    kind = rest.pop("rope_type", rest.pop("type", "default"))
    if kind not in ("default", "llama3"):
        raise InputError(
            f"{name} has rope_type={kind!r}; only 'default' and 'llama3' are supported"
        )
    numbers = {"rope_theta": rest.pop("rope_theta", document.get("rope_theta", 10_000.0))}
    if kind == "llama3":
        original = "original_max_position_embeddings"
        rest[original] = document.get(original, rest.get(original, context))
        numbers |= {f.name: rest.pop(f.name, None) for f in dataclasses.fields(Llama3Scaling)}
    for key, value in rest.items():
        if value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise InputError(f"{name} has {key}={value!r} in {spelling}, which is not supported")
    for key, value in numbers.items():
        _require_positive(name, key, value)
    theta = float(numbers.pop("rope_theta"))
    if numbers and numbers["high_freq_factor"] <= numbers["low_freq_factor"]:
        raise InputError(f"{name} has a high_freq_factor that does not exceed its low_freq_factor")
    return Rope(theta, Llama3Scaling(**numbers) if numbers else None)
