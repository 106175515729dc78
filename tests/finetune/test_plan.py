"""The choice of a layout, the advice, and `python -m jaxoffload plan`."""

import json
import math
import os
import re

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffload
import llm_models
import problems
from command import run
from compilers import follow_the_estimate
from jaxoffload import __main__, _host, llm
from jaxoffload._compat import xla_gpu
from jaxoffload.device.launch import Needs
from jaxoffload.engine import pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.budget import Budget
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import estimate, forecast, here
from jaxoffload.finetune.sizing.here import decide
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.sizing.pace import DiskTime
from jaxoffload.fit import advice, compiler, dry_run, gpus, machine
from jaxoffload.fit.layouts import STATE_DTYPES, Layout
from jaxoffload.fit.search import Search
from jaxoffload.spec.options import Options
from support import run_code

GIB = 2**30
FRACTION = "XLA_CLIENT_MEM_FRACTION"
RTX_4090 = gpus.find("rtx4090").memory_bytes


@pytest.fixture(autouse=True)
def default_pools(monkeypatch):
    for name in (pool.SETTING, *machine.FRACTION_SETTINGS):
        monkeypatch.delenv(name, raising=False)


def job_8b(length=4096, **flags):
    flags = Settings("8b", **flags)
    return Job(llm.describe(llm_models.LLAMA3_8B), flags, flags.rows, length)


def tiny_job(**flags):
    return Job(llm.describe(llm_models.LLAMA), Settings("tiny", batch_size=4, **flags), 4, 16)


def chooser(gpu, host_gib, devices=1):
    return Search(machine.Machine(gpu, devices, gpus.find(gpu).memory, int(host_gib * GIB)))


@pytest.fixture
def card(monkeypatch):
    """An RTX 4090 with so much `free`, whose compiler needs `ratio` times the estimate."""
    card = follow_the_estimate(monkeypatch, 0.85)
    card.free = RTX_4090 - GIB // 2

    def look(host_bytes, fraction):
        memory = gpus.GpuMemory(RTX_4090, card.free, fraction)
        return machine.Machine("RTX 4090", 1, memory, host_bytes)

    monkeypatch.setattr(machine, "look", look)
    monkeypatch.setattr(machine, "host_bytes", lambda: 1024 * GIB)
    monkeypatch.setattr(machine, "process_bytes", lambda **_: GIB)
    monkeypatch.setattr(machine, "before_jax_starts", lambda function, *args: function(*args))
    return card


@pytest.fixture
def cpu(monkeypatch):
    """This machine, as one without a GPU."""
    monkeypatch.setattr(machine, "look", lambda size, _: machine.Machine("cpu", 1, None, size))
    monkeypatch.setattr(machine, "process_bytes", lambda **_: GIB)
    monkeypatch.setattr(machine, "before_jax_starts", lambda function, *args: function(*args))


@pytest.mark.parametrize(
    "size, expected",
    [("64GiB", 64 * GIB), ("64 gb", 64e9), ("1.5T", 1536 * GIB), ("4096", 4096), (5e9, 5e9)],
)
def test_sizes_are_read(size, expected):
    assert _host.parse_bytes(size, "size") == expected


@pytest.mark.parametrize("size", ["", "GiB", "-1GiB", "1,5GiB", "64 bits", 0, True, float("nan")])
def test_a_bad_host_memory_is_refused(size):
    with pytest.raises(ValueError, match="host_memory must be"):
        jaxoffload.plan(problems.loss, {}, jaxoffload.cpu_adam(), host_memory=size)


@pytest.mark.parametrize(
    "gpu, host_gib, flags, expected",
    [
        ("rtx4090", 512, {}, ("float32", "direct", True, 1, 8)),
        ("rtx4090", 110, {}, ("bfloat16", "direct", True, 1, 8)),
        ("rtx4090", 512, {"transfer": "pinned"}, ("float32", "pinned", True, 1, 8)),
        ("rtx4090", 62, {}, ("int8", "direct", True, 1, 8)),
        ("rtx4090", 512, {"batch_size": 16}, ("float32", "direct", True, 2, 8)),
        (
            "rtx4090",
            512,
            {"batch_size": 16, "accumulate": 1},
            ("float32", "direct", True, 1, 16, True),
        ),
        ("rtx4090", 62, {"batch_size": 16}, ("int8", "direct", True, 2, 8)),
        # Streaming hides the update. That is worth its cost even if the weights would fit.
        ("rtx4090", 62, {"length": 1024}, ("int8", "direct", True, 1, 8)),
        ("rtx4090", 62, {"length": 128}, ("int8", "direct", True, 1, 8)),
        ("rtx5090", 62, {"length": 2048}, ("int8", "direct", True, 1, 8)),
        ("h200", 512, {"batch_size": 56}, ("float32", "direct", True, 1, 56)),
        ("h200", 512, {"transfer": "pinned"}, ("float32", "pinned", False, 1, 8)),
    ],
)
def test_the_choice_follows_the_memory_the_speed_and_the_flags(gpu, host_gib, flags, expected):
    choice = chooser(gpu, host_gib).choose(job_8b(**flags))
    assert choice.layout == Layout("bfloat16", *expected) and choice.fits()
    assert list(choice.environment) == [FRACTION]


