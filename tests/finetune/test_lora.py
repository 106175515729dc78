"""LoRA and --freeze: what trains, what is written, and what `peft` makes of it."""

import copy
import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxoffload
import llm_models
from chat_models import chat, jsonl
from command import contents, metrics, run, terminated_after, weights
from jaxoffload import llm
from jaxoffload.engine import memory
from jaxoffload.finetune import preparing, recipe
from jaxoffload.finetune.settings import Settings, parse
from jaxoffload.finetune.sizing import forecast
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.start import Start
from jaxoffload.llm import lora, targets
from jaxoffload.llm.config import Tuning
from jaxoffload.llm.network import backward, tiles
from llm_models import TINY, packed
from support import assert_close, assert_same_bits

RECIPE = {"steps": 4, "batch_size": 4, "seq_len": 40, "learning_rate": 0.01}


def write_job(folder, name="llama3", dtype=None):
    model = llm.describe(TINY[name])
    params = jax.tree.map(lambda x: x / 4, llm_models.weights(model))
    params["final_norm"] = jax.tree.map(lambda x: x + 2, params["final_norm"])
    llm.export(folder / "base", model, params, llm_models.tokenizer(), dtype=dtype)
    (folder / "data.jsonl").write_text(jsonl(chat(f"{i}?", f"No {i}.") for i in range(8)))
    (folder / "test.jsonl").write_text(jsonl([chat("9?", "No 9.")]))
    files = {"data": folder / "data.jsonl", "eval_data": folder / "test.jsonl"}
    return RECIPE | files | {"model": folder / "base"}


def finetune(flags, *more, **changes):
    result = run("finetune", *more, **flags | changes)
    assert result.status == 0, result.err
    return result


def loss_of(model, flags, **more):
    result = run("evaluate", "--json", model=model, data=flags["eval_data"], **more)
    assert result.status == 0, result.err
    return json.loads(result.out)["loss"]


def adapted(name, patterns=()):
    model = llm.describe(TINY[name])
    return model.with_tuning(Tuning(rank=2, alpha=3, adapted=targets.adapted(model, patterns)))


@pytest.mark.parametrize(
    "name, tile",
    [("llama3", 1000), pytest.param("gpt_oss", 24, marks=pytest.mark.slow)],
)
def test_adapters_compute_what_their_merged_weights_do(name, tile, monkeypatch):
    model, batch = adapted(name), packed([[11], [4, 7], [1, 10]])
    params = jax.tree.map(lambda x: x / 2, llm_models.weights(model))
    monkeypatch.setattr(tiles, "ELEMENTS", tile * model.config.width)
    jax.clear_caches()
    own = backward.select(model.trains(params), params)
    loss = lambda own: model.loss(backward.overlay(params, own), batch)
    got, d_own = jax.jit(jax.value_and_grad(loss))(own)
    d_all = jax.jit(jax.grad(model.loss))(params, batch)
    assert_close(d_own, backward.select(model.trains(params), d_all))

    lazy = lambda x: llm.lazy.join(x.shape, x.dtype, [lambda a, b: x.ravel()[a:b]])
    merged = lora.Merged(model, jax.tree.map(lazy, params), np.dtype("f4"))
    assert model.base.loss(merged.params, batch) == pytest.approx(float(got), 1e-5)
    jax.clear_caches()


