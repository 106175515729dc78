"""The choice of a layout, the advice, and `python -m jaxoffload plan`."""

import json
import os

import jax
import pytest

import jaxoffload
import llm_models
import problems
from jaxoffload import __main__, llm
from jaxoffload.device import pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.finetune import advice, planning
from jaxoffload.finetune.choice import Job, choose
from jaxoffload.finetune.machine import Machine
from jaxoffload.finetune.settings import Settings
from jaxoffload.model.options import Options
from jaxoffload.planner import compiler, gpus, host
from support import run_code

GIB = 2**30
FRACTION = "XLA_CLIENT_MEM_FRACTION"
HEADLINE = ["--batch-size", "8", "--seq-len", "4096", "--gpu", "rtx4090"]


@pytest.fixture(autouse=True)
def default_pool(monkeypatch):
    monkeypatch.delenv(pool.SETTING, raising=False)


def job_8b(**flags):
    settings = Settings("8b", **flags)
    return Job(llm.describe(llm_models.LLAMA3_8B), settings, settings.rows, 4096)


def machine(gpu, host_gib, devices=1):
    return Machine(gpu, devices, gpus.find(gpu).memory_bytes, host_gib * GIB)


def plan(document, folder, capsys, *flags):
    (folder / "config.json").write_text(json.dumps(document))
    assert __main__.main(["plan", "--model", str(folder), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "size, expected",
    [("64GiB", 64 * GIB), ("64 gb", 64e9), ("1.5T", 1536 * GIB), ("4096", 4096), (5e9, 5e9)],
)
def test_sizes_are_read(size, expected):
    assert host.parse_bytes(size, "size") == expected


@pytest.mark.parametrize("size", ["", "GiB", "-1GiB", "1,5GiB", "64 bits", 0, True, float("nan")])
def test_a_bad_host_memory_is_refused(size):
    with pytest.raises(ValueError, match="host_memory must be"):
        jaxoffload.plan(problems.loss, {}, jaxoffload.cpu_adam(), host_memory=size)


@pytest.mark.parametrize(
    "gpu, host_gib, flags, expected",
    [
        ("h100", 512, {}, ("float32", "pinned", False, 1, 8)),
        ("rtx4090", 110, {}, ("bfloat16", "pinned", True, 1, 8)),
        ("rtx4090", 62, {}, ("int8", "direct", True, 1, 8)),
        ("rtx4090", 512, {"batch_size": 16}, ("float32", "pinned", True, 2, 8)),
        ("h100", 512, {"state_dtype": "int8", "accumulate": 3}, ("int8", "pinned", False, 3, 8)),
    ],
)
def test_the_choice_follows_the_memory_and_the_flags(gpu, host_gib, flags, expected):
    choice = choose(job_8b(**flags), machine(gpu, host_gib))
    assert choice.layout == ("bfloat16", *expected)
    assert choice.fits_device and choice.fits_host()
    assert (FRACTION in choice.environment) == (gpu == "rtx4090")
    assert (pool.SETTING in choice.environment) == (host_gib == 110)
    assert pool.SETTING not in os.environ


def test_a_resumed_run_keeps_its_layout_on_a_larger_machine():
    earlier = choose(job_8b(), machine("rtx4090", 62)).layout
    assert choose(job_8b(), machine("h100", 512), earlier).layout == earlier


def test_every_gpu_gets_as_many_rows():
    assert choose(job_8b(batch_size=6), machine("h100", 512, devices=4)).layout.rows == 8


@pytest.mark.parametrize(
    "host_gib, flags, expected",
    [
        (62, {"state_dtype": "float32"}, ["--state-dtype int8"]),
        (40, {}, ["--state-dir DIR"]),
        (20, {}, None),
    ],
)
def test_the_advice_is_the_smallest_change(host_gib, flags, expected):
    job, small = job_8b(**flags), machine("rtx4090", host_gib)
    assert not choose(job, small).fits_host()
    remedy = next(advice.remedies(job, small), None)
    assert (remedy and remedy.flags) == expected


def test_advised_rows_are_the_longest_that_fit():
    job, small = job_8b(batch_size=1)._replace(length=1 << 16), machine("rtx4090", 62)
    [flag] = next(advice.remedies(job, small)).flags
    length = int(flag.removeprefix("--seq-len "))
    choices = [choose(job._replace(length=n), small) for n in (length, length + 128)]
    assert [choice.fits_device and choice.fits_host() for choice in choices] == [True, False]


@pytest.mark.parametrize(
    "gib, expected",
    [(18, "With state_dtype='bfloat16' "), (13, "'int8'"), (10, "state_dir="), (5, "No change")],
)
def test_the_advice_for_a_host_is_counted(gib, expected):
    params = {"w": jax.ShapeDtypeStruct((1 << 15, 1 << 15), "float32")}
    blueprint = Blueprint(params, jaxoffload.cpu_adam(), Options(transfer="direct"))
    assert host.count(blueprint).total == pytest.approx(16 * GIB + pool.BASELINE_BYTES, rel=0.01)
    assert expected in host.advise(params, blueprint, 0, gib * GIB)


def test_plan_names_the_extra_that_it_needs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "PLUGINS", ("absent-plugin",))
    (tmp_path / "config.json").write_text(json.dumps(llm_models.LLAMA))
    assert __main__.main(["plan", "--model", str(tmp_path), "--json", "--data", "absent"]) == 1
    out, err = capsys.readouterr()
    assert not out and 'the "plan" extra' in err and "without --data" in err


