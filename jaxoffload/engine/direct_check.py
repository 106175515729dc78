"""The direct route's self-test: two clipped bfloat16 updates, against `jax.grad` and Optax."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoffload._cluster import Cluster
from jaxoffload._types import Device, PyTree
from jaxoffload.device.direct import DirectRoute
from jaxoffload.device.launch import Needs
from jaxoffload.device.route import Route
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.budget import Budget
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.engine.pipeline import Pipeline
from jaxoffload.spec.options import Options
from jaxoffload.state.stores import Lease, Store
from jaxoffload.transform.aliases import cpu_adam

TRUSTED_PLATFORMS = ("cpu",)  # The tests run there, and no driver takes part.

# A layer is larger than a ring, so both rings fill up and wrap around.
SHAPES = {"first": (3, 80, 512), "second": (80, 3, 512), "whole": (80, 512)}
PIN_BYTES = 64 << 10  # And than a pinned block, so that its copies are cut at the borders.
CASES: dict[str, dict[str, Any]] = {
    # Their update is hidden.
    "streamed weights": {"stream_params": True, "accumulate": 2, "offload_activations": True},
    # Their gradients land in place.
    "uploaded weights": {"accumulate": 1},
}
ON_A_DISK = CASES["streamed weights"] | {"host_memory": 1}  # RAM keeps nothing that can leave it.
# With so large an eps a step is proportional to its gradient, and it moves a weight by about half.
ADAM: dict[str, Any] = {"learning_rate": 400.0, "eps": 1.0}
CLIP_NORM = 1.0
TOLERANCE = 2**-4  # Of each element. A few bfloat16 roundings may fall the other way.


class _LateStore(Store):
    """Holds each update back, so that the next step's fetches have to wait for it."""

    def sweeping(self, *args: Any) -> Iterator[list[Lease]]:
        time.sleep(0.02)
        return super().sweeping(*args)


class _NoBudget(Budget):
    def admit(self, needs: Needs, route: Route) -> None:
        """These programs need next to nothing."""


@functools.cache
def self_test(device: Device, build: Callable[..., Pipeline], folder: Path | None = None) -> None:
    """Raises unless what `assembly.build` makes trains as plain JAX does. It passes only once.

    With a `folder`, it also trains from that disk.
    """
    if folder:
        self_test(device, build, None)
    cases: dict[str, dict[str, Any]] = (
        {"weights on a disk": ON_A_DISK | {"state_dir": folder}} if folder else CASES
    )
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.uniform(1, 2, shape)) for name, shape in SHAPES.items()}
    for case, settings in cases.items():
        windows = rng.uniform(1, 4, (2, settings["accumulate"], *SHAPES["whole"])).astype("f4")
        with contextlib.closing(_pipeline(params, settings, device, build)) as pipeline:
            norms = [[pipeline.step((x,), 1.0) for x in own][-1].grad_norm for own in windows]
            trained = pipeline.settle().read_params()

        want, want_norms = jax.device_get(_reference(*jax.device_put((params, windows), device)))
        pairs = {f"updates of {x!r}": (trained[x] - params[x], want[x] - params[x]) for x in SHAPES}
        for what, (got, expected) in (pairs | {"norms": (np.array(norms), want_norms)}).items():
            if not (error := np.abs(np.divide(got, expected) - 1).max()) <= TOLERANCE:
                raise RuntimeError(f"with {case}, its {what} are {error:.0%} off plain JAX's")


def _pipeline(
    params: PyTree, settings: dict[str, Any], device: Device, build: Callable[..., Pipeline]
) -> Pipeline:
    mesh = jax.sharding.Mesh(np.array([device]), ("data",))
    options = Options(clip_norm=CLIP_NORM, transfer="direct", mesh=mesh, **settings)
    blueprint, cluster = Blueprint(params, cpu_adam(**ADAM), options), Cluster(mesh)
    if not options.state_dir:
        blueprint.store = _LateStore()
    route = DirectRoute(blueprint.model, options.compute_dtype)
    route.pin_bytes = PIN_BYTES
    parts = blueprint, route, cluster, CoreTeams(cluster, [device]), _NoBudget(blueprint)
    return build(_loss, blueprint.model.values(params), None, *parts)


def _loss(params: PyTree, batch: jax.Array) -> jax.Array:
    """Each kind of transfer: whole, by layer along either axis, in two terms, and activations.

    Nothing cancels, so that however XLA rounds, each element's relative error stays small.
    """
    x = params["whole"].astype(np.float32)
    layer = jax.checkpoint(lambda x, w: (0.75 * x + w.astype(np.float32) ** 2 * _gain(x), None))
    for stack in (params["first"], jnp.swapaxes(params["second"], 0, 1), params["first"]):
        x, _ = jax.lax.scan(layer, x, stack)
    return -(batch * x**2).sum()


def _gain(x: jax.Array) -> jax.Array:
    """Makes a weight's gradient depend on its layer's input, which backward must get back."""
    return jax.lax.stop_gradient(x / (x + 4))


@jax.jit
@jax.numpy_dtype_promotion("standard")  # Optax needs it, whatever the user has set.
def _reference(params: PyTree, windows: jax.Array) -> tuple[PyTree, jax.Array]:
    """The weights after all the windows, and each one's gradient norm."""
    optimizer = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.adam(**ADAM))

    def update(carry: PyTree, window: jax.Array) -> tuple[PyTree, jax.Array]:
        params, state = carry
        each = jax.vmap(jax.grad(_loss), (None, 0))(optax.tree.cast(params, jnp.bfloat16), window)
        grads = jax.tree.map(lambda x: x.astype(np.float32).mean(0), each)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), optax.tree.norm(grads)

    (params, _), norms = jax.lax.scan(update, (params, optimizer.init(params)), windows)
    return params, norms
