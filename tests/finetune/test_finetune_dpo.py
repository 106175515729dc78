"""`finetune --objective dpo`, against a plain DPO that has a second model and packs nothing."""

import datetime
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import chat_models
import llm_models
from chat_models import chat, jsonl
from command import metrics, run, terminated_after, weights
from jaxoffload import llm
from jaxoffload.finetune import settings
from jaxoffload.finetune.data import dataset
from jaxoffload.finetune.data.finding import Selection
from jaxoffload.finetune.harm import Health
from jaxoffload.finetune.objectives import dpo
from jaxoffload.finetune.objectives.pairs import PairEncoder
from support import assert_close

PAIRS = [
    {"prompt": f"{i}:", "chosen": "abcdefghijk"[: 1 + i % 11], "rejected": "z" * (1 + i % 7)}
    for i in range(24)
]
RECIPE = {"objective": "dpo", "beta": 0.3, "steps": 3, "seq_len": 24, "batch_size": 8}
RECIPE |= {"accumulate": 2, "learning_rate": 0.001, "schedule": "constant"}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    (folder / "pairs.jsonl").write_text(jsonl(PAIRS[:19]))
    (folder / "held.jsonl").write_text(jsonl(PAIRS[19:]))
    files = {"data": folder / "pairs.jsonl", "eval_data": folder / "held.jsonl"}
    model = chat_models.write_model(folder / "model", None)
    llm.export(folder / "narrow", *llm.load(model), dtype="bfloat16")  # The export must be finer.
    return RECIPE | files | {"model": folder / "narrow"}


@pytest.mark.slow
def test_a_stopped_and_resumed_run_is_plain_dpo(flags, tmp_path, monkeypatch):
    """Each update has all the pairs, in two micro-batches with different numbers of them."""
    with terminated_after(1):
        run("finetune", **flags, output=tmp_path)
    monkeypatch.setattr(dpo.PairRows, "measure", lambda *_: pytest.fail("it measured again"))
    result = run("finetune", **flags, output=tmp_path)
    assert "Resuming" in result.out and "val_accuracy 1.0" in result.out, result.err

    model, _, tokenizer = llm.load(flags["model"])
    tokens, is_answer = np.zeros((2, 48, 24), np.int32)
    for row, (pair, side) in enumerate((x, y) for x in PAIRS for y in ("chosen", "rejected")):
        prompt = tokenizer.encode(pair["prompt"], add_special_tokens=True).tolist()
        ids = [*prompt, *tokenizer.encode(pair[side]), tokenizer.eos_ids[0]]
        tokens[row, : len(ids)], is_answer[row, len(prompt) : len(ids)] = ids, 1

    def log_probs(params):
        each = jax.nn.log_softmax(model.logits(params, tokens)[:, :-1])
        each = jnp.take_along_axis(each, tokens[:, 1:, None], -1)[..., 0]
        return (each * is_answer[:, 1:]).sum(-1).reshape(-1, 2)

    def loss(params, first):
        margins = 0.3 * (log_probs(params) - log_probs(first)) @ jnp.array([1.0, -1.0])
        return jnp.log1p(jnp.exp(-margins[:19])).mean(), margins

    adamw = optax.adamw(0.001, weight_decay=0.01, mask=model.decays)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    @jax.jit
    def step(params, state, first):
        (value, margins), grads = jax.value_and_grad(loss, has_aux=True)(params, first)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value, margins

    params = first = jax.tree.map(np.float32, weights(flags["model"]))
    state, records = optimizer.init(params), metrics(tmp_path)
    for record in records:
        params, state, value, margins = step(params, state, first)
        expected = float(value), float(margins[:19].mean())
        assert (record["loss"], record["margin"]) == pytest.approx(expected, abs=1e-5)
    assert records[0]["loss"] == pytest.approx(np.log(2), abs=1e-6) and value < 0.6
    assert records[-1]["accuracy"] == pytest.approx(np.mean(margins[:19] > 0))
    held_out = step(params, state, first)[3][19:]
    assert records[-1]["val_margin"] == pytest.approx(float(held_out.mean()), abs=1e-5)
    assert_close(weights(tmp_path), params, 1e-4)
    assert "`margin`" in (tmp_path / "README.md").read_text()
    files = {key: flags[key] for key in ("model", "data", "eval_data")} | {"output": tmp_path}
    assert "already" in run("finetune", config=tmp_path / "finetune.yaml", **files).out
    assert "--beta was 0.3" in run("finetune", **flags | {"beta": 1}, output=tmp_path).err


@pytest.mark.parametrize(
    "loss, chosen_loss, is_harmed, is_bad",
    [(2.0, 2.5, False, False), (0.0, 4.0, True, False), (0.0, 20.0, True, True)],
)
def test_harm_is_judged_by_the_chosen_answers(flags, loss, chosen_loss, is_harmed, is_bad):
    model = llm.describe(flags["model"])
    objective, health = dpo.Preference(model, balance_loss=0, beta=0.1), Health()
    for step, losses in enumerate([(np.log(2), 1.0), (loss, chosen_loss)], 1):
        record = {"step": step, "grad_norm": 1} | dict(zip(objective.watched, losses, strict=True))
        health = health.after(record, objective.watched, model.config.vocabulary)
    assert health == (1, 1.0, is_bad)
    assert objective.is_harmed(health.first_loss, chosen_loss) == is_harmed


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("pairs") / "a.jsonl", chat_models.tokenizer("chatml")
    # With no opening token, a text without a prompt starts with its answer.
    tokenizer = llm.Tokenizer(tokenizer.document | {"post_processor": None}, tokenizer.settings)
    encoder = PairEncoder(tokenizer, "tiny", 200, datetime.date.today())

    def load(*records):
        path.write_text(jsonl(records))
        data = dataset.load(Selection([path]), encoder)
        spans = map(slice, data.bounds[:-1], data.bounds[1:])
        return data, [tokenizer.decode(data.ids[x][data.taught[x]]) for x in spans]

    return load


