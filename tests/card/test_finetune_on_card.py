"""`finetune` on the simulated card, against the CPU backend."""

import json
import re
import signal

import jax
import numpy as np
import pytest

import llm_models
from chat_models import chat, jsonl
from command import metrics, run, terminated_after, weights
from jaxoffload import llm
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import here
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.fit import machine
from jaxoffload.llm.network import norms, trials
from support import assert_same_bits, run_code, run_python

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

HEADLINE = ["--stream-params", "--transfer=direct", "--state-dtype=int8", "--offload-activations"]
HEADLINE += ["--attention=fused"]  # By the clock, a simulated kernel would lose.
LORA = ["--lora-rank=4", "--learning-rate=0.01", "--sample=1?", "--sample-tokens=2"]
RECIPE = ["--steps=4", "--batch-size=2", "--seq-len=48", "--learning-rate=0.003", "--held-out=0.2"]


def conditioned(path, weight):
    """Else bfloat16 alone moves the CPU's loss by more than the tolerance.

    Gemma 4 does not scale its scores, and a random router's choices are nearly tied.
    """
    name, weight = jax.tree_util.keystr(path), np.asarray(weight)
    if name.endswith("['query_norm']['scale']"):
        return weight / 8
    if name.endswith("['router']['bias']"):
        return weight + np.linspace(0, 3, weight.shape[-1], dtype="f4")
    return weight


def job(folder, family="llama3", objective="sft"):
    model = llm.describe(llm_models.TINY[family])
    params = jax.tree.map_with_path(conditioned, model.random_params())
    llm.export(folder / "model", model, params, llm_models.tokenizer())
    records = [chat(f"{i}?", "A number.") for i in range(20)]
    if objective == "dpo":
        records = [{"prompt": f"{i}?", "chosen": "Yes.", "rejected": "No!"} for i in range(20)]
    (folder / "data.jsonl").write_text(jsonl(records))
    return [
        f"--model={folder}/model",
        f"--data={folder}/data.jsonl",
        f"--objective={objective}",
        *RECIPE,
    ]


def in_a_process(flags, output, check=True, **environment):
    command = "-m", "jaxoffload", "finetune", *flags, f"--output={output}"
    return run_python(*command, check=check, **environment)


def on_cpu(flags, more, output):
    """With the card's precision."""
    state = [flag for flag in more if flag.startswith(("--state-dtype", "--lora", "--learning"))]
    in_a_process([*flags, *state, "--dtype=bfloat16"], output, JAX_PLATFORMS="cpu")


def assert_alike(got, want):
    """Standing still would not pass."""
    for key in ("loss", "val_loss"):
        ours, theirs = ([record[key] for record in metrics(x)] for x in (got, want))
        assert ours == pytest.approx(theirs, rel=0.002), key
    assert theirs[-1] < (1 - 3 * 0.002) * theirs[0]


@pytest.mark.parametrize(
    "family, objective, more",
    [
        ("llama3", "sft", []),
        ("qwen3_5", "sft", HEADLINE),
        ("gemma4", "sft", HEADLINE),
        ("gpt2", "dpo", ["--stream-params", "--transfer=pinned"]),
        ("gpt_oss", "sft", HEADLINE),
        ("olmoe", "sft", [*HEADLINE, *LORA]),
    ],
    ids=["llama3", "qwen3_5", "gemma4", "gpt2", "gpt_oss", "lora"],
)
def test_a_run_that_is_stopped_resumed_and_exported_is_the_cpus(family, objective, more, tmp_path):
    flags, card = job(tmp_path, family, objective), tmp_path / "card"
    on_cpu(flags, more, tmp_path / "cpu")
    with terminated_after(2):
        stopped = run("finetune", *flags, *more, output=card)
    assert stopped.status == 128 + signal.SIGTERM, stopped.err
    assert "It fits this machine" in stopped.out and "1 x Simulated RTX" in stopped.out
    assert "of step 2" in run("export", output=card).out
    resumed = run("finetune", *flags, *more, output=card)
    assert resumed.status == 0 and "Resuming" in resumed.out and "rounding" not in resumed.out
    assert_alike(card, tmp_path / "cpu")
    said = [re.findall(r"\w+ attention.*", x.out) for x in (stopped, resumed)]
    assert said[0] == said[1] and "Modelled: " in stopped.out
    if family == "llama3":
        whole = run("finetune", *flags, *more, output=tmp_path / "whole")
        assert re.search(r"Speed: [\d,]+ tokens/s measured, and [\d,]+ modelled", whole.out)
        assert_same_bits(weights(card), weights(tmp_path / "whole"))


def test_two_cards_are_used_unasked(tmp_path):
    flags = job(tmp_path)
    for name, more in [("chosen", []), ("headline", HEADLINE)]:
        on_cpu(flags, more, tmp_path / f"{name}-cpu")
        result = in_a_process([*flags, *more], tmp_path / name, CUDA_SIM_DEVICES="2")
        assert "2 x Simulated RTX" in result.stdout
        assert_alike(tmp_path / name, tmp_path / f"{name}-cpu")


