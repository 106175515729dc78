"""What the decoder computes, and how config.json says it. Anything else is refused by name."""

import copy
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxoffload._errors import InputError
from jaxoffload.llm.families import FAMILIES, WRAPPERS, Family
from jaxoffload.llm.guards import asking_transformers, require_positive
from jaxoffload.llm.hub.source import Document
from jaxoffload.llm.network import rope
from jaxoffload.llm.network.rope import Rope

REFUSED = {
    "quantization_config": "quantized weights are not supported",
    "quantization": "quantized weights are not supported",
    "auto_map": "a model's own code is never run",
    "configuration_files": "a config for each version of transformers is not supported",
    "per_layer_config": "this family's layers must all have one shape",
    "enable_moe_block": "this family has no experts",
}
UNQUANTIZED_MINISTRAL = (
    "Take the one whose name ends in -BF16, such as mistralai/Ministral-3-8B-Instruct-2512-BF16"
)
DTYPE_KEYS = ("dtype", "torch_dtype")  # The newer and the older spelling.
MAX_SIZE = 2**31 - 1
LIMITS = {"layers": 2**12, "head_dim": 2**16, "conv_width": 2**6, "experts": 2**12}
LIMITS["experts_per_token"] = 2**6
LONGEST_PERIOD = 8  # Of a pattern of layers. A whole period is on the device at once.


@dataclass(frozen=True)
class Layer:
    """What may differ from one layer to the next.

    Attributes:
        mixer, mlp: From the tables in mixers.py and mlps.py.
        window: How many tokens each one sees, itself included. None for all before it.
        keys_are_values: Whether one projection makes both.
        shares: The name under which it leaves its keys and values for later layers, or finds them.
        reuses: Whether it finds them, and has none of its own.
        adapted, frozen: Its share of a `Tuning`.
    """

    mixer: str
    mlp_width: int
    head_dim: int
    kv_heads: int
    window: int | None = None
    rope: Rope | None = None
    keys_are_values: bool = False
    shares: str | None = None
    reuses: bool = False
    mlp: str = "dense"
    adapted: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()

    @property
    def has_experts(self) -> bool:
        return self.mlp != "dense"

    @property
    def kind(self) -> "Layer":
        """Layers of one kind differ only in values, so that one scan can run them."""
        return dataclasses.replace(self, window=None, rope=None)


OUTSIDE = -1  # In place of a layer's number.
FACTORS = ("_lora_a", "_lora_b")  # After a module's name: from its inputs, and to its outputs.


class Tuning(NamedTuple):
    """Which weights train. By default all do.

    Attributes:
        frozen: Without adapters, the weights that do not: each a layer's number and a dotted path.
        rank: Of the adapters. With 0 there are none, though the layers stay stacked as for them.
        adapted: Each a layer's number and a module.
        whole: The modules outside the layers that train beside the adapters.
    """

    frozen: tuple[tuple[int, str], ...] = ()
    rank: int = 0
    alpha: float = 0.0
    adapted: tuple[tuple[int, str], ...] = ()
    whole: tuple[str, ...] = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Stack(NamedTuple):
    """Layers of one kind, whose weights lie stacked under `name` in the tree."""

    name: str
    numbers: range