@pytest.mark.compiler
@pytest.mark.slow
def test_the_headline(tmp_path, capsys):
    result = plan(llm_models.LLAMA3_8B, tmp_path, capsys, *HEADLINE, "--host-memory", "62GiB")
    assert result["fits"] and result["parameters"] == 8_030_261_248 and not result["disk_bytes"]
    assert result["device_bytes"] <= 18 * GIB
    assert 7 * result["parameters"] + pool.BASELINE_BYTES <= result["host_bytes"] <= 60 * GIB
    parts = [result[f"{part}_bytes"] for part in ("weight", "activation", "logit")]
    assert sum(parts) == result["device_bytes"] and min(parts) > 0
    assert result["attention"] == "blockwise"
    estimate = choose(job_8b(), machine("rtx4090", 62)).device_bytes
    assert result["device_bytes"] <= estimate <= 1.3 * result["device_bytes"]


@pytest.mark.compiler
@pytest.mark.slow
def test_the_headline_fits_40_gib_with_a_disk(tmp_path, capsys):
    flags = [*HEADLINE, "--host-memory", "40GiB", "--state-dir", str(tmp_path / "state")]
    result = plan(llm_models.LLAMA3_8B, tmp_path, capsys, *flags)
    assert result["fits"] and result["host_bytes"] <= 40 * GIB and result["disk_bytes"]
    assert result["device_bytes"] <= 18 * GIB and not (tmp_path / "state").exists()


@pytest.mark.compiler
@pytest.mark.slow
def test_the_advice_of_a_plan_is_compiled():
    report = planning.report(job_8b(gpu="rtx4090", stream_params=False, accumulate=1))
    assert not report.plan.fits and not report.as_json()["fits_device"]
    assert "It does not fit the GPU" in str(report) and "blockwise attention" in str(report)
    assert "fits is --stream-params: then each device needs 1" in str(report)


@pytest.mark.compiler
def test_host_memory_decides_whether_a_plan_fits():
    arguments = problems.loss, problems.weights(), jaxoffload.cpu_adam(), *problems.batches(1)
    result = jaxoffload.plan(*arguments, host_memory="1GiB", quiet=True)
    assert result.fits_device and not result.fits and "No change of options fits" in str(result)


@pytest.mark.slow
def test_jax_has_not_started_when_its_limits_are_set(tmp_path):
    """It runs as where there may be a GPU: another process looks at the devices and chooses."""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "data.txt").write_text("Some text.")
    model = llm.describe(llm_models.LLAMA)
    llm.export(tmp_path / "model", model, model.random_params(), llm_models.tokenizer())
    code = """
        import os, sys, jax
        from jaxoffload import __main__, llm

        def load(name):
            jax.config.update("jax_num_cpu_devices", 3)  # Only possible before JAX starts.
            sys.exit(jax.device_count() != 3)

        os.chdir(sys.argv[1])
        sys.path.append(sys.argv[1])
        jax.config.update("jax_platforms", "cpu,cpu")
        llm.load = load
        sys.exit(__main__.main("finetune --model model --data data.txt --output out".split()))
    """
    assert "1 x cpu" in run_code(code, tmp_path, JAX_PLATFORMS="cpu").stdout