def test_the_pinned_pool_is_limited_only_where_its_default_does_not_do(card):
    job = lambda size, **flags: job_8b(1024, host_memory=size, transfer="pinned", **flags)
    ample = decide(job(512 * GIB), 0, None)
    tight = decide(job(ample.host.total + GIB), 0, None)
    assert pool.SETTING not in ample.environment and pool.SETTING in tight.environment
    assert tight.layout == ample.layout and tight.host.total < ample.host.total
    assert pool.SETTING not in os.environ
    wide = chooser("h200", 512).choose(job(None, dtype="float32"))
    assert int(wide.environment[pool.SETTING]) > pool.DEFAULT_GIB


@pytest.mark.parametrize(
    "kind, name",
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070tisuper"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx4060ti-16gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("rtx4080-like", "rtx4080"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA L40S", None),
        ("cpu", None),
    ],
)
def test_a_card_is_known_by_its_drivers_name(kind, name):
    assert gpus.identify(kind) == gpus.GPUS.get(name)


def test_the_pace_follows_the_card_and_names_its_limit():
    job, packed = job_8b(), Layout("bfloat16", "int8", "direct", True, 1, 8)
    pace = lambda job, gpu, *disk: job.pace(packed, chooser(gpu, 62).machine, *disk)
    ours, older = pace(job, "rtx4090"), pace(job, "rtx3090")
    assert ours.limit == "card" and 2 < older.seconds / ours.seconds < 165 / 71
    # As `benchmarks.step_cost` counts them on the simulated card.
    assert ours.busy["card"] == pytest.approx(32768 / 2250, rel=0.03)
    assert pace(job._replace(example=700), "rtx4090").busy["card"] == pytest.approx(
        32768 / 2460, rel=0.03
    )
    assert pace(job._replace(length=16), "rtx4090").limit == "host"
    assert pace(job._replace(length=16), "rtx4060ti-16gb").limit == "link"
    from_a_disk = pace(job, "rtx4090", DiskTime(updating=30, passes=5))
    assert from_a_disk.limit == "disk" and 35 < from_a_disk.seconds < 30 + ours.seconds


@pytest.mark.compiler
def test_a_card_without_a_name_is_described_by_its_memory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(llm_models.LLAMA))
    roomy, tight = (
        run("plan", model=tmp_path, gpu_memory=x, steps=7).out for x in ("10GiB", "1GiB")
    )
    assert re.match(r"It fits the GPU.\nModelled: [\d,]+ tokens a second, .* for 7 of them", roomy)
    assert "1 x rtx4090-like (10 GiB)" in roomy and tight.startswith("It does not fit the GPU")


def test_every_gpu_gets_as_many_rows():
    assert chooser("h100", 512, devices=4).choose(job_8b(batch_size=6)).layout.rows == 8


@settings(max_examples=8)
@given(st.floats(58, 150), st.sampled_from([8, 16]))
def test_a_grade_of_state_is_given_up_only_if_it_leaves_under_2_gib(host_gib, rows):
    choice = chooser("rtx4090", host_gib).choose(job_8b(batch_size=rows))
    smaller = chooser("rtx4090", host_gib - 2)
    fitting = (
        grade
        for grade in STATE_DTYPES
        if smaller.choose(job_8b(batch_size=rows, state_dtype=grade)).fits()
    )
    assert choice.fits() and choice.layout.state_dtype == next(fitting, "int8")


def test_exact_state_is_not_given_up_for_a_few_kilobytes(cpu):
    ample = decide(tiny_job(host_memory=64 * GIB), 0, None)
    assert ample.layout == Layout("float32", "float32", "pinned", False, 1, 4)
    for size in (3 * GIB, ample.host.total + 2 * GIB - 1, ample.host.total + (1 << 20)):
        assert decide(tiny_job(host_memory=size), 0, None).layout == ample.layout