def test_a_card_that_a_display_has_nearly_filled_trains_or_is_refused_by_name(tmp_path):
    flags = job(tmp_path)
    result = in_a_process(flags, tmp_path / "out", CUDA_SIM_TAKEN_MIB="22800")
    assert re.search(r"\(1\.\d GiB free of 23\.6 GiB\)", result.stdout)
    assert result.stderr.count("attention is") <= 1
    refused = in_a_process(flags, tmp_path / "none", check=False, CUDA_SIM_TAKEN_MIB="23600")
    assert refused.returncode == 1 and "and a margin on each GPU, which has" in refused.stderr


def test_a_run_trains_within_a_limit_on_pinned_memory(tmp_path):
    flags = [*job(tmp_path), "--transfer=pinned", "--attention=blockwise", "--steps=1"]
    model = llm.describe(llm_models.LLAMA | {"intermediate_size": 1 << 16})
    llm.export(tmp_path / "model", model, model.random_params(), llm_models.tokenizer())
    result = in_a_process(flags, tmp_path / "out", CUDA_SIM_PIN_MIB="16")
    assert "Using transfer='direct'" in result.stderr and "Finished" in result.stdout


def test_a_step_of_real_size_runs_in_its_pool_and_moves_what_was_planned():
    """Two of Llama-3-8B's layers on 8 x 4,096 tokens, with the arithmetic skipped."""
    code = """
        import json, os, sys
        import simulator
        from benchmarks.gpu.llama import random_batch, random_params
        from jaxoffload import llm
        from jaxoffload.finetune import settings
        from jaxoffload.finetune.running import training
        from jaxoffload.finetune.sizing import forecast, here
        from jaxoffload.finetune.sizing.job import Job
        from jaxoffload.llm.network.layer import Implementations

        model = llm.describe(json.loads(sys.argv[1]))
        model = model.with_implementations(Implementations("fused", "plain", "fused"))
        job = Job(model, settings.parse(["--model=8b", *sys.argv[2:]], is_plan=True), 8, 4096)
        choice = here.decide(job, 0, None)
        os.environ.update(choice.environment)
        batch = random_batch(job, 8)
        with training.start(job, choice, random_params(model), 2) as trainer:
            with simulator.setting("skips", True):
                trainer.step(batch)
                with simulator.counting("bytes_up", "bytes_down", "bytes_pageable") as counted:
                    trainer.step(batch)
        import jax
        plan, memory = forecast.forecast(job).plan, jax.devices()[0].memory_stats()
        counted["bytes_up"] -= sum(x.nbytes for x in batch.values())
        planned = {"up": plan.bytes_up, "down": plan.bytes_down, "pool": choice.pool_bytes}
        print(json.dumps(counted | planned | memory))
    """
    document = llm_models.LLAMA3_8B | {"num_hidden_layers": 2, "vocab_size": 16384}
    flags = [*HEADLINE, "--gpu=rtx4090", "--accumulate=1"]
    result = run_code(code, json.dumps(document), *flags, XLA_PYTHON_CLIENT_PREALLOCATE="true")
    found = json.loads(result.stdout)
    assert found["bytes_limit"] <= 1.1 * found["pool"] + (1.01 * 2**30)
    assert found["peak_bytes_in_use"] == pytest.approx(found["pool"], rel=0.01)
    # The rest is the loss, and the conditions of loops.
    assert found["bytes_up"] == pytest.approx(found["up"], abs=1 << 16)
    assert found["bytes_down"] == pytest.approx(found["down"], abs=1 << 16)
    assert found["bytes_pageable"] < 1 << 16 and found["up"] > 2**31


def test_a_resumed_run_keeps_its_kernels_while_they_work(monkeypatch, capsys):
    job = Job(llm.describe(llm_models.LLAMA), Settings(""), 2, 16)
    monkeypatch.setattr(machine, "before_jax_starts", lambda function, *args: function(*args))
    monkeypatch.setattr(trials.Contest, "seconds", lambda _, name, *__: 1 + (name == "fused"))
    stored = {"attention": "fused", "norm": "fused"}
    assert here.try_kernels(job, None, {}) == ("blockwise", "plain", "plain", "plain")
    assert here.try_kernels(job, None, stored) == ("fused", "plain", "fused", "plain")

    monkeypatch.setitem(
        norms.IMPLEMENTATIONS, "fused", lambda x, *rest: 1.1 * norms.plain(x, *rest)
    )
    assert here.try_kernels(job, None, stored) == ("fused", "plain", "plain", "plain")
    assert re.search(r"norm was fused, .* its output was 1\d% off", capsys.readouterr().err)