@dataclass(frozen=True)
class Config:
    """The architecture of a text model, as read from its config.json.

    Attributes:
        family: Its `model_type`.
        heads: Query heads. Groups of them share a layer's `kv_heads`.
        context: The longest example that the model was made for.
        tied: Whether the embedding is also the output head.
        learned_positions: In place of RoPE. They limit a row to `context` tokens.
        norm, linear, projection, mlp: The parts of a block, from the tables in network/.
        pre_norms, post_norms: Whether a norm precedes, and follows, the mixer and the MLP.
        qk_norm: Normalizes queries and keys for each "head", or for the "token" as a whole.
        score_scale: Multiplies attention's scores, in place of head_dim ** -0.5.
        padding_id: The token whose embedding gets no gradient from being read.
        conv_width, delta_*: Of the gated delta net.
        layer_embedding: The width of the embedding that each layer has for itself, if it has one.
        layer_scale: Whether a stored constant multiplies each layer's output.
        sinks: Whether each head has a score that takes attention away from all the keys.
        experts: How many a layer with a router has. Each token takes `experts_per_token`.
        renormalizes: Whether the shares of those add up to 1.
        experts_inputs_first: Whether an expert's matrices are [inputs, outputs].
        gate_limit, gate_slope: Of the clamped gate.
    """

    family: str
    all_layers: tuple[Layer, ...] = dataclasses.field(repr=False)
    width: int
    heads: int
    vocabulary: int
    context: int
    norm_eps: float
    tied: bool
    learned_positions: bool = False
    norm: str = "rms"
    linear: str = "transposed"
    projection: str = "separate"
    mlp: str = "swiglu"
    pre_norms: bool = True
    post_norms: bool = False
    qk_norm: str | None = None
    value_norm: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    score_scale: float | None = None
    embedding_scale: float | None = None
    residual_scale: float | None = None
    logit_divisor: float | None = None
    logit_cap: float | None = None
    padding_id: int | None = None
    conv_width: int = 0
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0
    layer_embedding: int = 0
    layer_vocabulary: int = 0
    layer_scale: bool = False
    sinks: bool = False
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    renormalizes: bool = True
    experts_inputs_first: bool = False
    gate_limit: float = math.inf
    gate_slope: float = 1.0
    tuning: Tuning = dataclasses.field(default=Tuning(), repr=False)

    def with_tuning(self, tuning: Tuning) -> "Config":
        """Layers that train differently lie in different stacks."""
        own = lambda pairs, number: frozenset(name for at, name in pairs if at == number)
        layers = tuple(
            dataclasses.replace(x, adapted=own(tuning.adapted, i), frozen=own(tuning.frozen, i))
            for i, x in enumerate(self.all_layers)
        )
        return dataclasses.replace(self, all_layers=layers, tuning=tuning)

    @property
    def layers(self) -> int:
        return len(self.all_layers)

    @functools.cached_property
    def scans(self) -> tuple[tuple[Stack, ...], ...]:
        """The layers as loops, one after another. Each has a stack for each place in its period."""
        kinds, scans, start = [layer.kind for layer in self.all_layers], [], 0
        if len(set(kinds)) == 1:
            return ((Stack("blocks", range(self.layers)),),)

        def covered(period: int) -> int:
            pattern, end = kinds[start : start + period], start + period
            while kinds[end : end + period] == pattern:
                end += period
            return end - start if end - start > period else 1

        while start < self.layers:
            period = max(range(1, LONGEST_PERIOD + 1), key=covered)
            end = start + covered(period)
            firsts = range(start, start + period)
            scans.append(tuple(Stack(f"blocks_{i}", range(i, end, period)) for i in firsts))
            start = end
        return tuple(scans)

    @property
    def stacks(self) -> dict[str, range]:
        """The layers' numbers, for each stack in the tree of weights."""
        return dict(stack for scan in self.scans for stack in scan)


SIZES = ["layers", "width", "mlp_width", "heads", "kv_heads", "head_dim", "vocabulary", "context"]
SIZES += ["conv_width", "delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim"]
EXPERT_SIZES = ["experts", "experts_per_token", "expert_width"]
SIZES += EXPERT_SIZES
NUMBERS = ["norm_eps", "score_scale", "embedding_scale", "residual_scale", "logit_divisor"]
NUMBERS += ["logit_cap", "gate_limit", "gate_slope"]


def text_document(document: Document, name: str) -> Document:
    """The part of a config.json that describes its text model."""
    kind, text = document.get("model_type"), document
    if isinstance(kind, str) and (wrapper := WRAPPERS.get(kind)):
        if not isinstance(inner := document.get("text_config"), dict):
            raise InputError(f"{name} has no text_config in its config.json")
        text = {"model_type": wrapper.families[0]} | inner
        if text["model_type"] not in wrapper.families:
            raise InputError(f"{name} has a text model of type {text['model_type']!r}, not ours")
    elif not isinstance(kind, str) or kind not in FAMILIES:
        known = ", ".join(sorted(FAMILIES | WRAPPERS))
        raise InputError(f"{name} is a model of type {kind!r}; supported are {known}")
    return text


def their_config(document: Document, name: str) -> Any:
    """What `transformers` makes of a config.json, with its defaults and in its newest spelling."""
    text = text_document(document, name)
    family = FAMILIES[text["model_type"]]
    for key, reason in REFUSED.items():
        if (document.get(key) or text.get(key)) and key not in family.allowed:
            if key.startswith("quantization") and text["model_type"] == "ministral3":
                reason += f". {UNQUANTIZED_MINISTRAL}"
            raise InputError(f"{name} has {key} in its config.json, but {reason}")
    for field, key in family.settings.items():  # It computes with these unchecked.
        if field in (*SIZES, *NUMBERS) and text.get(key) is not None:
            limit = LIMITS.get(field, MAX_SIZE) if field in SIZES else None
            require_positive(name, key, text[key], limit)
    with asking_transformers(f"the config.json of {name} is not valid") as transformers:
        names = {"name_or_path": name, "_name_or_path": name}  # It goes by those of some models.
        return transformers.AutoConfig.for_model(**_without_dtypes(document) | names)


