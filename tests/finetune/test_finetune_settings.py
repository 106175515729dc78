"""--config and --report-to, without a model."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from command import run
from jaxoffload.finetune import yaml_file
from jaxoffload.finetune.running import model_card, trackers
from jaxoffload.finetune.running.output import Output
from jaxoffload.finetune.settings import Settings, parse


@pytest.fixture
def configured(tmp_path):
    def configured(text, *flags, encoding="utf-8", is_plan=False):
        (tmp_path / "run.yaml").write_text(text, encoding)
        return parse(["--config", str(tmp_path / "run.yaml"), *flags], is_plan)

    return configured


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_its_flags_do(configured, encoding):
    text = "model: m\r\ndata: é.jsonl\nlearning-rate: 1e-5\nseed: 010\nsubset: 1.10\nsplit: no\n"
    text += "chat_template: no\nadam_betas: [0.8, 0.9]\nhost_memory: 2GiB\nseq_len:\ngpu: A100"
    flags = "--model m --data é.jsonl --learning-rate 1e-5 --seed 10 --subset 1.10 --split no "
    flags += "--no-chat-template --adam-betas 0.8 0.9 --host-memory 2GiB --gpu a100"
    for is_plan in (False, True):
        assert configured(text, encoding=encoding, is_plan=is_plan) == parse(flags.split(), True)


def test_a_flag_overrides_the_file_and_its_rivals(configured):
    text = "{model: m, data: [a, b], steps: 5, seed: 3, held_out: 0.1, report_to: wandb}"
    found = configured(text, "--epochs", "2", "--seed", "0", "--eval-data", "c", "--report-to")
    paths = {"data": [Path("a"), Path("b")], "eval_data": [Path("c")]}
    assert found == Settings("m", **paths, epochs=2, report_to=[])
    assert configured("{model: m, data: a, epochs: 1}", "--steps", "4").epochs == 3


@pytest.mark.parametrize(
    "text, message",
    [
        ("seed: 1\nlearnig_rate: 1", "line 2: unknown key 'learnig_rate'. The nearest is learning"),
        ("seq-len: 1\nseq_len: 2", "line 2: seq_len is given twice"),
        ("steps: 1.5", "steps: must be a whole number"),
        ("warmup: 1.5", "a share below 1 or a whole number"),
        ("steps: [1]", "must be a single value"),
        ("schedule: step", "must be one of cosine, linear, constant"),
        ("adam_betas: 0.9", "a list of 2 values"),
        ("chat_template: maybe", "true or false"),
        ("steps: 1\nepochs: 1", "not allowed with"),
        ("model: m", "--data is required"),
        ("output: $NO_SUCH_VARIABLE/tuned", "the variable NO_SUCH_VARIABLE is not set"),
        ("columns: {prompt: [a]}", "entries such as"),
        ("- steps", "must have lines such as"),
        ("steps: [", "not valid YAML"),
        pytest.param("#" * 2**21, "over the limit", id="huge"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    result = run("finetune", config=tmp_path / "run.yaml")
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("spelling", ["$SCRATCH", "${SCRATCH}"])
def test_a_variable_in_a_path_is_expanded(configured, monkeypatch, spelling):
    monkeypatch.setenv("SCRATCH", "/big")
    found = configured(f"model: {spelling}/m\ndata:\n- {spelling}/a\noutput: {spelling}/tuned")
    assert found == Settings("/big/m", [Path("/big/a")], Path("/big/tuned"))


@pytest.mark.parametrize(
    "text",
    ["prompt=my question label=", "{prompt: my question, label: }", "[prompt=my question, label=]"],
)
def test_columns_may_be_a_line_a_mapping_or_a_list(configured, text):
    found = configured(f"model: m\ndata: a\ncolumns: {text}")
    assert found.columns == ["prompt=my question", "label="]


def test_written_settings_read_back_and_stay_text_in_the_card(configured, tmp_path):
    odd = "null\n---\n```\n<img src=x>"
    flags = ["--model", "a/b", "--data", "c/d", "--subset", odd, "--split", "null", "--steps", "7"]
    flags += ["--host-memory", "1GiB", "--adam-betas", "0", "0.5"]
    settings = parse(flags := [*flags, "--save-minutes", "inf"])
    text = yaml_file.describe(vars(settings), False)
    assert configured(text) == settings

    local = parse([*flags, "--eval-data", str(tmp_path), "--state-dir", str(tmp_path)])
    assert yaml_file.describe(vars(local), False) == text.replace(
        "add", "add --eval-data, --state-dir,"
    )
    page = huggingface_hub.ModelCard(
        model_card.describe({"recipe": {"--model": "a/b"}, "settings": text}, [], 7)
    )
    assert page.data.base_model == "a/b"
    assert [x[:4] for x in page.text.splitlines() if "<img" in x] == ["    "]


@pytest.fixture
def output(tmp_path):
    with (output := Output(tmp_path / "out")).held():
        output.write_run(recipe={"--seed": 5})
        yield output


def train(output, names, first, last, loss):
    """Resumes after step `first`."""
    output.rewind(first)
    with trackers.reporting(names, output) as tracking:
        for step in range(first + 1, last + 1):
            before = {"initial_val_loss": 9.0} if step == 1 else {}
            output.add({"step": step, "loss": loss, "grad_norm": float("nan")} | before)
            tracking.report(output.records[-1])


def test_tensorboard_shows_one_curve_after_a_kill(output):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(output, ["tensorboard"], 0, 4, 2.0)
    train(output, ["tensorboard"], 2, 5, 1.0)
    events = EventAccumulator(str(output.folder / "tensorboard")).Reload()
    curves = {x: [(y.step, y.value) for y in events.Scalars(x)] for x in events.Tags()["scalars"]}
    assert curves == {"loss": [(1, 2), (2, 2), (3, 1), (4, 1), (5, 1)], "val_loss": [(0, 9)]}


@pytest.mark.slow
def test_wandb_gets_one_run_and_the_folder_none_of_its_files(output, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        train(output, ["wandb"], 0, 2, 2.0)
        time.sleep(1)  # It names a run's folder after the second.
        train(output, ["wandb"], 2, 3, 1.0)
    finally:
        wandb.teardown()
    points = []
    for path in sorted(tmp_path.glob(f"wandb/offline-run-*/run-{output.run['wandb']}.wandb")):
        data = path.read_bytes()[7:]  # Each record has a checksum, its size and a type before it.
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            history, data = Record.FromString(data[7:end]).history, data[end:]
            losses = [x.value_json for x in history.item if "loss" in (x.key, *x.nested_key)]
            points += [(history.step.num, float(x)) for x in losses]
    assert points == [(1, 2), (2, 2), (3, 1)]
    assert not list(output.folder.rglob("*wandb*"))


def test_wandb_keeps_the_steps_that_are_made_again_and_hears_of_a_failure(output, monkeypatch):
    class Run:
        """As the service has it, a step below the count is dropped."""

        def __init__(self):
            self.step, self.points, self.statuses = 0, [], []

        def define_metric(self, name, step_metric):
            self.axis = step_metric

        def log(self, values, step, commit):
            if step >= self.step:
                self.step = step + 1
                self.points.append((values[self.axis], values.get("loss")))

        def finish(self, exit_code):
            self.statuses.append(exit_code)

    online = Run()
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(Settings=dict, init=lambda **_: online)
    )
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train(output, ["wandb"], 0, 3, 2.0)
    train(output, ["wandb"], 1, 3, 1.0)
    with pytest.raises(MemoryError), trackers.reporting(["wandb"], output):
        raise MemoryError
    assert online.points[1:] == [(1, 2), (2, 2), (3, 2), (2, 1), (3, 1)]
    assert online.statuses == [0, 0, 1]


@pytest.mark.parametrize("when", ["starts", "logs", "ends"])
def test_a_tracker_that_fails_costs_one_warning(output, monkeypatch, capsys, when):
    @trackers.contextlib.contextmanager
    def broken(*_):
        1 / (when != "starts")
        yield lambda *_: 1 / (when != "logs")
        1 / (when != "ends")

    monkeypatch.setattr(trackers, "_wandb", broken)
    train(output, ["wandb", "tensorboard"], 0, 3, 1.0)
    assert capsys.readouterr().err.count("wandb has failed") == 1
    assert next(output.folder.glob("tensorboard/*")).read_bytes().count(b"\x04loss") == 3


def test_a_missing_tracker_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = run("finetune", model="absent", data="absent", output=tmp_path, report_to="wandb")
    assert result.status == 1 and 'pip install "jaxoffload[wandb]"' in result.err
