"""The model as a run begins: its base, any adapter, its new tokens, and which weights train."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.finetune import vocabulary
from jaxoffload.finetune.settings import LORA_ALPHA, LORA_RATES, Settings
from jaxoffload.llm import embeddings, lora, targets
from jaxoffload.llm.config import Tuning
from jaxoffload.llm.hub import adapters, loading
from jaxoffload.llm.hub.source import ADAPTER, CONFIG, GENERATION, TOKENIZER, Source, read_json
from jaxoffload.llm.hub.tokenizer import Tokenizer
from jaxoffload.llm.model import Model
from jaxoffload.llm.network.backward import overlay


class Weights(NamedTuple):
    """Lazy, and in the dtypes of their files.

    Attributes:
        blank: The tokens whose embedding was zero, and starts from the mean of the others.
    """

    model: Model
    params: PyTree
    blank: list[int]


class Start:
    """No weight of the base is downloaded before `load`.

    Args:
        revisions: Of --model and of its base, if the run has begun with those.
        base: Where an adapter's base is, if not where it says.

    Attributes:
        settings: With what an adapter says of its own.
        source: --model.
        base: The same, or the model of that adapter.
    """

    def __init__(
        self,
        settings: Settings,
        revisions: tuple[str | None, str | None] = (None, None),
        base: Source | None = None,
    ) -> None:
        self.settings, self._spellings = settings, dict[int, list[int]]()
        self.source = self.base = Source(settings.model, revisions[0])
        self.adapter: adapters.Adapter | None = None
        if loading.is_config_file(settings.model):
            return
        if any(path.name == ADAPTER for path in self.source.fetch(CONFIG, ADAPTER)):
            self.adapter = adapter = adapters.Adapter(self.source)
            self.settings = _with_adapter(settings, adapter)
            self.base = base or _base_of(adapter, revisions[1])

    @functools.cached_property
    def base_digest(self) -> str | None:
        """A model on the hub is known by its commit instead."""
        return self.base.digest() if self.base.is_local else None

    @property
    def reference(self) -> adapters.Base:
        """How an adapter names the base: as it was given, which is how `peft` looks for it."""
        name = str(Path(self.base.name).expanduser()) if self.base.is_local else self.base.name
        return adapters.Base(name, self.base.revision)

    def describe(self) -> Model:
        """With the new tokens, once `tokenizer` has found them."""
        is_file = loading.is_config_file(self.base.name)
        revision, attention = None if is_file else self.base.revision, self.settings.attention
        model = loading.describe(self.base.name, revision, attention=attention)
        return self._with_new_rows(self._adapted(model.with_tuning(self._tuning(model))))

    def tokenizer(self) -> Tokenizer:
        source = self.source if self.adapter and self.source.find(TOKENIZER) else self.base
        before = loading.tokenizer_for(source, self.describe())
        if not source.find(GENERATION) and (path := self.base.find(GENERATION)):
            before.generation = read_json(path)
        after = vocabulary.extend(before, self.settings.template, self.settings.special_tokens)
        self._spellings = vocabulary.spellings(before, after)
        return after

    def load(self, inputs: Collection[int] = ()) -> Weights:
        """`inputs` are the tokens that the model will be trained on."""
        model, params = loading.load_weights(self.base, self.settings.attention, None, self._tuning)
        model = self._adapted(model)
        if self.adapter:
            params = overlay(params, self.adapter.params(model))
        elif self.settings.lora_rank:
            params = overlay(params, lora.first_params(model, self.settings.seed))
        model, blank = self._with_new_rows(model), list[int]()
        if self._spellings:
            params = embeddings.start_tokens(params, model.config.vocabulary, self._spellings)
        if inputs:
            params, blank = embeddings.fill_blank_rows(params, np.array(list(inputs)))
        return Weights(_training_tables(model) if blank else model, params, blank)

    def _tuning(self, model: Model) -> Tuning:
        settings = self.settings
        if self.adapter:
            own, patterns = self.adapter.tuning(model), settings.lora_targets
            if patterns and targets.adapted(model, patterns) != own.adapted:
                raise InputError(f"{settings.model} is an adapter with other --lora-targets")
            return own
        if rank := settings.lora_rank:
            adapted = targets.adapted(model, settings.lora_targets)
            return Tuning(rank=rank, alpha=settings.lora_alpha or LORA_ALPHA, adapted=adapted)
        return Tuning(targets.frozen(model, settings.freeze) if settings.freeze else ())

    def _adapted(self, model: Model) -> Model:
        return _grown(model, self.adapter.vocabulary) if self.adapter else model

    def _with_new_rows(self, model: Model) -> Model:
        if not self._spellings:
            return model
        return _training_tables(_grown(model, max(self._spellings) + 1))


def _with_adapter(settings: Settings, adapter: adapters.Adapter) -> Settings:
    own = {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
    name = adapter.source.name
    for key, value in own.items():
        if key in settings.given and getattr(settings, key) != value:
            raise InputError(f"{name} is an adapter with {key} {value:g}, which cannot change")
    if settings.freeze:
        raise InputError(f"{name} is an adapter, so --freeze has nothing to hold still")
    if "learning_rate" not in settings.given:
        own["learning_rate"] = LORA_RATES[settings.objective]
    return dataclasses.replace(settings, **own)


def _base_of(adapter: adapters.Adapter, revision: str | None) -> Source:
    named = adapter.base._replace(revision=revision or adapter.base.revision)
    try:
        (base := adapters.find_base(named, adapter.source.folder)).require(CONFIG)
    except InputError as error:
        place = f"base_model_name_or_path in the {ADAPTER} of {adapter.source.name}"
        raise InputError(f"{error}. If it has moved, change {place}") from None
    return base


def _grown(model: Model, size: int) -> Model:
    config = model.config
    if size <= config.vocabulary:
        return model
    sizes = {"vocab_size": size}
    if config.layer_embedding:
        sizes["vocab_size_per_layer_input"] = max(size, config.layer_vocabulary)
    return loading.with_settings(model, **sizes)


def _training_tables(model: Model) -> Model:
    """A token that the model has never learned needs its rows trained."""
    tuning, shapes = model.config.tuning, model.shapes()
    tables = tuple(sorted(x for x in embeddings.TABLES if x in shapes))
    if tuning.rank:
        return model.with_tuning(tuning._replace(whole=tables))
    if not all(jax.tree.leaves([model.trains(shapes)[x] for x in tables])):
        raise InputError(
            "the model has yet to learn some of the data's tokens, so --freeze must leave its "
            "embedding and its head free"
        )
    return model