def _without_dtypes(document: Document) -> Document:
    """A copy, since `transformers` would look a dtype up in PyTorch, and changes what it gets."""
    return {
        key: _without_dtypes(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in document.items()
        if key not in DTYPE_KEYS
    }


def read_config(document: Document, name: str) -> Config:
    """`name` is the model's, for messages."""
    whole, text = their_config(document, name), text_document(document, name)
    family, wrapper = FAMILIES[text["model_type"]], WRAPPERS.get(document["model_type"])
    for key, taken in (family.only | (wrapper.only if wrapper else {})).items():
        if text.get(key) not in (None, *taken):
            raise InputError(f"{name} has {key}={text[key]!r}; only {taken[0]!r} is supported")

    for key in {
        key for changes in (text.get("per_layer_config") or {}).values() for key in changes
    }:
        if key not in ("head_dim", "num_key_value_heads"):
            raise InputError(f"{name} has {key} in its per_layer_config, which is not supported")

    theirs = whole.text_config if wrapper else whole
    with asking_transformers(f"the config.json of {name} is not valid"):
        each = [theirs] * getattr(theirs, family.settings["layers"])
        if "per_layer_config" in family.allowed:
            each = [theirs.per_layer_config[number] for number in range(len(each))]
        values = [{x: getattr(c, key, None) for x, key in family.settings.items()} for c in each]
        fields: dict[str, Any] = values[0] | {"tied": whole.tie_word_embeddings} | family.fixed
        fields |= family.derived(each[0])
    layers = tuple(_read_layer(theirs, family, name, number, x) for number, x in enumerate(values))
    for key in ("layers", "mlp_width", "head_dim", "kv_heads", "window"):
        fields.pop(key, None)
    if any(layer.has_experts for layer in layers):
        _require_experts(name, family, fields)
    else:
        fields |= dict.fromkeys(EXPERT_SIZES, 0)
    config = Config(text["model_type"], layers, **fields)
    if config.delta_key_heads:
        _quotient(name, family, fields, "delta_value_heads", "delta_key_heads")
    if {x.shares for x in layers if x.reuses} - {x.shares for x in layers if not x.reuses}:
        raise InputError(f"the num_kv_shared_layers of {name} leave a layer no keys to read")
    if config.layer_embedding and config.layer_vocabulary < config.vocabulary:
        raise InputError(f"{name} has a vocab_size_per_layer_input below its vocab_size")
    return config


def _require_experts(name: str, family: Family, fields: dict[str, Any]) -> None:
    for field in EXPERT_SIZES:  # `transformers` has no default for some.
        require_positive(name, family.settings[field], fields[field], MAX_SIZE)
    if fields["experts_per_token"] > fields["experts"]:
        count, chosen = (f"{family.settings[x]}={fields[x]}" for x in EXPERT_SIZES[:2])
        raise InputError(f"{name} has {chosen}, which is more than its {count}")


def _quotient(name: str, family: Family, fields: dict[str, Any], whole: str, part: str) -> int:
    if fields[whole] % fields[part]:
        whole, part = (f"{family.settings[x]}={fields[x]}" for x in (whole, part))
        raise InputError(f"{name} has {part}, which does not divide its {whole}")
    return fields[whole] // fields[part]


def _read_layer(theirs: Any, family: Family, name: str, number: int, own: dict[str, Any]) -> Layer:
    """`own` has the family's `settings`, as they are for this layer."""
    own = own | {"kv_heads": own.get("kv_heads") or own["heads"]}
    _quotient(name, family, own, "heads", "kv_heads")
    head_dim = own.get("head_dim") or _quotient(name, family, own, "width", "heads")
    layer = Layer("attention", own["mlp_width"] or 4 * own["width"], head_dim, own["kv_heads"])
    with asking_transformers(f"the config.json of {name} is not valid"):
        layer = dataclasses.replace(layer, mlp=family.mlp(theirs, number))

    types, window = getattr(theirs, "layer_types", None), own.get("window")
    usual = "full_attention" if window is None else "sliding_attention"
    layer_type = types[number] if types else usual
    if layer_type == "linear_attention" and "conv_width" in family.settings:
        return dataclasses.replace(layer, mixer="delta_net")
    if layer_type == "sliding_attention":
        require_positive(name, "sliding_window", window, MAX_SIZE)
        layer = dataclasses.replace(layer, window=window)
    elif layer_type != "full_attention":
        raise InputError(f"the layer_types of {name} have {layer_type!r}, which is not supported")

    if "positions" not in family.modules:
        theirs.standardize_rope_params()  # As its models do before they read them.
        values = theirs.rope_parameters.get(layer_type, theirs.rope_parameters) or {}
        read = rope.read(values, name, head_dim, own["context"], family.rope_keys)
        layer = dataclasses.replace(layer, rope=read)
    return dataclasses.replace(layer, **family.layer_changes(theirs, number, layer))
