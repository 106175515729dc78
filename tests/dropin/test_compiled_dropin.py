"""The drop-ins under the real XLA:GPU compiler."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpt
import jaxoffload
from jaxoffload._compat import xla_gpu
from jaxoffload.fit import compiler, gpus
from support import run_python

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="jax 0.10 takes the plain form"),
]

WRAPPERS = {
    "alone": lambda optimizer: optimizer,
    "scan": lambda optimizer: optimizer,
    "init inside": lambda optimizer: optimizer._replace(
        update=lambda grads, _, params: optimizer.update(grads, optimizer.init(params), params)
    ),
    "MultiSteps": lambda optimizer: optax.MultiSteps(optimizer, 2),
    "apply_if_finite": lambda optimizer: optax.apply_if_finite(optimizer, 2),
}


def trace_step(config, wrapper, devices, sharding):
    """A clipped float32 step, with the weights and the moments split along one axis each."""
    model = gpt.GPT(config)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), jaxoffload.cpu_adamw())
    optimizer = WRAPPERS[wrapper](adamw)
    kind = jax.sharding.AxisType.Explicit if sharding == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices("cpu")[:devices])

    def split(leaf):
        spec = jax.P(*[None] * (leaf.ndim - 1), "data") if leaf.ndim else jax.P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    params = jax.tree.map(split, model.shapes())
    state = jaxoffload.to_host(jax.tree.map(split, jax.eval_shape(optimizer.init, model.shapes())))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    specs = jax.tree.map(lambda s: s.spec, shardings)
    grad, update = jax.grad(model.loss), optimizer.update
    if sharding == "explicit":
        grad = jax.sharding.auto_axes(grad, out_sharding=shardings[0])
    if sharding == "shard_map":
        update = jax.shard_map(update, mesh=mesh, in_specs=(*specs, specs[0]), out_specs=specs)

    def step(carry, batch):
        params, state = carry
        updates, state = update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def run(carry, batch):
        if wrapper != "scan":
            return step(carry, batch)
        return jax.lax.scan(lambda c, _: (step(c, batch), None), carry, length=3)[0]

    rows = jax.NamedSharding(mesh, jax.P("data"))
    batch = jax.ShapeDtypeStruct((devices, 129), jnp.int32, sharding=rows)
    with jax.set_mesh(mesh):
        return jax.jit(run, donate_argnums=0, out_shardings=shardings).trace((params, state), batch)


def compile_steps(*cases):
    """Checks that the moments stay on the host. Returns bytes a parameter: on a GPU, and pinned."""
    child = run_python(Path(__file__), json.dumps(cases), JAXOFFLOAD_PINNED="1")
    sizes = []
    for case, (*own, hlo) in zip(cases, json.loads(child.stdout), strict=True):
        calls = re.findall(r"= \((\S+), (\S+),.* custom-call\(.*jaxoffload_advance", hlo)
        assert calls and all("S(5)" in mu and "S(5)" in nu for mu, nu in calls), case
        sizes.append(own)
    return sizes


def compile_step(layers=4, width=2048, scan=False, wrapper="alone", devices=1, sharding="auto"):
    config = gpt.Config(layers, width, 8, context=128, vocabulary=1024, scan=scan)
    # The compiler calls back into what was lowered to have it partitioned, so both stay in here.
    lowered = trace_step(config, wrapper, devices, sharding).lower(lowering_platforms=("cuda",))
    module, triton = lowered.compiler_ir("stablehlo"), "xla_gpu_enable_triton_gemm"
    try:
        with mock.patch.dict(xla_gpu.COMPILER_OPTIONS, {triton: True}):  # As in a user's own jit.
            compiled = compiler.compile_here(module, gpus.find("h100").target_config(), devices)
    except jax.errors.JaxRuntimeError as error:
        if "No supported config" not in str(error):  # A kernel that must be tuned on a GPU.
            raise
        compiled = compiler.compile_here(module, gpus.find("h100").target_config(), devices)
    count = sum(np.prod(leaf.shape) for leaf in jax.tree.leaves(gpt.GPT(config).shapes())) / devices
    return compiled.device_bytes / count, compiled.pinned_bytes / count, compiled.hlo


def test_a_clipped_step_takes_half_of_optaxs_memory_and_never_gathers_the_moments():
    (one, one_pinned), (four, four_pinned) = compile_steps({}, {"devices": 4})
    assert one <= 9.5 and four <= 18.5 and max(one_pinned, four_pinned) <= 12.5


@pytest.mark.parametrize(
    "wrappers",
    [
        pytest.param(["init inside", "MultiSteps"], marks=pytest.mark.slow),
        pytest.param(["scan", "apply_if_finite"], marks=pytest.mark.slow),
    ],
)
def test_the_moments_stay_on_the_host_inside_control_flow(wrappers):
    compile_steps(*({"layers": 1, "width": 256, "wrapper": name} for name in wrappers))


@pytest.mark.slow
def test_other_kinds_of_sharding_never_gather_the_moments():
    cases = ({"devices": 4, "sharding": name} for name in ("explicit", "shard_map"))
    for device, pinned in compile_steps(*cases):
        assert device <= 18.5 and pinned <= 12.5


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_matmul_precision", None)
    print(json.dumps([compile_step(**case) for case in json.loads(sys.argv[1])]))