def test_a_resumed_run_keeps_its_layout_on_a_larger_machine():
    earlier = chooser("rtx4090", 62).choose(job_8b(batch_size=16)).layout
    assert chooser("h100", 512).choose(job_8b(batch_size=16), earlier).layout == earlier


def test_only_a_flag_lowers_the_precision_of_a_resumed_run(card):
    earlier = chooser("h100", 512).choose(job_8b(stream_params=False)).layout
    moved = decide(job_8b(host_memory=140 * GIB), 0, earlier)
    assert moved.layout.stream_params and moved.layout.state_dtype == "float32"
    assert f"The checkpoint has {earlier}" in here.describe(moved, earlier)
    exact = earlier._replace(dtype="float32")
    assert decide(job_8b(host_memory=512 * GIB), 0, exact).layout.dtype == "float32"

    with pytest.raises(llm.InputError, match=r"its float32 state .* is --state-dtype bfloat16:"):
        decide(job_8b(host_memory=110 * GIB), 0, earlier)
    lowered = decide(job_8b(host_memory=110 * GIB, state_dtype="bfloat16"), 0, earlier)
    assert lowered.layout.state_dtype == "bfloat16"


def test_a_resumed_run_is_not_told_to_change_its_recipe():
    job, small = job_8b(1 << 18, batch_size=1), chooser("rtx4090", 62)
    assert "--seq-len" in advice.advise(small, job)
    assert "No change" in advice.advise(small, job, chooser("h200", 62).choose(job).layout)


@pytest.mark.parametrize("length", [512, 4096])
@pytest.mark.parametrize("taken_gib", [0.5, 2.5, 5.5, 12])
def test_the_pool_and_the_rings_fit_what_is_free_on_the_card(card, taken_gib, length):
    card.free = RTX_4090 - int(taken_gib * GIB)
    choice = decide(job_8b(length, host_memory=62 * GIB), 0, None)
    asked = float(choice.environment[FRACTION]) * RTX_4090
    assert choice.pool_bytes == card.compiled[-1] and len(card.compiled) <= 2
    assert choice.pool_bytes <= asked <= 1.1 * choice.pool_bytes + 1.01 * GIB
    assert choice.ring_bytes == GIB and asked + GIB <= card.free - 0.99 * GIB


def test_the_compiler_has_the_last_word(card):
    job = job_8b(host_memory=62 * GIB)
    card.free = 15 * GIB  # Too little by the estimate.
    assert decide(job, 0, None).layout.accumulate == 1
    card.free, card.ratio, card.compiled = 18 * GIB, 1.3, []
    choice = decide(job, 0, None)
    assert choice.layout.accumulate == 2 and choice.fits() and len(card.compiled) == 2


def test_a_resumed_run_leaves_its_layout_only_if_the_compiler_says_so(card):
    job = job_8b(host_memory=62 * GIB)
    earlier = decide(job, 0, None).layout
    card.free, card.ratio = 11 * GIB, 0.5  # Far too little by the estimate.
    assert not decide(job, 0, None).layout.continues(earlier)
    assert decide(job, 0, earlier).layout == earlier


def test_a_card_that_is_too_full_is_refused(card):
    card.free = 4 * GIB
    with pytest.raises(llm.InputError, match=r"GPU, which has 4\.0 GiB free of 23\.6 GiB"):
        decide(job_8b(host_memory=59 * GIB), 0, None)


def test_the_estimate_decides_if_the_step_cannot_be_compiled_ahead(card, monkeypatch, capsys):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: no kernel")

    monkeypatch.setattr(dry_run, "compile_step", fail)
    assert "about 15.1 GiB" in here.describe(decide(job_8b(host_memory=62 * GIB), 0, None))
    assert "no kernel" in capsys.readouterr().err


def test_the_users_own_fraction_is_kept_and_must_leave_space_for_the_rings(card, monkeypatch):
    monkeypatch.setenv(FRACTION, "0.95")
    choice = decide(job_8b(host_memory=512 * GIB), 0, None)
    assert FRACTION not in choice.environment and choice.layout.transfer == "pinned"
    with pytest.raises(llm.InputError, match=f"{FRACTION} gives JAX 95%"):
        decide(job_8b(host_memory=512 * GIB, transfer="direct", stream_params=True), 0, None)
    monkeypatch.setenv(FRACTION, "most")
    with pytest.raises(llm.InputError, match=f"{FRACTION} must be a positive number"):
        decide(job_8b(), 0, None)


@pytest.mark.slow
def test_the_step_compiles_from_shapes_for_the_devices_that_are_here():
    job = tiny_job(transfer="direct")
    found = machine.Machine("here", jax.local_device_count(), None, None)
    choice = Search(found, compiles=True).choose(job)
    assert choice.is_compiled and 4 * estimate.parameters(job.model) < choice.pool_bytes < 1 << 24


