"""Routers and their experts. test_llm_transformers.py holds each family to PyTorch."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import command
import llm_models
from chat_models import jsonl
from jaxoffload import llm
from jaxoffload.finetune.objectives import supervised
from jaxoffload.llm import lazy
from jaxoffload.llm.families import FAMILIES
from jaxoffload.llm.network import ragged, routing
from llm_models import MIXTURES, packed, weights
from support import assert_close, assert_same_bits

MODEL = llm.describe(MIXTURES["olmoe"])
LENGTHS = [[11], [4, 7], [1, 10], [9, 2]]


@given(loads=st.lists(st.sampled_from([0, 1, 7, 29]), min_size=5, max_size=5), flag=st.booleans())
@settings(max_examples=12)
def test_the_plain_product_and_its_gradients(loads, flag):
    """The last load is of no expert."""
    llm_models.check_grouped_product(
        ragged.IMPLEMENTATIONS["plain"], loads, 150, (5, 3), flag, np.float32
    )


def test_work_follows_the_chosen_experts_and_not_their_number():
    def flops(experts):
        model = llm.describe(MIXTURES["olmoe"] | {"num_experts": experts, "intermediate_size": 999})
        trace = jax.jit(jax.grad(model.loss)).trace(model.shapes(), packed([[512]] * 4))
        return llm_models.multiplications(trace.jaxpr)

    assert flops(4) * 0.8 < flops(32) < 1.2 * flops(4)


def test_backward_takes_the_experts_that_forward_chose(monkeypatch):
    """The scores are nearly tied, and each time they are computed, rounding falls another way."""
    params, batch, largest, calls = weights(MODEL), packed(LENGTHS), routing._largest, []
    router = params["blocks"]["router"]["weight"]
    router[:] = router[:, :1] + 1e-7 * router

    def gradient(draw):
        def noisy(logits, count):
            noise = jax.pure_callback(draw, jax.ShapeDtypeStruct((6,), "f4"), logits)
            return largest(logits + noise, count)

        monkeypatch.setattr(routing, "_largest", noisy)
        jax.clear_caches()
        return jax.device_get(jax.jit(jax.grad(MODEL.loss))(params, batch))

    def changing(_):
        calls.append(None)
        return noise if len(calls) <= MODEL.config.layers else -noise

    noise = np.arange(6, dtype="f4") / 1e4
    got, want = gradient(changing), gradient(lambda _: noise)
    jax.clear_caches()
    assert_same_bits(got, want)
    is_trained = got["blocks"]["experts_out"]["weight"].any(axis=(2, 3))
    assert is_trained.tolist() == [[False] * 4 + [True] * 2] * 2


def test_padding_is_routed_nowhere_and_no_token_is_dropped():
    params, batch = weights(MODEL), packed(LENGTHS)
    batch["weights"][:] = np.arange(11) < np.array([[11], [4], [0], [9]])
    batch["targets"] = np.abs(batch["targets"])
    params["blocks"]["router"]["weight"][1] = 0  # All take the first two.
    used = MODEL.log_probs_and_routing(params, batch)[1]
    assert used.loads[0].sum() == 2 * 24 and used.loads[1].tolist() == [24, 24, 0, 0, 0, 0]
    assert used.balance[1] == pytest.approx([1, 1, 0, 1])

    gradient = jax.jit(jax.grad(supervised.Loss(MODEL, 1.0), has_aux=True))
    other = batch | {"tokens": np.where(batch["weights"], batch["tokens"], 77)}
    got, metrics = gradient(params, other)
    assert_close((got, metrics), gradient(params, batch))
    assert metrics["idle_experts"] >= 1 / 3 and metrics["busiest_expert"] > 2


def test_the_balance_loss_is_as_defined():
    rng = np.random.default_rng(0)
    logits, is_used = rng.normal(0, 2, (2, 30, 6)), np.arange(30) < np.array([[30], [12]])
    decision, _ = routing.decide(jnp.asarray(logits), routing.Routes(is_used), 2, True)
    for got, row, used in zip(routing.balance(decision, is_used), logits, is_used, strict=True):
        shares = np.bincount(np.argsort(-row[used])[:, :2].ravel(), minlength=6) / (2 * used.sum())
        probabilities = np.exp(row[used]) / np.exp(row[used]).sum(1, keepdims=True)
        assert got.sum() == pytest.approx(6 * shares @ probabilities.mean(0), 1e-5)


def write(folder, name="olmoe", layout=None):
    model = llm.describe(MIXTURES[name])
    naming = model.storage.naming._replace(experts=layout)
    model = dataclasses.replace(model, storage=dataclasses.replace(model.storage, naming=naming))
    llm.export(folder, model, weights(model), llm_models.tokenizer())
    return model


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_balance_loss_evens_the_use_alike_under_any_accumulation(objective, tmp_path):
    write(tmp_path / "model")
    answers = lambda i: {"completion": "ab" * (i % 5 + 1)}
    if objective == "dpo":
        answers = lambda i: {"chosen": "ab" * (i % 5 + 1), "rejected": "c"}
    (tmp_path / "data.jsonl").write_text(jsonl({"prompt": f"{i}?"} | answers(i) for i in range(16)))
    flags = {"model": tmp_path / "model", "data": tmp_path / "data.jsonl", "objective": objective}
    flags |= {"steps": 5, "seq_len": 20, "learning_rate": 0.01}

    def run(name, **more):
        result = command.run(
            "finetune", "--no-chat-template", **flags, **more, output=tmp_path / name
        )
        assert result.status == 0, result.err
        return command.metrics(tmp_path / name)

    whole = run("whole", balance_loss=3, batch_size=8, accumulate=1)
    parts = run("parts", balance_loss=3, batch_size=4, accumulate=2)
    without = run("without", batch_size=8, accumulate=1)
    for key in ("loss", "balance", "grad_norm"):
        assert [x[key] for x in parts] == pytest.approx([x[key] for x in whole], 1e-3), key
    assert whole[0]["loss"] == pytest.approx(without[0]["loss"], 1e-6)
    assert whole[-1]["balance"] < without[-1]["balance"] - 0.02
    assert without[-1]["loss"] < 0.95 * without[0]["loss"]


def test_a_dense_model_has_no_balance_loss(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(llm_models.LLAMA))
    assert "needs a model with experts" in command.run("plan", model=tmp_path, balance_loss=1).err


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_5_moe"])
def test_an_export_has_the_layout_of_its_source(name, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "PIECE", 100)
    files = set()
    for layout in FAMILIES[llm.describe(MIXTURES[name]).config.family].layouts:
        want = weights(write(source := tmp_path / layout, name, layout))
        assert_same_bits(llm_models.read(source), want)
        llm.export(tmp_path / "again", *llm.load(source))
        files.add(written := (tmp_path / "again/model.safetensors").read_bytes())
        assert written == (source / "model.safetensors").read_bytes()
    assert len(files) == 2


def write_mxfp4(folder):
    write(folder, "gpt_oss")
    tensors, rng = (
        safetensors.numpy.load_file(folder / "model.safetensors"),
        np.random.default_rng(0),
    )
    for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = rng.integers(256, size=(*shape, 16), dtype="u1")
        tensors[f"{name}_scales"] = rng.integers(118, 126, shape, dtype="u1")
    tensors = {key: x if x.dtype == "u1" else x.astype(jnp.bfloat16) for key, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    document = MIXTURES["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(document))
    return tensors


@pytest.mark.transformers
def test_mxfp4_is_widened_as_transformers_does_and_exported_in_bfloat16(tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    monkeypatch.setitem(MIXTURES, "gpt_oss", MIXTURES["gpt_oss"] | {"hidden_size": 96})
    monkeypatch.setattr(lazy, "PIECE", 1000)
    tensors = write_mxfp4(tmp_path / "source")
    llm.export(tmp_path / "wide", *llm.load(tmp_path / "source"))
    wide = AutoModelForCausalLM.from_pretrained(tmp_path / "wide").state_dict()
    for name in [x.removesuffix("_blocks") for x in tensors if x.endswith("_blocks")]:
        packed = (torch.tensor(tensors[f"{name}_{part}"]) for part in ("blocks", "scales"))
        assert wide[name].dtype == torch.bfloat16
        assert torch.equal(wide[name], convert_moe_packed_tensors(*packed)), name


def test_mxfp4_without_its_scales_is_refused(tmp_path):
    tensors = write_mxfp4(tmp_path)
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(llm.InputError, match=r"has no model\.layers\.1.*down_proj_scales"):
        llm.load(tmp_path)
