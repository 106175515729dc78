"""No argument of `step` or `evaluate` goes stale, whatever holds it."""

import collections
import dataclasses
import functools
import types

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoffload

pytestmark = pytest.mark.filterwarnings("error:jaxoffload.*compiled")


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass
class Record:
    x: object


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Encoding(collections.UserDict):
    """Like a tokenizer's result."""

    def __init__(self, **data):
        super().__init__(data)
        self._encodings = [object()]

    def __getattr__(self, name):
        try:
            return vars(self)["data"][name]
        except KeyError:
            raise AttributeError(name) from None


class Fields(dict):
    __getattr__ = dict.get


OBJECTS = [Plain, Record, Slotted, types.SimpleNamespace]


def trainer_of(read):
    """Its loss is the sum of `read(*args)`. `traces` counts its compilations."""
    traces = []

    def loss(w, *args):
        traces.append(None)
        return (w * read(*args)).sum()

    optimizer = jaxoffload.cpu_adam(0.0)
    return jaxoffload.Trainer(loss, np.ones(1, "f"), optimizer, compute_dtype="float32"), traces


def full(value):
    return np.full(1, value, np.float32)


@pytest.mark.parametrize(
    "make, read",
    [
        (Encoding, lambda batch: batch.x),
        (Fields, lambda batch: batch["x"]),
        (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
        (lambda x: [Encoding(inner=Encoding(x=x), n=1)], lambda b: b[0].inner.x[: b[0].n]),
    ],
)
def test_the_arrays_of_any_mapping_are_traced(make, read):
    trainer, traces = trainer_of(read)
    assert [trainer.step(make(x=full(n))).loss for n in range(8)] == list(range(8))
    batch = make(x=(x := full(0)))
    for x[0] in (10, 20):
        assert trainer.step(batch).loss == x[0]
    assert len(traces) == 1
    assert trainer.evaluate(lambda w, batch: read(batch), batch) == 20


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_refilled_object_is_refused_by_name(kind):
    trainer, _ = trainer_of(lambda flag, batch: batch["in"].x[0].x)
    inner = Slotted(full(1))
    arguments = True, {"in": kind(x=[inner])}
    assert trainer.step(*arguments).loss == 1
    message = rf"args\[1\]\['in'\]\.x\[0\]\.x has changed.* a {kind.__name__},.*register_dataclass"
    inner.x[0] = 2
    with pytest.raises(TypeError, match=message):
        trainer.step(*arguments)
    inner.x = jnp.ones(1)
    with pytest.raises(TypeError, match=message):
        trainer.evaluate(lambda w, *args: w, *arguments)
    assert trainer.steps == 1 and trainer.step(True, {"in": kind(x=[Slotted(full(3))])}).loss == 3


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_configuration_is_static_and_follows_its_changes(kind):
    trainer, traces = trainer_of(lambda c: np.ones(c.x["size"]) * float(c.x["table"][0]))
    config = kind(x={"size": 1, "table": np.array([2.0, np.nan]), "unused": float("nan")})
    config.x["cycle"] = config
    for config.x["size"] in (1, 1, 3, 3, 1, 3):
        assert trainer.step(config).loss == 2 * config.x["size"]
    assert len(traces) == 2


def test_an_equal_configuration_is_not_compiled_again():
    trainer, traces = trainer_of(lambda module, record, _: module.features * record.x[0])
    for _ in range(3):
        arguments = nn.Dense(2), Record(np.array([3, 4])), collections.UserDict(a=1)
        assert trainer.step(*arguments).loss == 6
    assert len(traces) == 1


def test_a_dtype_is_a_constant():
    loss = lambda params, dtype: params["w"].astype(params["dtype"]).astype(dtype).sum()
    params = {"w": full(2), "dtype": np.float16}
    assert jaxoffload.Trainer(loss, params, jaxoffload.cpu_adam()).step(np.float32).loss == 2


def test_an_object_that_was_equal_before_it_changed_is_not_reused():
    trainer, _ = trainer_of(lambda record: record.x)
    first = Record(1)
    assert trainer.step(first).loss == 1
    first.x = 2
    assert trainer.step(Record(2)).loss == 2


def test_what_tracing_caches_in_an_object_is_no_change():
    class Config:
        table = functools.cached_property(lambda self: full(5))

    trainer, traces = trainer_of(lambda config: config.table)
    config = Config()
    assert [trainer.step(config).loss for _ in range(3)] == [5] * 3 and len(traces) == 1


@pytest.mark.parametrize(
    "argument, cause",
    [
        (lambda n: np.ones(n + 1), r"args\[0\] changed from float32\[5\] to float32\[6\]"),
        (lambda n: {"id": f"row {n}"}, r"args\[0\]\['id'\] changed from 'row 4' to 'row 5'"),
        (lambda n: Record(full(n)), r"args\[0\]\.x changed, and a Record is compiled in"),
    ],
)
def test_a_step_that_keeps_compiling_warns_once(argument, cause):
    trainer, _ = trainer_of(lambda _: 1)
    with pytest.warns(UserWarning, match=f"step has been compiled 6 times.*{cause}") as caught:
        for n in range(7):
            trainer.step(argument(n))
    assert len(caught) == 1


def test_a_new_function_for_each_evaluation_warns():
    trainer, _ = trainer_of(lambda: 1)
    with pytest.warns(UserWarning, match="evaluate.*the function is a new object"):
        for _ in range(6):
            trainer.evaluate(lambda w: w)
