"""Which form of the update a program gets, and what the doctor says of it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxoffload
import problems
from jaxoffload import __main__, doctor
from jaxoffload.ffi import calls, lowering
from jaxoffload.fit import compiler
from support import assert_close

HAS_CUDA_HANDLER = jax.__version_info__ >= (0, 11)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("JAXOFFLOAD_PINNED", "1")
    yield
    lowering._cuda_failure.cache_clear()


def lowered_for_cuda():
    lowering._cuda_failure.cache_clear()
    optimizer, grads = jaxoffload.cpu_adam(), jnp.ones((3, 5))
    traced = jax.jit(optimizer.update).trace(grads, optimizer.init(grads))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def calls_the_kernel(module):
    return calls.TARGET in module or "CustomSPMDPartitioning" in module


def test_lowering_for_cuda_needs_no_gpu():
    if HAS_CUDA_HANDLER:
        assert calls_the_kernel(lowered_for_cuda())
    else:
        with pytest.warns(UserWarning, match=r"needs jax 0\.11"):
            assert not calls_the_kernel(lowered_for_cuda())


def test_the_plain_form_can_be_forced(monkeypatch):
    monkeypatch.setenv("JAXOFFLOAD_PLAIN", "1")
    with pytest.warns(UserWarning, match="JAXOFFLOAD_PLAIN=1"):
        assert not calls_the_kernel(lowered_for_cuda())


@pytest.mark.skipif(not HAS_CUDA_HANDLER, reason="jax 0.10 takes the plain form anyway")
def test_a_handler_that_computes_wrongly_is_not_used(monkeypatch):
    monkeypatch.setattr(lowering, "_gpus", lambda: jax.devices("cpu")[:1])
    assert calls_the_kernel(lowered_for_cuda())
    unchanged = lambda coefficients, grad, *moments, **_: [grad, *moments]
    monkeypatch.setitem(lowering.KERNEL_CALLS, "cpu", unchanged)
    with pytest.warns(UserWarning, match="failed its self-test.*differs from plain JAX"):
        assert not calls_the_kernel(lowered_for_cuda())


@pytest.mark.filterwarnings("ignore:jaxoffload. JAXOFFLOAD_PLAIN")
@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize(
    "name, options",
    [
        ("adam", {"nesterov": True, "eps_root": 1e-6}),
        ("lion", {"b1": 0.8, "weight_decay": 0.1}),
        ("adagrad", {}),
        ("adagrad", {"initial_accumulator_value": 0.0}),
    ],
)
def test_both_forms_of_every_optimizer_match_optax(name, options, plain, monkeypatch):
    monkeypatch.setenv("JAXOFFLOAD_PLAIN", plain)
    ours, theirs = getattr(jaxoffload, f"cpu_{name}"), getattr(optax, name)
    got, want = (
        problems.optax_loop(f(0.02, **options), problems.batches(5)) for f in (ours, theirs)
    )
    assert_close(got, want)


def test_doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "ELEMENTS", 1 << 16)
    assert __main__.main(["doctor", "--state-dir", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1][:6] for line in lines if line.startswith("state_")] == ["passed"] * 2
    assert [line.split()[-1] for line in lines if line.startswith("Self-test")] == ["passed"] * 4
    assert any(jaxoffload.kernel.isa() in line for line in lines)


def test_doctor_reports_a_wrong_result_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "ELEMENTS", 1000)
    monkeypatch.setattr(doctor, "cpu_adam", lambda rate, eps: jaxoffload.cpu_adam(rate))
    assert not doctor.examine()
    assert capsys.readouterr().out.count("FAILED: RuntimeError: the weights differ") == 5


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"gpu": "v100"}, ValueError, "gpu must be one of h100"),
        ({"transfer": "callback"}, ValueError, "cannot be planned"),
        ({"devices": 3, "mesh": {"data": 2}}, ValueError, "devices=3, but the mesh has 2"),
        ({}, ImportError, 'the "plan" extra'),
    ],
)
def test_plan_says_what_it_cannot_do(options, error, message, monkeypatch):
    monkeypatch.setattr(compiler, "PLUGINS", ("absent-plugin",))
    arguments = problems.loss, problems.weights(), jaxoffload.cpu_adam(), problems.batches(1)[0]
    with pytest.raises(error, match=message):
        jaxoffload.plan(*arguments, **options)
