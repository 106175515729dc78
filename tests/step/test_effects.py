"""Prints and callbacks in the loss."""

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxoffload

WEIGHTS = np.arange(1, 4, dtype=np.float32).reshape(3, 1, 1) * np.eye(2, dtype=np.float32)
X = np.ones((2, 2), np.float32)


def trainer_of(loss, devices=1, **options):
    if devices > 1:
        options["mesh"] = jax.make_mesh((devices,), ("data",), devices=jax.devices("cpu")[:devices])
    optimizer = jaxoffload.cpu_adam(0.0)
    return jaxoffload.Trainer(loss, WEIGHTS, optimizer, compute_dtype="float32", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream_params": True},
        {"transfer": "callback"},
        {"devices": 2},
        {"transfer": "direct", "stream_params": True},
    ],
    ids=str,
)
def test_ordered_effects_keep_their_order(options, capsys):
    def layer(x, w):
        jax.debug.print("layer {}", w[0, 0], ordered=True)
        return x @ w, None

    def loss(weights, x):
        io_callback(inputs.append, None, x.sum(), ordered=True)
        jax.debug.callback(lambda: print("start"), ordered=True)
        total = jax.lax.scan(layer, x, weights)[0].sum()
        jax.debug.print("loss {total}", total=total, ordered=True)
        return total

    inputs = []
    with trainer_of(loss, **options) as trainer:
        assert trainer.step(X).grad_norm == pytest.approx(2 * (12**2 + 6**2 + 4**2) ** 0.5)
        trainer.step(2 * X)
        trainer.evaluate(loss, 3 * X)
    lines = "start\nlayer 1.0\nlayer 2.0\nlayer 3.0\nloss {}.0\n"
    assert capsys.readouterr().out == "".join(map(lines.format, (24, 48, 72)))
    assert list(map(float, inputs)) == [4, 8, 12]