@pytest.mark.parametrize("kernel", ["6.8.0-generic", "6.6.87.2-microsoft-standard-WSL2"])
@pytest.mark.cpu_backend("a GPU's count has the baseline of CUDA too")
def test_the_hosts_refusal_says_how_much_to_free(kernel, cpu, tmp_path, monkeypatch):
    (tmp_path / "proc/sys/kernel").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/osrelease").write_text(kernel)
    monkeypatch.setattr(_host, "ROOT", tmp_path)
    params = {"w": jax.ShapeDtypeStruct((1 << 15, 1 << 15), "float32")}
    blueprint = Blueprint(params, jaxoffload.cpu_adam(), Options())

    def make_available(gib):
        (tmp_path / "proc/meminfo").write_text(f"MemAvailable: {int(gib * 2**20)} kB")

    for start in (lambda: decide(job_8b(), 0, None), lambda: Budget(blueprint).require(1)):
        make_available(10.07)
        with pytest.raises((llm.InputError, MemoryError)) as refusal:
            start()
        assert (".wslconfig" in str(refusal.value)) == ("WSL2" in kernel)
        missing = float(re.search(r"Free (\S+) GiB more", str(refusal.value))[1])
        make_available(10.07 + missing)
        start()
        make_available(10.07 + missing - 0.1)
        with pytest.raises((llm.InputError, MemoryError), match="of host memory"):
            start()


@pytest.mark.parametrize(
    "host_gib, flags, expected",
    [
        (62, {"state_dtype": "float32"}, "is --state-dtype int8:"),
        (110, {"state_dtype": "float32"}, "is --state-dtype bfloat16:"),
        (62, {"transfer": "pinned", "stream_params": False}, "is --transfer direct:"),
        (40, {}, "is --state-dir DIR:"),
        (20, {}, "is --state-dir DIR:"),
        (5, {}, "No change"),
    ],
)
def test_the_suggestion_is_the_smallest_change(host_gib, flags, expected):
    job, small = job_8b(**flags), chooser("rtx4090", host_gib)
    assert not small.choose(job).fits() and expected in advice.advise(small, job)


def test_suggested_rows_are_the_longest_that_fit():
    job, small = job_8b(1 << 19, batch_size=1), chooser("rtx4090", 512)
    length = int(re.search(r"is --seq-len (\d+):", advice.advise(small, job))[1])
    choices = [small.choose(job._replace(length=n)) for n in (length, length + 128)]
    assert [choice.fits() for choice in choices] == [True, False]


@pytest.mark.parametrize(
    "gib, transfer, expected",
    [
        (18, "direct", "is state_dtype='bfloat16':"),
        (13, "direct", "is state_dtype='int8':"),
        (10, "direct", "is state_dir='DIRECTORY':"),
        (5, "direct", "No change"),
        (24, "pinned", f"is {pool.SETTING}=7:"),
    ],
)
def test_plan_suggests_options_for_the_host(gib, transfer, expected, monkeypatch):
    step = dry_run.CompiledStep(GIB, Needs())
    monkeypatch.setattr(dry_run, "compile_step", lambda *_: step)
    params = {"w": jax.ShapeDtypeStruct((1 << 15, 1025 << 5), "float32")}
    options = {"transfer": transfer, "host_memory": gib * GIB, "quiet": True}
    result = jaxoffload.plan(problems.loss, params, jaxoffload.cpu_adam(), **options)
    arrays = result.host_bytes - result.pool_slack_bytes - pool.BASELINE_BYTES
    assert arrays == pytest.approx(16 * GIB, rel=0.01) and expected in result.host_advice


def test_plan_names_the_extra_that_it_needs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "PLUGINS", ("absent-plugin",))
    (tmp_path / "config.json").write_text(json.dumps(llm_models.LLAMA))
    assert __main__.main(["plan", "--model", str(tmp_path), "--json", "--data", "absent"]) == 1
    out, err = capsys.readouterr()
    assert not out and 'the "plan" extra' in err and "without --data" in err