def turns(*contents):
    return chat(*contents)["messages"]


PLAIN = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
WHOLE = {"chosen": turns("Q", "yes"), "rejected": turns("Q", "no")}


@pytest.mark.parametrize(
    "record",
    [
        WHOLE,
        WHOLE | {"prompt": turns("Q")},
        WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"], "score": 3},
        PLAIN | {"prompt": turns("Q")},
        {"prompt": "Q"} | {key: x[1:] for key, x in WHOLE.items()},
        {"conversations": [{"from": "human", "value": "Q"}]}
        | {key: {"from": "gpt", "value": PLAIN[key]} for key in WHOLE},
        PLAIN | {"prompt": None, "instruction": "Q", "input": ""},
        PLAIN | {"prompt": None, "messages": WHOLE["chosen"]},
        PLAIN | {"prompt": WHOLE["chosen"]},
        {"instruction": "Q"} | {key: x[1:] for key, x in WHOLE.items()},
        WHOLE | {"rejected": "no"},
        {"prompt": "Q"} | {key: json.dumps(x) for key, x in WHOLE.items()},
        {"prompt": "Q"} | {key: str(x) for key, x in WHOLE.items()},
    ],
)
def test_every_form_of_a_pair_gives_the_same_tokens(load, record):
    data, taught = load(PLAIN)
    assert [x.partition("<")[0] for x in taught] == ["yes", "no"]
    assert load(record)[0].digest() == data.digest()


def test_what_two_sides_share_is_their_prompt(load):
    records = [{"chosen": turns("Q", "A", "R", "yes"), "rejected": turns("Q", "A", "R", "no")}]
    records += [
        {"chosen": "It is good", "rejected": "It is gone"},
        {"chosen": "a", "rejected": "b"},
    ]
    taught = [x.partition("<")[0] for x in load(*records)[1]]
    assert taught == ["yes", "no", " good", " gone", "a", "b"]


def test_whole_texts_without_spaces_share_a_prompt(load):
    asked = "问\uff1a几点涨潮\uff1f答\uff1a"
    taught = load({"id": "a1", "chosen": asked + "中午。", "rejected": asked + "不知道。"})[1]
    assert taught == ["中午。</s>", "不知道。</s>"]


def test_sides_that_repeat_the_prompt_do_not_teach_an_echo(load):
    plain = PLAIN | {"prompt": "When is high water?"}
    data, _ = load(plain | {key: f"{plain['prompt']} {plain[key]}" for key in WHOLE})
    assert data.digest() == load(plain)[0].digest() and "dropped" in data.notes[0]


def test_a_pair_with_an_empty_part_is_left_out(load):
    data, taught = load(PLAIN | {"chosen": ""}, PLAIN | {"prompt": ""}, PLAIN)
    assert len(taught) == 2 and data.notes == [
        "1 left out: an empty answer (line 1)",
        "1 left out: an empty prompt (line 2)",
    ]


def test_pairs_that_are_cut_or_teach_nothing_are_counted(load):
    long = "x" * 300
    changes = [{"rejected": "yes"}] * 2 + [{"rejected": long}, {"prompt": long}]
    changes += [{"chosen": long + "a", "rejected": long + "b"}]
    data, taught = load(*(PLAIN | x for x in changes), WHOLE | {"rejected": turns("R", "no")})
    assert len(taught) == 2 and data.notes == [
        "2 left out: the two sides are equal (first at line 1)",
        "1 cut to the first 200 tokens (--seq-len) (line 3)",
        "2 left out: the two sides do not differ within the first 200 tokens (--seq-len) "
        "(first at line 4)",
        "1 left out: the two sides answer different prompts (line 6)",
    ]


@pytest.mark.parametrize(
    "record, message",
    [
        ({"prompt": "Q", "completion": "A"}, 'but found "prompt", "completion"'),
        (PLAIN | {"chosen": 1}, "must each be a text"),
        (PLAIN | {"prompt": None, "question": "Q"}, "prompt=question"),
        ({key: x[1:] for key, x in WHOLE.items()}, 'it has no "prompt"'),
        (WHOLE | {"prompt": "Another"}, "not the question"),
        ({"system": "", "question": "Q?", "chosen": "It is", "rejected": "It was"}, "prompt=quest"),
        ({"asked": "Is it?", "chosen": "It is", "rejected": "It was"}, "prompt=question"),
        (PLAIN | {"prompt": turns("Q", "maybe")}, "ends with an answer already"),
    ],
)
def test_what_is_no_pair_is_refused(load, record, message):
    with pytest.raises(llm.InputError, match=f"line 2: .*{message}"):
        load(PLAIN, record)


def test_dpo_has_its_own_default_rate_and_its_own_beta():
    assert settings.parse(["--model=m", "--objective=dpo"], True).learning_rate == 1e-6
    assert "--adam-betas" in run("plan", model="m", beta=0.9).err


@pytest.mark.compiler
def test_plan_compiles_both_sides_for_no_more_host_memory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(llm_models.LLAMA))
    paired, plain = (
        json.loads(run("plan", "--json", model=tmp_path, objective=name, batch_size=rows).out)
        for name, rows in [("dpo", 32), ("sft", 64)]
    )
    assert paired["host_bytes"] == plain["host_bytes"]
    assert paired["device_bytes"] == pytest.approx(plain["device_bytes"], rel=0.1)
