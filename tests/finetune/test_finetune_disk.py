"""`finetune` and `plan` with a disk: what they choose, check and print, and a run from the disk."""

import errno
import json
import re
import shutil
import signal

import huggingface_hub
import jax
import pytest

import chat_models
import llm_models
from chat_models import chat, jsonl
from command import metrics, run, terminated_after, weights
from compilers import follow_the_estimate
from jaxoffload import _host, llm
from jaxoffload.engine import budget, memory, pool
from jaxoffload.finetune import settings
from jaxoffload.finetune.running.output import Output
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import drives, estimate, here
from jaxoffload.finetune.sizing.here import decide, describe
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.fit import gpus, machine
from jaxoffload.fit.advice import advise
from jaxoffload.fit.layouts import Layout
from jaxoffload.fit.search import Search
from jaxoffload.llm.hub.source import Source
from jaxoffload.state.disk import DiskStore
from jaxoffload.state.stores import Tier
from support import assert_same_bits

GIB = 2**30
LLAMA3_8B = llm_models.LLAMA3_8B | {"dtype": "bfloat16"}
LLAMA3_70B = LLAMA3_8B | {"num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA3_70B |= {"hidden_size": 8192, "intermediate_size": 28672}
QWEN3_32B = LLAMA3_70B | {"model_type": "qwen3", "num_hidden_layers": 64, "head_dim": 128}
QWEN3_32B |= {"hidden_size": 5120, "intermediate_size": 25600, "vocab_size": 151936}
QWEN35_9B = {"model_type": "qwen3_5_text"}  # Its defaults are those of that size.
PACKED = Layout("bfloat16", "int8", "direct", True, 1, 8)


@pytest.fixture(autouse=True)
def default_pools(monkeypatch):
    for name in (pool.SETTING, *machine.FRACTION_SETTINGS):
        monkeypatch.delenv(name, raising=False)


def job_of(document, rows=8, length=4096, state_dir="absent/state", **flags):
    flags = Settings("", batch_size=rows, state_dir=state_dir, **flags)
    return Job(llm.describe(document), flags, rows, length)


def on_rtx_4090(host_gib=62, **options):
    card = machine.Machine("rtx4090", 1, gpus.find("rtx4090").memory, int(host_gib * GIB))
    return Search(card, **options)


@pytest.fixture
def compiled(monkeypatch):
    return follow_the_estimate(monkeypatch).compiled


@pytest.mark.parametrize(
    "document, rows, length, billions, most_moved, most_written",
    [
        (QWEN35_9B, 8, 4096, 9.0, 3, 1.5),
        (QWEN3_32B, 16, 4096, 32.8, 18, 7),
        (LLAMA3_70B, 8, 4096, 70.6, 18, 7),
        (LLAMA3_8B, 1, 131072, 8.0, 18, 7),
    ],
    ids=["9b", "32b", "70b", "long"],
)
@pytest.mark.compiler
@pytest.mark.slow
def test_large_jobs_fit_24_gb(document, rows, length, billions, most_moved, most_written, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(document))
    flags = {"gpu": "rtx4090", "host_memory": "62GiB", "batch_size": rows, "seq_len": length}
    result = json.loads(run("plan", "--json", model=tmp_path, state_dir=tmp_path, **flags).out)
    size, written = result["parameters"], result["disk_written_bytes"]
    assert round(size / 1e9, 1) == billions
    assert (
        result["fits"] and result["device_bytes"] <= 21 * GIB and result["host_bytes"] <= 62 * GIB
    )
    assert tuple(result[name] for name in Layout._fields[:5]) == PACKED[:5]
    assert 0 < written <= most_written * size
    assert result["disk_read_bytes"] + written <= most_moved * size


def test_the_search_for_a_large_job_takes_at_most_two_compilations(compiled):
    choice = on_rtx_4090(compiles=True).choose(job_of(LLAMA3_70B))
    assert choice.fits() and choice.budget == 62 * GIB and len(compiled) <= 2
    assert "int8 state is lossy" in describe(choice)


@pytest.mark.parametrize("host_gib", [62, 110, 140, 512])
def test_a_job_that_fits_ram_is_not_changed_by_a_disk(host_gib):
    here = on_rtx_4090(host_gib)
    choice, plain = here.choose(job_of(LLAMA3_8B)), here.choose(job_of(LLAMA3_8B, state_dir=None))
    assert choice.layout == plain.layout and not choice.host.footprint.disk
    assert choice.budget == host_gib * GIB and plain.budget is None
    assert ("lossy" in describe(choice)) == (host_gib < 140)


def test_the_buffers_for_a_disk_do_not_cost_exact_state():
    exact = on_rtx_4090(512).choose(job_of(LLAMA3_8B, state_dir=None))
    choice = on_rtx_4090((exact.host.total + 4096) / GIB).choose(job_of(LLAMA3_8B))
    assert choice.layout == exact.layout and choice.fits() and not choice.traffic


def test_a_model_that_misses_by_3_gib_writes_3_gib():
    needed = on_rtx_4090().choose(job_of(LLAMA3_8B)).host.total
    choice = on_rtx_4090(needed / GIB - 3).choose(job_of(LLAMA3_8B))
    assert choice.layout == PACKED
    assert choice.host.footprint[2:5] == pytest.approx([3 * GIB] * 3, rel=1e-6)


def test_a_job_on_the_disk_is_told_what_a_larger_batch_would_gain():
    def said(document, rows):
        job = job_of(document, rows)
        return here.describe_larger_batch(job, on_rtx_4090().choose(job), None)

    (line,) = said(LLAMA3_70B, 2)
    speed, wear = map(float, re.findall(r"(\d\.\d+) times", line))
    assert "--batch-size 4" in line and 1.7 < speed < 2 and 0.5 <= wear < 0.55
    assert said(LLAMA3_8B, 8) == []


def test_each_batch_of_an_update_sweeps_the_disk():
    """With all on it: weights read twice, and a gradient that is read and written."""
    job, small = job_of(LLAMA3_70B, length=128), on_rtx_4090(8)
    one, four = (small.weigh(job, PACKED._replace(accumulate=n)).traffic for n in (1, 4))
    assert (four - one) / estimate.parameters(job.model) == pytest.approx(3 * 8, rel=0.02)
    assert small.choose(job).layout == PACKED


def test_the_flags_and_a_resumed_run_keep_their_precision_on_a_disk():
    here, job = on_rtx_4090(), job_of(LLAMA3_8B)
    exact = here.choose(job.changed({"state_dtype": "float32"}))
    assert exact.layout.state_dtype == "float32" and exact.fits() and exact.traffic
    earlier = exact.layout._replace(accumulate=2, rows=4)
    assert here.choose(job, earlier).layout == earlier


def test_a_resumed_run_changes_its_offloading_silently():
    earlier = PACKED._replace(offload_activations=True)
    choice = on_rtx_4090().choose(job_of(LLAMA3_8B), earlier)
    assert choice.layout == PACKED and choice.layout.continues(earlier)
    assert Layout(**{x: getattr(PACKED, x) for x in Layout._fields[:6]}) == PACKED, "as stored"


def test_offloading_needs_no_disk_and_is_suggested():
    job, large = job_of(LLAMA3_8B, 1, 131072, state_dir=None), on_rtx_4090(256)
    assert large.choose(job).layout.offload_activations and large.choose(job).fits()
    assert "is --offload-activations:" in advise(large, job.changed({"offload_activations": False}))
    assert "is --state-dir DIR:" in advise(on_rtx_4090(), job)
    with pytest.raises(llm.InputError, match="--offload-activations needs --transfer direct"):
        large.choose(job.changed({"offload_activations": True, "transfer": "pinned"}))


def test_offloading_is_a_flag_and_a_key(tmp_path):
    (tmp_path / "run.yaml").write_text("model: m\noffload_activations: true")
    parse = lambda *x: settings.parse([f"--config={tmp_path}/run.yaml", *x], True)
    assert parse().offload_activations is True
    assert parse("--no-offload-activations").offload_activations is False


@pytest.mark.parametrize("given_gib, expected_gib", [(None, 48), (40, 40), (100, 48)])
def test_the_budget_is_never_more_than_is_free(given_gib, expected_gib, compiled, monkeypatch):
    monkeypatch.setattr(machine, "host_bytes", lambda: 50 * GIB)
    monkeypatch.setattr(machine, "look", lambda size, _: on_rtx_4090(size / GIB).machine)
    monkeypatch.setattr(machine, "before_jax_starts", lambda function, *args: function(*args))
    choice = decide(job_of(LLAMA3_8B, host_memory=given_gib and given_gib * GIB), 0, None)
    assert choice.budget == expected_gib * GIB


def test_the_cpu_backend_gives_up_only_what_it_must():
    job = job_of(LLAMA3_8B, 1, 128)
    choose = lambda gib: Search(machine.Machine("cpu", 1, None, gib * GIB, GIB)).choose(job)
    assert choose(512).layout == Layout("float32", "float32", "pinned", False, 1, 1)
    assert choose(140).layout.state_dtype == "float32" and not choose(140).traffic
    assert choose(8).layout == PACKED._replace(rows=1) and choose(8).fits()
    roomy, diskless = (
        machine.Machine("cpu", 1, None, 512 * GIB, GIB),
        job_of(LLAMA3_8B, 1, 128, None),
    )
    assert Search(roomy).choose(diskless, choose(8).layout).layout == choose(8).layout


def test_large_checkpoints_are_saved_less_often():
    minutes = lambda document, **flags: drives.save_minutes(job_of(document, **flags), PACKED)
    assert (minutes(LLAMA3_8B), minutes(LLAMA3_70B)) == (30, 118)
    assert minutes(LLAMA3_70B, save_minutes=0) == 0


def test_the_time_and_the_wear_are_told():
    job = job_of(LLAMA3_70B)
    choice, size = on_rtx_4090().choose(job), estimate.parameters(job.model)
    own, rates = choice.host.footprint, drives.Rates(6e9, 3e9)
    text = " ".join(drives.describe(job, choice, drives.needs(job, choice), rates, 100))
    seconds = own.read / 6e9 + own.written / 3e9
    assert f"takes {seconds:.1f} s" in text and 118 * 60 / 34 < seconds < 118 * 60 / 24
    saves = int(re.search(r"(\d+) x 394.2 GiB of checkpoints", text)[1])
    terabytes = (own.disk + 100 * own.written + saves * 6 * size + 2 * size) / 1e12
    assert saves == 4 and f"at least {terabytes:.1f} TB" in text
    assert f"{terabytes / 6:.1f}% of the 600 TB" in text


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Has the small files of a model of two shards, each of 1 MB."""
    (folder := tmp_path / "cache" / ("a" * 40)).mkdir(parents=True)
    (folder / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 2000000}}')

    def download(name, allow_patterns, **_):
        assert not any(x.endswith(".safetensors") for x in allow_patterns), "too early"
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder


def test_all_that_shares_a_disk_is_added_up(hub, tmp_path, monkeypatch):
    folders = {"state_dir": tmp_path / "nvme/state", "output": tmp_path / "new/out"}
    (tmp_path / "nvme").mkdir()
    job, free = job_of(LLAMA3_70B, **folders), {}
    choice, size = on_rtx_4090().choose(job), estimate.parameters(job.model)
    state, usage = choice.host.footprint.disk, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda x: usage._replace(free=free[x.name]))
    require = lambda **known: drives.require(drives.needs(job, choice, Source("a/b"), **known))

    # The export comes when the state and the older checkpoint are gone.
    free["nvme"] = state + (2 * 6 + 2) * size
    require()
    free["nvme"] -= 1
    parts = "for --state-dir, .* for two checkpoints of .* for the model's files, .* for the export"
    with pytest.raises(llm.InputError, match=parts):
        require()
    require(saved=1)
    require(updates=1)
    (hub / "model-00001-of-00002.safetensors").write_bytes(b"1")
    require()

    monkeypatch.setattr(drives, "_file_system", lambda folder: folder.name)
    free |= {"nvme": state, tmp_path.name: 14 * size, hub.name: size}
    with pytest.raises(
        llm.InputError, match=r"a{40} has .* 131\.4 GiB more for the model's files$"
    ):
        require()
    assert not (tmp_path / "new").exists()


def test_the_index_knows_of_weights_that_do_not_train(hub):
    job = job_of(llm_models.LLAMA, length=16)
    needs = drives.needs(job, on_rtx_4090().choose(job), Source("a/b"))
    assert [need.size for need in needs[-2:]] == [2_000_000] * 2


def test_plan_measures_a_disk_that_is_here_and_leaves_nothing(compiled, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA3_70B))
    monkeypatch.setattr(drives, "PROBE_BYTES", 1 << 20)
    flags = {"model": tmp_path, "gpu": "rtx4090", "host_memory": "62GiB", "seq_len": 4096}
    plan = lambda folder, *more: run("plan", *more, **flags, state_dir=tmp_path / folder)
    assert re.search(
        r"reads .* GiB .*\nThat takes .* s .*\n7 updates", plan("new", "--steps=7").out
    )
    absent = plan("unmounted/new")
    assert "That takes" not in absent.out and "not measured" in absent.err and not absent.status
    result = json.loads(plan("new", "--json").out)
    assert result["disk_read_bytes"] > result["disk_written_bytes"] >= result["disk_bytes"] > 0
    assert result["total_disk_bytes"] == result["disk_bytes"] + 14 * result["parameters"]

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(drives, "BlockFile", refuse)
    assert "not measured: [Errno 30] Read-only" in plan("new").err
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.cpu_backend("with CUDA, the least budget is far above this model's state")
def test_a_run_from_the_disk_resumes_under_another_budget(tmp_path, monkeypatch):
    """At the least budget that is not refused, in a process that is taken to hold nothing."""
    monkeypatch.setattr(_host, "resident_bytes", lambda: 0)
    monkeypatch.setattr(memory, "HEADROOM_BYTES", 0)
    monkeypatch.setattr(machine, "STARTING_BYTES", 0)
    monkeypatch.setattr(machine, "LOADING_BYTES", 0)
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 16}
    model = llm.describe(llm_models.LLAMA | sizes)
    llm.export(tmp_path / "model", model, model.random_params(), chat_models.tokenizer("llama3"))
    (tmp_path / "chats.jsonl").write_text(jsonl([chat(f"{i}?", "A number.") for i in range(4)]))
    flags = {"model": tmp_path / "model", "data": tmp_path / "chats.jsonl", "steps": 3}
    flags |= {"batch_size": 1, "seq_len": 64, "learning_rate": 1e-3}
    kept, sent, allot, admit = [], [], DiskStore.allot, budget.Budget.admit

    def note_room(store, room, *rest):
        kept.append({tier: size / estimate.parameters(model) for tier, size in room.items()})
        allot(store, room, *rest)

    def finetune(size, *more):
        where = {"output": tmp_path / "cut", "state_dir": tmp_path / "state", "host_memory": size}
        return run("finetune", *more, **flags, **where)

    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "allot", note_room)
        patch.setattr(budget.Budget, "admit", lambda *x: sent.append(x[1].activations) or admit(*x))
        refusal = finetune(1, "--offload-activations").err
        least = _host.parse_bytes(re.search(r"--host-memory by (\S+ \w+)", refusal)[1], "it") + 1
        with terminated_after(1):
            first = finetune(least, "--offload-activations")
        assert first.status == 128 + signal.SIGTERM, first.err
        assert "activations offloaded" in first.out and "GB/s of writing" in first.out
        assert kept[-1][Tier.WEIGHTS] < 0.5 and any(sent), "of their 2 bytes a parameter"
        sent.clear()
        second = finetune(least + 2 * estimate.parameters(model))
    assert "Resuming" in second.out and "rounding" not in second.out and not second.status
    assert kept[-1][Tier.WEIGHTS] > 0.5 and not kept[-1][Tier.MOMENTS] and not any(sent)
    assert not list((tmp_path / "state").iterdir())
    assert Output(tmp_path / "cut").layout == PACKED._replace(rows=1)

    flags |= {"dtype": "bfloat16", "state_dtype": "int8", "transfer": "direct"}
    assert not run("finetune", "--stream-params", **flags, output=tmp_path / "whole").status
    assert metrics(tmp_path / "cut") == metrics(tmp_path / "whole")
    assert_same_bits(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