@pytest.mark.compiler
@pytest.mark.slow
def test_the_headline():
    report = forecast.forecast(job_8b(gpu="rtx4090", host_memory=62 * GIB))
    result = json.loads(json.dumps(report.as_json()))
    assert result["fits"] and result["parameters"] == 8_030_261_248 and not result["disk_bytes"]
    assert result["device_bytes"] <= 18 * GIB and result["attention"] == "fused"
    assert 2000 < result["tokens_per_second"] < 2300 and result["limit"] == "card"
    assert 7 * result["parameters"] + pool.BASELINE_BYTES <= result["host_bytes"] <= 60 * GIB

    # Each part is held to the buffers in the compiled program.
    hlo = report.plan.hlo
    fetches = re.findall(r"bf16\[([\d,]+)\].* custom-call\(.*\"jaxoffload_fetch\"", hlo)
    fetched = [2 * math.prod(map(int, shape.split(","))) for shape in fetches]
    # A layer in each direction, and a table at each end, of which one is live at a time.
    assert result["weight_bytes"] == pytest.approx(sum(fetched) - max(fetched), 1e-4)
    assert "32768,128256" not in hlo and "8,4096,128256" not in hlo
    [chunk] = set(re.findall(r"bf16\[62,(\d+),4096\]", hlo))  # The head, in whole chunks.
    assert result["logit_bytes"] == (4 + 2) * 32768 * int(chunk) and f"[32768,{chunk}]" in hlo
    [layers] = set(re.findall(r"bf16\[(\d\d),8,4096,4096\]", hlo))
    inputs = int(layers) * 8 * 4096 * 4096 * 2  # That backward recomputes each layer from.
    assert inputs + GIB < result["activation_bytes"] < 2 * inputs
    estimated = chooser("rtx4090", 62).choose(report.job).device_bytes
    assert result["device_bytes"] <= estimated <= 1.3 * result["device_bytes"]


@pytest.mark.compiler
@pytest.mark.slow
def test_the_suggestion_of_a_plan_is_compiled(tmp_path):
    """It is also the headline in 40 GiB, with a disk."""
    flags = {"stream_params": False, "accumulate": 1, "state_dir": tmp_path / "state"}
    flags["offload_activations"] = False
    report = forecast.forecast(job_8b(gpu="rtx4090", host_memory=40 * GIB, **flags))
    assert not report.plan.fits and not report.as_json()["fits_device"]
    assert str(report).startswith("It does not fit the GPU") and "fused attention" in str(report)
    needs = r"fits is --stream-params: then each device needs (\S+) GiB and the host (\S+) GiB"
    device, host = map(float, re.search(needs, str(report)).groups())
    assert device <= 18 and host <= 40 and not (tmp_path / "state").exists()


@pytest.mark.compiler
@pytest.mark.parametrize(
    "gpu", ["l4", *(pytest.param(x, marks=pytest.mark.slow) for x in ("rtx3090", "a10"))]
)
def test_the_command_plans_with_the_trainers_options(gpu, tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(llm_models.LLAMA))
    steps, compile_step = [], dry_run.compile_step
    monkeypatch.setattr(
        dry_run, "compile_step", lambda *x: steps.append(compile_step(*x)) or steps[0]
    )
    assert __main__.main(["plan", "--model", str(tmp_path), "--json", "--gpu", gpu]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["fits"] and result["gpu"] == gpu and FRACTION in result["environment"]
    assert "__cublas" in steps[0].hlo and not re.search("__triton.*gemm", steps[0].hlo)
    assert (
        xla_gpu.jit_for("gpu").keywords["compiler_options"]["xla_gpu_enable_triton_gemm"] is False
    )


@pytest.mark.compiler
def test_host_memory_decides_whether_a_plan_fits():
    arguments = problems.loss, problems.weights(), jaxoffload.cpu_adam(), *problems.batches(1)
    result = jaxoffload.plan(*arguments, host_memory="1GiB", quiet=True)
    assert result.fits_device and not result.fits and "No change of settings" in str(result)


@pytest.mark.slow
def test_jax_has_not_started_when_its_limits_are_set(tmp_path):
    """It runs as where there may be a GPU: another process looks at the devices and chooses."""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "data.txt").write_text("Some text.")
    model = llm.describe(llm_models.LLAMA)
    llm.export(tmp_path / "model", model, model.random_params(), llm_models.tokenizer())
    code = """
        import os, sys, jax
        from jaxoffload import __main__
        from jaxoffload.finetune import commands

        def set_limits(limits):
            jax.config.update("jax_num_cpu_devices", 3)  # Only possible before JAX starts.
            sys.exit(jax.device_count() != 3)

        os.chdir(sys.argv[1])
        sys.path.append(sys.argv[1])
        jax.config.update("jax_platforms", "cpu,cpu")
        os.environ.update = set_limits
        sys.exit(__main__.main("finetune --model model --data data.txt --output out".split()))
    """
    assert "1 x cpu" in run_code(code, tmp_path, JAX_PLATFORMS="cpu").stdout