@pytest.mark.parametrize("name", ["llama3", "olmoe"])
@pytest.mark.parametrize("length", [64, 2**14], ids=["whole", "in tiles"])
def test_no_gradient_of_a_frozen_weight_is_computed(name, length, monkeypatch):
    """A full step has four products for each matrix, and three for the head."""
    wide = {"hidden_size": 4096, "intermediate_size": 4096, "head_dim": 1024, "vocab_size": 4096}
    model = llm.describe(TINY[name] | wide | {"num_hidden_layers": 8})
    model = model.with_tuning(Tuning(rank=1, alpha=1, adapted=targets.adapted(model, ())))
    shapes, batch = model.shapes(), packed([[64]] * (length // 64))

    def count(fn):
        return llm_models.multiplications(jax.jit(fn).trace(shapes, shapes).jaxpr)

    part = lambda own, rest: backward.overlay(rest, backward.select(model.trains(own), own))
    forward = count(lambda own, rest: model.loss(rest, batch))
    full = count(jax.grad(lambda own, rest: model.loss(own, batch)))
    frozen = count(jax.grad(lambda own, rest: model.loss(part(own, rest), batch)))
    assert (full - frozen) / forward == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "name, patterns, expected",
    [
        ("llama3", ["q_proj", "mlp"], "query mlp_gate mlp_in mlp_out"),
        ("mixtral", ["w1", "w3"], "experts_in"),
        ("qwen3_5_moe", ["*.experts.down_proj", "in_proj_z"], "experts_out delta_gate"),
        ("gpt2", ["c_proj"], "attention_out mlp_out"),
    ],
)
def test_patterns_name_tensors_as_transformers_does(name, patterns, expected):
    assert {x for _, x in adapted(name, patterns).config.tuning.adapted} == {*expected.split()}


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("llama3", "--freeze lm_head layers.2", "'layers.2' matches no tensor"),
        ("llama3", "--freeze *", "nothing to train"),
        ("llama3", "--freeze embed_tokens --special-tokens <new>", "must leave its embedding"),
        ("olmoe", "--freeze experts.1", "but not the rest of model.layers.0.mlp.experts."),
        ("llama3", "--lora-rank 2 --lora-targets q_proj lm_head", "'lm_head' matches no matrix"),
        ("llama3", "--lora-alpha 2", "needs --lora-rank"),
        ("llama3", "--lora-rank 2 --freeze q_proj", "for a full fine-tune"),
    ],
)
def test_a_pattern_that_cannot_be_followed_is_refused(name, flags, message, tmp_path):
    result = run("finetune", *flags.split(), **write_job(tmp_path, name), output=tmp_path / "out")
    assert result.status and message in result.err and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("dtype, compute", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_frozen_tensors_keep_their_bits_and_cost_no_state(dtype, compute, tmp_path):
    flags = write_job(tmp_path, dtype=dtype) | {"output": tmp_path / "out", "dtype": compute}
    more = "--freeze", "model.layers.0.*", "embed_tokens", "layers.1.*norm", "--stream-params"
    with terminated_after(2):
        assert run("finetune", *more, **flags).status == 143
    finetune(flags, *more)
    stored = (
        safetensors.numpy.load_file(x / "model.safetensors")
        for x in map(flags.get, ("model", "output"))
    )
    before, after = stored
    same = {key for key in before if np.array_equal(np.float32(before[key]), after[key])}
    assert same == set(filter(re.compile(r".*(layers\.0\.|embed|layernorm)").match, before))

    trained = sum(x.size for key, x in before.items() if key not in same)
    (checkpoint,) = (tmp_path / "out/checkpoints").glob("checkpoint-*")
    types = jaxoffload.checkpoint.manifest.read(checkpoint).types
    assert sum(x.size for key, x in types.items() if ".mu" in key) == trained
    assert loss_of(tmp_path / "out", flags, dtype=compute) == pytest.approx(
        metrics(tmp_path / "out")[-1]["val_loss"], 1e-5
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    flags = write_job(folder, dtype="bfloat16") | {"lora_rank": 2, "output": folder / "out"}
    finetune(flags)
    return flags


@pytest.mark.slow
def test_a_run_writes_only_its_adapters_and_scores_what_it_validated(trained):
    output, log = trained["output"], metrics(trained["output"])
    assert log[-1]["val_loss"] < 0.97 * log[0]["initial_val_loss"]
    assert loss_of(output, trained) == pytest.approx(log[-1]["val_loss"], 1e-5)
    assert loss_of(trained["model"], trained) == pytest.approx(log[0]["initial_val_loss"], 1e-5)
    assert all("_lora_" in name for name in jaxoffload.read_params(output / "checkpoints"))
    assert not (output / "config.json").exists() and "peft" in (output / "README.md").read_text()
    assert (output / "checkpoints/description/untrained.safetensors").stat().st_size < 100
    assert "already" in finetune(trained).out


@pytest.mark.slow
def test_a_base_in_its_files_gives_the_bits_of_one_in_ram_and_resumes(
    trained, tmp_path, monkeypatch
):
    flags = trained | {"dtype": "bfloat16", "transfer": "direct"}
    finetune(flags, "--stream-params", output=tmp_path / "ram")
    monkeypatch.setattr(memory, "room", lambda blueprint, _: dict.fromkeys(blueprint.spillable, 0))
    monkeypatch.setattr("jaxoffload.fit.search.Search._budget", lambda *_: 2**40)
    with terminated_after(2):
        stopped = run("finetune", "--stream-params", **flags | {"output": tmp_path / "files"})
    assert "stay in its files" in stopped.out
    finetune(flags, "--stream-params", output=tmp_path / "files")
    ram, files = (tmp_path / x / "adapter_model.safetensors" for x in ("ram", "files"))
    assert ram.read_bytes() == files.read_bytes()


@pytest.mark.slow
def test_a_merge_says_what_rounding_costs_and_needs_no_checkpoint(trained, tmp_path):
    adapter, before = tmp_path / "adapter", contents(trained["output"])
    exact = run(
        "export", "--merge", output=trained["output"], to=tmp_path / "exact", dtype="float32"
    )
    assert "off by 0.0%" in exact.out and contents(trained["output"]) == before
    want = metrics(trained["output"])[-1]["val_loss"]
    assert loss_of(tmp_path / "exact", trained) == pytest.approx(want, 1e-5)

    shutil.copytree(trained["output"], adapter, ignore=shutil.ignore_patterns("checkpoints"))
    said = re.search(r"bfloat16 is off by (.*)% of", run("export", "--merge", output=adapter).out)
    trees = (weights(x) for x in (trained["model"], tmp_path / "exact", adapter / "merged"))
    base, exact, rounded = (
        np.concatenate(jax.tree.leaves(jax.tree.map(np.ravel, x))) for x in trees
    )
    share = np.linalg.norm(rounded - exact) / np.linalg.norm(exact - base)
    assert float(said[1]) == pytest.approx(100 * share, abs=0.06) and share > 0

    other = write_job(tmp_path)["model"]
    assert "is not the model that" in run("export", "--merge", output=adapter, model=other).err
    for target in (trained["model"], trained["output"]):
        assert "would replace" in run("export", "--merge", output=adapter, to=target).err
    assert "would replace" in run("export", output=trained["output"], to=trained["model"]).err


@pytest.mark.slow
def test_an_adapter_that_has_diverged_is_merged_only_by_its_step(trained, tmp_path):
    flags = trained | {"output": shutil.copytree(trained["output"], tmp_path / "out")}
    assert run("finetune", "--continue", **flags | {"steps": 7, "learning_rate": 1e5}).status == 1
    assert "--step, of [4, 7]" in run("export", "--merge", output=tmp_path / "out").err
    assert "of step 4" in run("export", "--merge", output=tmp_path / "out", step=4).out


@pytest.mark.compiler
def test_a_plan_counts_the_rows_of_new_tokens(tmp_path):
    flags = {"model": write_job(tmp_path)["model"], "lora_rank": 2, "seq_len": 16}
    plans = (run("plan", "--json", **flags, special_tokens=x).out for x in (None, "<new>"))
    without, with_token = (json.loads(x)["parameters"] for x in plans)
    assert with_token - without == 2 * 270 * 16


@pytest.mark.slow
def test_a_run_goes_on_from_an_adapter_with_another_objective(trained, tmp_path):
    flags = trained | {"model": trained["output"], "lora_rank": None, "output": tmp_path / "on"}
    finetune(flags)
    first, second = metrics(trained["output"]), metrics(tmp_path / "on")
    assert second[0]["initial_val_loss"] == pytest.approx(first[-1]["val_loss"], 1e-6)
    assert loss_of(tmp_path / "on", flags) == pytest.approx(second[-1]["val_loss"], 1e-5)
    assert "cannot change" in run("finetune", **flags | {"lora_rank": 3}).err

    pairs = [{"prompt": f"{i}?", "chosen": "Yes.", "rejected": "No."} for i in range(8)]
    (tmp_path / "pairs.jsonl").write_text(jsonl(pairs))
    flags |= {"data": tmp_path / "pairs.jsonl", "eval_data": None, "output": tmp_path / "dpo"}
    finetune(flags, objective="dpo")
    losses = [x["loss"] for x in metrics(tmp_path / "dpo")]
    assert losses[0] == pytest.approx(np.log(2), 1e-4) and losses[-1] < 0.65


@pytest.mark.parametrize(
    "change, message",
    [
        ({"use_dora": True}, "use_dora=True, which is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"peft_type": "IA3"}, "not LoRA"),
        ({"r": 3}, r"lacks base_model\.model\..* of shape"),
        ({"base_model_name_or_path": "/no/such/folder"}, "If it has moved"),
    ],
)
def test_an_adapter_that_we_would_misread_is_refused(change, message, tmp_path):
    start = Start(Settings(str(write_job(tmp_path)["model"]), lora_rank=2))
    model, params, _ = start.load()
    files = llm.hub.documents.of_tokenizer(model, llm_models.tokenizer())
    llm.hub.exporting.write_adapter(tmp_path / "own", model, params, files, start.reference)
    config = tmp_path / "own/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(llm.InputError, match=message):
        Start(Settings(str(tmp_path / "own"))).load()


def test_adapters_get_their_own_rate():
    rate = lambda flags: parse(f"--model m --data d {flags}".split()).learning_rate
    assert [rate(""), rate("--lora-rank 8"), rate("--lora-rank 8 --objective dpo")] == [
        2e-5,
        2e-4,
        1e-5,
    ]


@pytest.mark.transformers
@pytest.mark.filterwarnings("error:.*(missing|[Uu]nexpected|no parameter was matched)")
@pytest.mark.parametrize(
    "name", [*TINY, "qwen3_moe: down_proj layers.1.self_attn", "gpt_oss: gate_up_proj"]
)
def test_peft_and_we_read_each_others_adapters(name, tmp_path):
    import peft
    import torch
    import transformers

    name, _, patterns = name.partition(": ")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(TINY[name]))
    is_wrapped = "text_config" in TINY[name]
    kind = (
        transformers.AutoModelForImageTextToText
        if is_wrapped
        else transformers.AutoModelForCausalLM
    )
    kind.from_config(config).save_pretrained(tmp_path / "base")
    start = Start(Settings(str(tmp_path / "base"), lora_rank=3, lora_targets=patterns.split()))
    model, params, _ = start.load()
    rng, tokens = np.random.default_rng(0), np.arange(1, 21)[None]
    noisy = lambda trains, x: rng.normal(0, 0.03, x.shape).astype("f4") if trains else x
    before, params = model.logits(params, tokens), jax.tree.map(noisy, model.trains(params), params)
    want = model.logits(params, tokens)
    assert np.abs(want - before).max() > 1e-3

    files = llm.hub.documents.of_tokenizer(model, llm_models.tokenizer())
    llm.hub.exporting.write_adapter(tmp_path / "ours", model, params, files, start.reference)
    loaded = [
        peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path / "base"), tmp_path / "ours")
    ]
    if name not in ("ministral3", "qwen3_5", "qwen3_5_moe"):  # No causal class has their towers.
        loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours"))
    for theirs in loaded:
        got = theirs.eval()(input_ids=torch.tensor(tokens)).logits.detach()
        np.testing.assert_allclose(got, want, 0, 2e-5 * max(np.abs(want).max(), 1))

    loaded[0].save_pretrained(tmp_path / "theirs")
    again, read, _ = Start(Settings(str(tmp_path / "theirs"))).load()
    assert again == model
    assert_same_bits(*(jax.tree.map(np.asarray, x) for x in (read, params)))


