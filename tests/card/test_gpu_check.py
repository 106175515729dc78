"""`python -m benchmarks.gpu`, with a script in the place of its parts."""

import json
import os
import signal
import sys

import pytest

from benchmarks.gpu import __main__ as check
from benchmarks.gpu import any_size, llama
from jaxoffload import llm
from jaxoffload.finetune.settings import parse
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.fit import gpus
from jaxoffload.fit.machine import Machine
from jaxoffload.fit.search import Search
from llm_models import LLAMA3_8B
from support import ROOT, run_code

GIB = 1 << 30
PART = """
import json, os, sys, time
output, preset, rows, *part = sys.argv[1:]
findings = json.loads(os.environ["FINDINGS"]).get(" ".join(part), {})
if findings == "crash":
    sys.exit("RESOURCE_EXHAUSTED")
if findings == "stop":
    open(os.environ["PID_FILE"], "w").write(str(os.getpid()))
    os.kill(os.getppid(), 15)
if findings in ("stop", "hang"):
    time.sleep(100)
seen = {"preset": preset, "rows": int(rows), "fraction": os.getenv("XLA_CLIENT_MEM_FRACTION")}
json.dump(findings | seen, open(output, "w"))
"""
CHILD = [sys.executable, "-S", "-c", PART]


def machine(card_gib=23.6, host_gib=58, device="a card"):
    memory = {"device_bytes": int(0.75 * card_gib * GIB), "host_bytes": host_gib * GIB}
    return {"device": device, "platform": "gpu", "jax": "0.11.2"} | memory


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the parts that are given findings. Returns the status and the report."""
    monkeypatch.setattr(check, "CHILD", CHILD)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def run(parts, *flags, on=None):
        monkeypatch.setenv("FINDINGS", json.dumps(parts | {"machine": on or machine()}))
        status = check.main(check.parse([*flags, "--parts", *parts]))
        return status, json.loads((tmp_path / "gpu-report.json").read_text())

    return run


@pytest.mark.parametrize(
    "card, host, preset, rows, cap",
    [
        (79, 120, "1b", 32, 8),
        (79, 30, "gpt2-medium", 16, 4),
        (23.6, 58, "gpt2-medium", 16, 4),
        (22, 58, "gpt2-medium", 16, 4),
        (11.7, 58, "gpt2", 8, 1.75),
    ],
)
def test_the_parts_are_scaled_to_the_machine(card, host, preset, rows, cap, run):
    status, report = run({"training optax": {}, "capped optax": {}}, on=machine(card, host))
    assert status == 0
    assert report["training optax"] == {"preset": preset, "rows": rows, "fraction": "0.7500"}
    assert float(report["capped optax"]["fraction"]) * card == pytest.approx(cap, rel=1e-3)


@pytest.mark.parametrize("host_gib, layers", [(120, 32), (60, 32), (56, 29), (28, 9), (12, -2)])
def test_llama_loses_the_layers_that_the_host_cannot_hold(host_gib, layers):
    needed = int(57.7 * GIB)  # A layer takes 1.42 GiB, and 2 are left free.
    assert llama.layers_that_fit(llm.describe(LLAMA3_8B), needed, host_gib * GIB) == layers


@pytest.mark.parametrize("more", ["", "--offload-activations", "--batch-size 1 --accumulate 8"])
def test_llama_has_the_layout_planned_that_it_trains(more):
    def chosen(layers, flags):
        settings = parse(["--model", "8b", *flags], is_plan=True)
        model = llm.describe(LLAMA3_8B | {"num_hidden_layers": layers})
        card = Machine("rtx4090", 1, gpus.find("rtx4090").memory, settings.host_memory)
        return Search(card).choose(Job(model, settings, settings.rows, 4096)).layout

    flags = f"{llama.MACHINE} {llama.PRESETS['8b'][1]} {more}".split()
    assert chosen(2, flags + llama.layout_flags(layout := chosen(32, flags))) == layout
    assert (layout.state_dtype, layout.transfer) == ("int8", "direct")  # As `PACKED_BYTES` assumes.


@pytest.mark.parametrize("size", ["peak_device", "peak_host", "disk_read", "disk_written"])
def test_a_part_fails_if_it_takes_more_than_was_planned(size):
    planned = {f"planned_{size.removeprefix('peak_')}_bytes": 100}
    judge = lambda measured: check.outcome(any_size._judged(planned | {f"{size}_bytes": measured}))
    assert [judge(90), judge(105), judge(120)] == ["passed", "passed", "failed"]


def test_runs_add_to_one_report_in_which_only_a_pass_counts_as_one(run):
    assert run({"gradient_alone": {"step_seconds": 2}, "llama": {"skipped": "why"}})[0] == 2
    assert run({"parity": "crash", "transfers": "hang"}, "--timeout", "2")[0] == 1
    status, report = run({"training hidden": {"step_seconds": 3}}, on=machine(host_gib=10))
    assert status == 0 and report["training hidden"]["preset"] == "gpt2-medium"
    assert report["ratios"] == {"hidden: step over gradient": 1.5}
    assert "RESOURCE_EXHAUSTED" in report["parity"]["log"]
    assert len(report["outcomes"].pop("not run")) == len(check.PARTS) - 5
    assert report["outcomes"] == {
        "passed": ["gradient_alone", "training hidden"],
        "skipped": ["llama"],
        "failed": ["parity", "transfers"],
    }


def test_what_cannot_be_compared_is_refused_and_no_file_is_lost(run, tmp_path):
    with pytest.raises(SystemExit, match="JAX sees no GPU"):
        run({"parity": {}}, on=machine() | {"platform": "cpu", "device_bytes": None})
    run({"parity": {}})
    (tmp_path / "notes").write_text("mine")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    for flags, on, message in [
        (["--preset", "1b"], None, "has preset gpt2-medium, not 1b"),
        ([], machine(device="another"), "has device a card, not another"),
        (["--report", "notes"], None, "notes is no report"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run({"llama": {}}, *flags, on=on)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_sigterm_keeps_the_report_and_ends_the_part(tmp_path):
    code = f"""
        import sys
        sys.path.append({str(ROOT)!r})
        from benchmarks.gpu import __main__ as check
        check.CHILD = {CHILD!r}
        check.main(check.parse())
    """
    path, pid = tmp_path / "report", tmp_path / "pid"
    flags = "--report", path, "--parts", "parity", "llama"
    findings = json.dumps({"machine": machine(), "llama": "stop"})
    result = run_code(code, *flags, check=False, FINDINGS=findings, PID_FILE=str(pid))
    assert result.returncode == 128 + signal.SIGTERM, result.stderr
    outcomes = json.loads(path.read_text())["outcomes"]
    assert outcomes["passed"] == ["parity"] and "llama" in outcomes["not run"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)
