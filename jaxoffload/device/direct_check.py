"""The direct route's self-test: a small step that must give what the pinned route gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._types import Device, PyTree
from jaxoffload.device.direct import DirectRoute, Rings
from jaxoffload.device.pinned import PinnedRoute
from jaxoffload.device.program import Program
from jaxoffload.device.route import Landing, Route
from jaxoffload.model.leaves import Model
from jaxoffload.model.options import Options

TRUSTED_PLATFORMS = ("cpu",)  # The tests run there, and no driver takes part.

SHAPES = {"first": (3, 16, 96), "second": (16, 3, 96), "whole": (16, 96)}
RINGS = Rings(up=4096, down=4096)  # Less than a layer, so that both fill up and wrap around.


@functools.cache
def self_test(device: Device) -> None:
    """Raises unless both routes find the same gradients. A device passes only once."""
    mesh = jax.sharding.Mesh(np.array([device]), ("data",))
    rng = np.random.default_rng(0)
    # Small integers, whose sums and products are exact however XLA arranges them.
    params = {name: np.float32(rng.integers(-2, 3, shape)) for name, shape in SHAPES.items()}

    options = Options(compute_dtype=np.float32, mesh=mesh)
    model = Model(params, options)
    pinned = PinnedRoute([leaf.layout for leaf in model.trained])
    want = _gradients(Program(_loss, model, options, pinned), pinned, params)

    options = Options(compute_dtype=np.float32, mesh=mesh, transfer="direct", stream_params=True)
    model = Model(params, options)
    direct = DirectRoute(model, np.float32)
    try:
        direct.connect(RINGS, lambda work: work([0]))
        sums = [direct.stage(leaf.layout, np.float32) for leaf in model.trained]
        direct.expect(Landing([staged.host for staged in sums], None, [], measures=False))
        got = _gradients(Program(_loss, model, options, direct), direct, params)
    finally:
        direct.close()
    if not all(map(np.array_equal, got, want)):
        raise RuntimeError("its gradients differ from those of transfer='pinned'")


def _loss(params: PyTree) -> jax.Array:
    """Each kind of transfer: whole, by layer along either axis, and in two terms."""
    x, layer = params["whole"], lambda x, w: (x * w + 1, None)
    for stack in (params["first"], jnp.swapaxes(params["second"], 0, 1), params["first"]):
        x, _ = jax.lax.scan(layer, x, stack)
    return x.sum()


def _gradients(program: Program, route: Route, params: PyTree) -> list[np.ndarray]:
    buffers = [route.stage(leaf.layout, np.float32) for leaf in program.model.trained]
    for staged, values in zip(buffers, jax.tree.leaves(params), strict=True):
        staged.host.assign(values)
    weights = (
        [x.handle for x in buffers] if program.options.stream_params else route.upload(buffers)
    )
    sent, _, _ = program.prepare(program.step, weights, np.float32(1), args=())()
    return [grad.assemble() for grad in route.receive(sent).grads]
