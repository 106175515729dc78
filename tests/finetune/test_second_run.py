"""After the first run: going on, the best model, new tokens, samples, mixing, and Python."""

import json
import shutil
import subprocess
import sys

import filelock
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chat_models
import jaxoffload
import llm_models
from chat_models import chat, jsonl
from command import contents, metrics, run, terminated_after, weights
from jaxoffload import finetune, llm
from jaxoffload.finetune import preparing
from jaxoffload.finetune.settings import Settings, parse
from jaxoffload.finetune.start import Start
from support import assert_same_bits

RECIPE = {"batch_size": 4, "seq_len": 32, "learning_rate": 0.003}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    records = [{"prompt": f"{i}:", "completion": "abcdefghijklmn"[i % 7 :]} for i in range(30)]
    (folder / "data.jsonl").write_text(jsonl(records))
    model = chat_models.write_model(folder / "model", None)
    return RECIPE | {"model": model, "data": folder / "data.jsonl", "held_out": 0.2}


def train(flags, *more, **changes):
    result = run("finetune", *more, **flags | changes)
    assert result.status == 0, result.err
    return result


def loss_of(model, data):
    return json.loads(run("evaluate", "--json", model=model, data=data).out)["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_run_that_is_continued_has_the_bits_of_a_longer_one(files, objective, tmp_path):
    """DPO's first part sees only some of the rows, so the second needs more of the reference."""
    flags = files | {"schedule": "constant", "warmup": 0, "output": tmp_path / "parts"}
    first = {"epochs": 1}
    if objective == "dpo":
        pairs = [{"prompt": f"{i}:", "chosen": "abcdefgh", "rejected": "ba"} for i in range(40)]
        (tmp_path / "pairs.jsonl").write_text(jsonl(pairs))
        flags, first = flags | {"data": tmp_path / "pairs.jsonl", "objective": "dpo"}, {"steps": 1}
    train(flags, epochs=2, output=tmp_path / "whole")
    train(flags, **first)
    assert "add --continue" in run("finetune", **flags, epochs=2).err
    only_files = {key: flags[key] for key in ("model", "data", "output")}
    assert (
        "The rate was 0.003, and goes on at 0.003" in train(only_files, "--continue", epochs=2).out
    )
    assert_same_bits(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert "already" in train(flags, epochs=2).out and "already" in train(flags, "--continue").out
    for name in ("README.md", "finetune.yaml"):
        assert "Continued after step" in (tmp_path / "parts" / name).read_text()
    assert (
        parse(["--config", f"{tmp_path}/parts/finetune.yaml", "--model=m", "--data=d"]).epochs == 2
    )


@pytest.mark.slow
def test_continuing_changes_the_recipe_from_there_on_or_is_refused(files, tmp_path):
    flags = files | {"output": tmp_path, "steps": 6}
    refusal = lambda **changes: run("finetune", "--continue", **flags | changes).err
    assert "holds none" in refusal()
    with terminated_after(3):
        run("finetune", **flags)
    before = contents(tmp_path)
    assert "needs more than 2" in refusal(steps=2) and "changes only --steps" in refusal(seed=1)
    assert contents(tmp_path) == before
    changes = {"learning_rate": 0.001, "schedule": "constant", "weight_decay": 0, "clip_norm": 0}
    assert "--learning-rate was 0.003 and is 0.001" in train(flags, "--continue", **changes).out
    rates = [x["learning_rate"] for x in metrics(tmp_path)]
    assert rates[0] == pytest.approx(0.003) and rates[3:] == pytest.approx([0.001] * 3)
    shutil.rmtree(tmp_path / "checkpoints")
    assert "give that as --model" in refusal(steps=9)


@pytest.fixture(scope="module")
def overfitting(files, tmp_path_factory):
    """The validation gains from the letters, and then loses by their order."""
    (held_out := tmp_path_factory.mktemp("test") / "test.jsonl").write_text(
        jsonl([{"prompt": "1:", "completion": "nmlkjihg"}])
    )
    changes = {"held_out": None, "eval_data": held_out, "learning_rate": 0.03}
    return files | changes | {"steps": 24, "eval_every": 1}


@pytest.mark.slow
def test_the_best_model_is_kept_through_a_stop_and_exported(overfitting, tmp_path):
    flags = overfitting | {"output": tmp_path / "out", "save_steps": 10, "keep_checkpoints": 2}
    assert "With --keep-best" in train(flags, output=tmp_path / "plain").out
    losses = [x["val_loss"] for x in metrics(tmp_path / "plain")]
    best = int(np.argmin(losses)) + 1
    with terminated_after(best):
        run("finetune", "--keep-best", **flags)
    result = train(flags, "--keep-best")
    assert f"Wrote the model of step {best} " in result.out and "best weights" in result.out
    assert loss_of(tmp_path / "out", flags["eval_data"]) == pytest.approx(min(losses), 1e-5)
    (kept,) = (tmp_path / "out/checkpoints/best").glob("checkpoint-*")
    assert not any("opt_state" in x for x in jaxoffload.checkpoint.manifest.read(kept).types)

    before = contents(tmp_path / "out")
    assert run("export", output=tmp_path / "out", step=20, to=tmp_path / "other").status == 0
    assert loss_of(tmp_path / "other", flags["eval_data"]) == pytest.approx(losses[19], 1e-5)
    assert contents(tmp_path / "out") == before and "already" in train(flags, "--keep-best").out
    assert "holds another run" in run("export", output=tmp_path / "out", to=tmp_path / "plain").err


@pytest.mark.slow
def test_patience_ends_a_run_and_continuing_gives_it_as_much_again(overfitting, tmp_path):
    flags = overfitting | {"output": tmp_path, "patience": 3}
    assert "Stopped at step" in train(flags).out
    losses = [x["val_loss"] for x in metrics(tmp_path)]
    assert np.argmin(losses) == len(losses) - 4 and "already" in train(flags).out
    (tmp_path / "model.safetensors").unlink()
    train(flags)
    assert len(metrics(tmp_path)) == len(losses)
    train(flags, "--continue", patience=None, eval_every=None)
    assert len(metrics(tmp_path)) == len(losses) + 3
    late = train(flags, "--continue", "--keep-best").out
    assert f"at step {len(losses) - 3}. With --keep-best from its start" in late


@pytest.mark.slow
def test_best_weights_belong_to_their_run_and_continuing_keeps_as_many_checkpoints(
    files, tmp_path, monkeypatch
):
    flags = files | {"output": tmp_path, "steps": 4, "eval_every": 1}
    with monkeypatch.context() as patch:
        patch.setattr("jaxoffload.finetune.running.keeping.save", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("finetune", "--keep-best", **flags)
    assert "holds another run" in run("finetune", "--keep-best", **flags, seed=1).err
    train(flags, "--keep-best", save_steps=1, keep_checkpoints=3)
    train(flags, "--continue", steps=5)
    assert len(list(tmp_path.glob("checkpoints/checkpoint-*"))) == 3


@pytest.mark.slow
def test_a_run_from_python_stops_with_a_checkpoint_when_its_caller_is_killed(files, tmp_path):
    flags = {key: str(x) for key, x in files.items()} | {"output": str(tmp_path), "steps": 10**6}
    code = f"from jaxoffload import finetune; finetune.run(**{flags})"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True
    ) as caller:
        next(line for line in caller.stdout if line.startswith("Step 2 "))
        caller.kill()
    with filelock.FileLock(tmp_path / "checkpoints/.jaxoffload-lock", timeout=120):
        assert list(tmp_path.glob("checkpoints/checkpoint-*"))


def test_the_best_needs_a_validation(files, tmp_path):
    result = run("finetune", "--keep-best", **files | {"held_out": 0}, output=tmp_path)
    assert "--keep-best needs examples to validate on" in result.err


@pytest.mark.transformers
def test_samples_are_what_transformers_generates_and_change_no_bit(files, tmp_path):
    import transformers
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = files | {
        "steps": 30,
        "eval_every": 15,
        "learning_rate": 0.02,
        "output": tmp_path / "out",
    }
    prompts = ["3:", "<b>\x1b[2J", "a much longer prompt", "4:", "5:"]
    more = "--sample-tokens=20", "--report-to=tensorboard", "--sample", *prompts
    train(flags, output=tmp_path / "without")
    with terminated_after(15):
        run("finetune", *more, **flags)
    result = train(flags, *more)
    assert_same_bits(weights(tmp_path / "out"), weights(tmp_path / "without"))
    assert "\x1b" not in result.out and '"3:" -> "' in result.out
    assert "longer" not in (tmp_path / "out/README.md").read_text()

    samples = list(map(json.loads, (tmp_path / "out/samples.jsonl").read_text().splitlines()))
    assert [(x["step"], x["prompt"]) for x in samples] == [
        (i, x) for i in (0, 15, 30) for x in prompts
    ]
    for folder, own in {files["model"]: samples[:5], tmp_path / "out": samples[-5:]}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        for sample in own:
            given = tokenizer(sample["prompt"], return_tensors="pt")
            new = model.generate(**given, max_new_tokens=20)[0, given["input_ids"].shape[1] :]
            assert sample["completion"] == tokenizer.decode(new).removesuffix("</s>")
    assert len(samples[-1]["completion"]) < 20 and samples[-1]["completion"].endswith("mn")
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Tensors("samples")
    assert events[-1].step == 30 and events[-1].tensor_proto.string_val[2].startswith(b"    <b>")


def test_samples_overwrite_no_file_of_the_users(files, tmp_path):
    (tmp_path / "samples.jsonl").write_text("mine")
    assert "would overwrite" in run("finetune", **files, sample="a", output=tmp_path).err


def write_base(folder, vocabulary):
    """It has no template, and none of the tokens for one."""
    model = llm.describe(llm_models.LLAMA | {"vocab_size": vocabulary, "eos_token_id": 256})
    tokenizer = llm_models.tokenizer()
    bare = llm.Tokenizer(tokenizer.document, {"eos_token": "<|endoftext|>"}, {"eos_token_id": 256})
    llm.export(folder, model, model.random_params(), bare)
    return folder


@pytest.mark.parametrize("vocabulary", [257, 270], ids=["grown", "spare rows"])
def test_a_new_token_starts_as_the_mean_of_its_spelling_and_is_taught(vocabulary, tmp_path):
    (tmp_path / "data.jsonl").write_text(jsonl([{"text": "a<ab>b<|endoftext|>"}]))
    base, data = str(write_base(tmp_path / "base", vocabulary)), [tmp_path / "data.jsonl"]
    start = Start(Settings(base, data, special_tokens=["<ab>", "<|endoftext|>"]))
    assert preparing.prepare(start).data.ids.tolist() == [64, 257, 65, 256, 256]
    model, params, _ = start.load()
    assert model.config.vocabulary == max(vocabulary, 258)
    tables = lambda tree: (np.asarray(x) for x in (tree["tokens"]["embedding"], tree["head"]))
    for got, was in zip(tables(params), tables(weights(base)), strict=True):
        want = np.r_[was[:257], was[[27, 64, 65, 29]].mean(0)[None], was[258:]]
        np.testing.assert_allclose(got, want, 1e-6)


@pytest.mark.transformers
@pytest.mark.parametrize("source", ["model", "chat.jinja", "tokenizer_config.json"])
def test_a_base_model_gets_a_template_and_all_agree_where_it_stops(source, tmp_path):
    import transformers

    donor = chat_models.write_model(tmp_path / "model", "qwen2")
    (tmp_path / "chat.jinja").write_text(
        chat_models.TEMPLATES["qwen2"], "utf-8-sig", newline="\r\n"
    )
    shutil.copy(donor / "tokenizer_config.json", tmp_path)
    (tmp_path / "data.jsonl").write_text(jsonl([chat("a", "yes"), chat("b", "no")]))
    flags = {"model": write_base(tmp_path / "base", 257), "data": tmp_path / "data.jsonl"}
    output = tmp_path / "out"
    train(flags, template=tmp_path / source, steps=60, learning_rate=0.02, output=output)
    assert not any(str(tmp_path).encode() in x for x in contents(output).values())

    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    model = transformers.AutoModelForCausalLM.from_pretrained(output)
    assert len(tokenizer) == model.config.vocab_size == 259 and tokenizer.eos_token == "<|end|>"
    stops = [tokenizer.eos_token_id, 256]
    assert model.config.eos_token_id == model.generation_config.eos_token_id == stops
    asked = chat("a")["messages"]
    given = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    text = tokenizer.decode(model.generate(**given, max_new_tokens=9)[0])
    assert text == "<|start|>user\na<|end|>\n<|start|>assistant\nyes<|end|>"


@pytest.mark.parametrize(
    "text, message",
    [
        (None, "cannot read --template"),
        ("Hello", "holds no chat"),
        ("{{ messages", "template fails"),
    ],
)
def test_a_bad_template_is_refused(files, text, message, tmp_path):
    if text:
        (tmp_path / "t.jinja").write_text(text)
    assert message in run("finetune", **files, template=tmp_path / "t.jinja", preview=1).err


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Three, with other columns. The last repeats some of the first's examples."""
    folder = tmp_path_factory.mktemp("sources")
    tables = {
        "a": [{"question": f"{i}", "completion": "a"} for i in range(60)],
        "b": [{"input": f"{i}", "completion": "bb"} for i in range(9)],
        "c": [{"prompt": f"{i}", "completion": "a"} for i in range(20)],
    }
    for name, records in tables.items():
        (folder / f"{name}.jsonl").write_text(jsonl(records))
    return {"data": sorted(folder.iterdir()), "columns": ["prompt=question", "prompt=input"]}


@pytest.fixture(scope="module")
def start(files):
    start = Start(Settings(str(files["model"])))
    tokenizer = start.tokenizer()
    start.tokenizer = lambda: tokenizer
    return start


@given(shares=st.lists(st.floats(0.1, 5), min_size=3, max_size=3), seed=st.integers(0, 9))
def test_each_source_has_its_share_and_no_example_is_on_both_sides(start, sources, shares, seed):
    start.settings = Settings(
        start.source.name, **sources, data_weights=shares, seed=seed, held_out=0.2
    )
    prepared = preparing.prepare(start)
    data, epoch, held_out = prepared.data, *(x.sequences for x in prepared.split[:2])
    counts = np.bincount(data.sources[epoch])
    np.testing.assert_allclose(counts, len(epoch) * np.array(shares) / sum(shares), atol=1.5)
    repeats = np.bincount(epoch, minlength=89)
    assert np.count_nonzero(repeats) == 89 - 17
    assert all(np.ptp(x[x > 0]) <= 1 for x in np.split(repeats, [60, 69]))
    assert not {*map(data.fingerprint, epoch)} & {*map(data.fingerprint, held_out)}
    assert f"b.jsonl: 9 examples; an epoch has {counts[1]:,}," in preparing.describe(prepared)


def test_weights_that_cannot_be_met_are_refused(files, sources, tmp_path):
    flags = ["--data", *map(str, sources["data"]), "--columns", *sources["columns"]]
    refusal = lambda *x: (
        run("finetune", *flags, "--data-weights", *x, model=files["model"], output=tmp_path).err
    )
    assert "one number for each of the 3" in refusal("1", "2")
    assert "more than the limit of 1,000" in refusal("1e-300", "1", "1")


@pytest.mark.slow
def test_python_runs_the_command_and_raises_its_errors(files, tmp_path, capsys):
    last = finetune.run(**files, steps=2, output=tmp_path, adam_betas=(0.8, 0.9), freeze=None)
    assert last["step"] == 2 and last["val_loss"] == metrics(tmp_path)[-1]["val_loss"]
    assert "Finished" in capsys.readouterr().out
    with pytest.raises(llm.InputError, match="add --continue"):
        finetune.run(**files, steps=3, output=tmp_path)
    assert finetune.run(**files, steps=3, output=tmp_path, continue_=True)["step"] == 3


@pytest.mark.parametrize(
    "flags, error, message",
    [
        ({"lr": 1}, TypeError, "Here that is learning_rate"),
        ({"steps": 1.5}, ValueError, "steps: must be a whole number"),
        ({"steps": [1]}, ValueError, "a single"),
        ({"keep_best": "no"}, ValueError, "True or False"),
        ({"schedule": "step"}, ValueError, "one of cosine"),
    ],
)
def test_python_refuses_what_the_command_would(flags, error, message):
    with pytest.raises(error, match=message):
        finetune.run(model="m", data="d", **flags)


def test_a_loop_of_ones_own_gets_the_loss_that_evaluate_does(files):
    model, params, tokenizer = llm.load(files["model"])
    records = map(json.loads, files["data"].read_text().splitlines())
    examples = finetune.tokenize(records, tokenizer)
    assert examples.digest() == finetune.tokenize(files["data"], tokenizer).digest()
    (batch,) = finetune.batches(examples, 32, 24)
    before = contents(files["data"].parent)
    assert loss_of(files["model"], files["data"]) == pytest.approx(
        float(model.loss(params, batch)), 1e-5
    )
    assert contents(files["data"].parent) == before
    assert len(list(finetune.batches(examples, 32, 24, epochs=3))) == 3
    with pytest.raises(llm.InputError, match="index 1"):
        finetune.tokenize([{"text": "a"}, {"txt": "b"}], tokenizer)


@pytest.mark.parametrize(
    "theirs, ours",
    [("--lr", "--learning-rate"), ("--lora_r", "--lora-rank"), ("--seq_len", "--seq-len")],
)
def test_another_tools_flag_is_answered_with_ours(theirs, ours, tmp_path):
    assert f"is {ours}\n" in run("finetune", theirs, "1").err
    (tmp_path / "run.yaml").write_text(f"{theirs[2:].replace('seq_len', 'max_length')}: 1")
    assert (
        f"Here that is {ours[2:].replace('-', '_')}"
        in run("finetune", config=tmp_path / "run.yaml").err
    )


def test_the_help_is_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    lengths = [len(run(x, "--help").out.splitlines()) for x in ("finetune", "evaluate")]
    assert 40 < lengths[0] <= 90 and lengths[1] <= 35