@pytest.mark.transformers
def test_the_curve_is_that_of_pefts_own_training(tmp_path):
    import peft
    import torch
    import transformers

    from benchmarks.against_pytorch import unpacked

    flags = write_job(tmp_path) | {"lora_rank": 4, "steps": 8}
    finetune(flags, output=tmp_path / "out")
    settings = parse([f"--{key.replace('_', '-')}={x}" for key, x in flags.items()])
    prepared, (model, params, _) = preparing.prepare(start := Start(settings)), start.load()
    llm.hub.exporting.write_adapter(
        tmp_path / "first", model, params, prepared.tokenizer, start.reference
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(flags["model"])
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "first", is_trainable=True)
    optimizer = torch.optim.AdamW([x for x in theirs.parameters() if x.requires_grad])

    def loss_on(network, rows, chosen):
        tokens, labels = unpacked(rows.batch(chosen, len(chosen)))
        return torch.nn.functional.cross_entropy(
            network(tokens).logits.flatten(0, 1), labels.ravel()
        )

    split, log = prepared.split, metrics(tmp_path / "out")
    for step, record in enumerate(log):
        (loss := loss_on(theirs, split.training, split.epochs.rows_of(step))).backward()
        assert record["loss"] == pytest.approx(loss.item(), 1e-4)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        optimizer.param_groups[0]["lr"] = float(recipe.schedule(settings, 8)(step))
        optimizer.step()
        optimizer.zero_grad()
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loss_on(exported, split.held_out, [0]).item() == pytest.approx(log[-1]["val_loss"], 1e-5)


