import gc
import os
import signal
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import simulator
from jaxoffload import _native, kernel

jax.config.update("jax_num_cpu_devices", 4)
# A shell starts a background job with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

# On a GPU, test processes share the card, round as the program says and repeat their results.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Without Triton's matrix products, a streamed and a resident step compile to the same arithmetic.
flags = [
    "--xla_gpu_exclude_nondeterministic_ops=true",
    "--xla_allow_excess_precision=false",
    "--xla_gpu_enable_triton_gemm=false",
]
if not (Path("/dev/nvidiactl").exists() or simulator.is_present()):
    # Most of the time is LLVM's, for programs that hardly run.
    flags += ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    flags.append("--xla_cpu_parallel_codegen_split_count=1")
    if jax.__version_info__ < (0, 11):  # The old emitters take half the time. CI runs both kinds.
        flags.append("--xla_cpu_use_fusion_emitters=false")
# Workers inherit the variable, so the flags that were given are kept apart. They win.
GIVEN_FLAGS = os.environ.setdefault("JAXOFFLOAD_TEST_XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
os.environ["XLA_FLAGS"] = " ".join([*flags, GIVEN_FLAGS]).strip()
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")

# Many tests compile the same small programs. Workers and child processes share them too.
if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
    compiled = tempfile.TemporaryDirectory(prefix="jaxoffload-compiled-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", compiled.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that the libraries hold.


@pytest.fixture(autouse=True)
def compiler_flags(request, monkeypatch):
    """The flags above change a step's memory, so the GPU compiler runs with users' defaults."""
    if request.node.get_closest_marker("compiler"):
        jax.devices()  # This process reads them once, here at the latest.
        monkeypatch.setenv("XLA_FLAGS", GIVEN_FLAGS)


@pytest.fixture(autouse=True)
def suitable_devices(request):
    """Skips a test that needs other devices. On the simulated card, no test may break a rule."""
    marked = request.node.get_closest_marker
    if marked("simulated") and not simulator.is_present():
        pytest.skip("it needs the simulated card: make test-card")
    if (mark := marked("devices")) and jax.device_count() < mark.args[0]:
        pytest.skip(f"it needs {mark.args[0]} devices")
    if (mark := marked("cpu_backend")) and jax.default_backend() != "cpu":
        pytest.skip(mark.args[0])
    if not simulator.is_present():
        yield
        return
    with simulator.counting("refusals") as counted:
        yield
    assert counted["refusals"] == 0, "the driver refused a call"


@pytest.fixture(params=["plain", "pinned"])
def placement(request, monkeypatch):
    """Runs a test as on the CPU backend, and again with the placement that a GPU gets."""
    monkeypatch.setenv("JAXOFFLOAD_PINNED", str(int(request.param == "pinned")))
    return request.param


@pytest.fixture(params=_native.supported_isas())
def isa(request):
    before = kernel.isa()
    _native.select_isa(request.param)
    yield request.param
    _native.select_isa(before)