@pytest.mark.transformers
@pytest.mark.parametrize("name", ["llama3", "qwen2"], ids=["untied", "tied"])
def test_new_tokens_travel_with_their_adapter(name, tmp_path):
    import peft
    import torch

    flags = write_job(tmp_path, name) | {"lora_rank": 2, "output": tmp_path / "out"}
    flags["eval_data"].write_text(jsonl([chat("<t19>", "<t3>")]))
    result = finetune(flags, "--special-tokens", *(f"<t{i}>" for i in range(20)))
    assert "train in full" in result.out
    want = metrics(tmp_path / "out")[-1]["val_loss"]
    assert run("export", "--merge", output=tmp_path / "out").status == 0
    for folder in (tmp_path / "out", tmp_path / "out/merged"):
        assert loss_of(folder, flags) == pytest.approx(want, 1e-5)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    merged, params, _ = llm.load(tmp_path / "out/merged")
    tokens = np.arange(257, 277)[None]
    got = theirs(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(got, merged.logits(params, tokens), 0, 1e-4)


@pytest.mark.compiler
@pytest.mark.slow
def test_70b_needs_no_state_dir_on_a_24_gb_card():
    sizes = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
    model = llm.describe(
        llm_models.LLAMA3_8B | sizes | {"num_attention_heads": 64, "dtype": "bfloat16"}
    )
    model = model.with_tuning(Tuning(rank=16, alpha=32, adapted=targets.adapted(model, ())))
    settings = Settings("", gpu="rtx4090", host_memory=62 << 30)
    found = forecast.forecast(Job(model, settings, 8, 4096)).as_json()
    assert found["fits"] and found["state_dtype"] == "float32"
    assert found["disk_bytes"] == found["disk_written_bytes"] == 0 < found["disk_read_bytes"]
    assert found["checkpoint_bytes"] == 12 * found["parameters"] < 3 << 30
