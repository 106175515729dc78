"""Logits, tokens and chats against transformers, from its folders and in our exports."""

import copy
import json

import jax
import numpy as np
import pytest

import command
import llm_models
from jaxoffload import llm
from llm_models import CHAT, TINY

pytestmark = pytest.mark.transformers


def their_class(document):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "text_config" in document else AutoModelForCausalLM


def assert_logits_agree(source, model, params, tokens):
    import torch

    theirs, report = their_class(model.document).from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        want = theirs(torch.tensor(tokens, dtype=torch.long)).logits.numpy()
    np.testing.assert_allclose(model.logits(params, tokens), want, 0, 1e-3, equal_nan=False)
    return theirs


def assert_tokenizers_agree(source, tokenizer):
    from transformers import AutoTokenizer

    theirs, text = AutoTokenizer.from_pretrained(source), "Où est la 图书馆?\n  It's 12 km."
    assert theirs(text)["input_ids"] == tokenizer.encode(text, add_special_tokens=True).tolist()
    assert theirs.eos_token_id == tokenizer.eos_ids[0]
    assert theirs.chat_template == tokenizer.chat_template
    if tokenizer.chat_template:
        want = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode(tokenizer.render_chat(CHAT, True)).tolist() == want


@pytest.fixture(scope="module", params=TINY)
def written(request, tmp_path_factory):
    """A folder that transformers wrote, with every weight disturbed, and its model."""
    import tokenizers
    import torch
    import transformers

    folder, document = tmp_path_factory.mktemp("model"), copy.deepcopy(TINY[request.param])
    torch.manual_seed(0)
    theirs = their_class(document).from_config(transformers.AutoConfig.for_model(**document))
    # With more noise, or with Gemma 4's unscaled scores, a deep model is chaotic: PyTorch's own
    # gradients then move past the tolerance when its weights move by one float32 step.
    noise = 0.2 if theirs.config.get_text_config().num_hidden_layers < 4 else 0.1
    for name, weight in theirs.state_dict().items():
        weight += noise * torch.randn_like(weight)
        if name.endswith("q_norm.weight") and request.param == "gemma4":
            weight /= 8
        if name.endswith("A_log"):  # A slow decay would carry a leak far into the next example.
            weight.copy_(torch.linspace(-7, 1, len(weight)))
    theirs.generation_config.max_new_tokens = 9
    theirs.save_pretrained(folder, max_shard_size="40KB")
    ours = llm_models.tokenizer()
    inner = tokenizers.Tokenizer.from_str(json.dumps(ours.document))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **ours.settings)
    fast.save_pretrained(folder)
    return folder, theirs.eval()


def test_logits_agree_both_ways(written, tmp_path):
    model, params, tokenizer = llm.load(written[0])
    tokens = np.random.default_rng(0).integers(260, size=(2, min(model.config.context, 150)))
    assert_logits_agree(written[0], model, params, tokens)

    params = jax.tree.map(lambda x: 0.9 * np.asarray(x), params)
    llm.export(tmp_path, model, params, tokenizer, shard_bytes=40000)
    exported = assert_logits_agree(tmp_path, model, params, tokens)
    assert type(exported) is type(written[1]) and exported.generation_config.max_new_tokens == 9
    assert_tokenizers_agree(tmp_path, tokenizer)


def test_a_packed_batch_has_the_loss_and_gradients_of_its_examples_alone(written, tmp_path):
    import torch

    (model, params, tokenizer), theirs = llm.load(written[0]), written[1]
    lengths = [[3, 70, 1, 2, 54], [64, 66]] if model.config.context > 48 else [[3, 20, 7], [30]]
    params, batch = jax.tree.map(np.asarray, params), llm_models.packed(lengths, 260)
    batch["tokens"][0, 5] = 0  # Some families pad with it, and do not train its embedding.

    def loss_and_log_probs(params):
        return model.loss(params, batch), model.log_probs(params, batch)

    (loss, log_probs), grads = jax.jit(jax.value_and_grad(loss_and_log_probs, has_aux=True))(params)
    tokens, targets = (torch.tensor(batch[key]).long().ravel() for key in ("tokens", "targets"))
    examples = tokens.split([length for row in lengths for length in row])
    logits = torch.cat([theirs(example[None]).logits[0] for example in examples])
    each = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    (want := each[targets >= 0].mean()).backward()
    assert loss == pytest.approx(want.item(), rel=1e-5)
    counts = batch["targets"] >= 0
    np.testing.assert_allclose(-log_probs[counts], each.detach()[counts.ravel()], 0, 1e-4)

    llm.export(tmp_path, model, grads, tokenizer)
    ours = their_class(model.document).from_pretrained(tmp_path).state_dict()
    trained = {key: x.grad for key, x in theirs.named_parameters() if x.grad is not None}
    assert len(trained) >= len(jax.tree.leaves(params)) - len(model.config.stacks)
    for key, want in trained.items():
        np.testing.assert_allclose(ours[key], want, 1e-4, 1e-5, False, err_msg=key)


# The other families differ from Llama only in what the tests above check.
@pytest.mark.parametrize(
    "written",
    [
        "qwen3_5",
        "gemma3",
        "gemma4",
        "olmo3",
        "smollm3",
        "granite",
        "phi3",
        "ministral3",
        *llm_models.MIXTURES,
    ],
    indirect=True,
)
def test_a_finetune_in_the_headline_layout_learns_and_exports(written, tmp_path):
    """In bfloat16, streamed, on the direct route, with packed state."""
    import torch

    (data := tmp_path / "data.txt").write_text("The tide turns at noon. " * 3)
    flags = {"dtype": "bfloat16", "transfer": "direct", "state_dtype": "int8", "steps": 5}
    flags |= {"model": written[0], "data": data, "output": tmp_path / "out", "learning_rate": 0.01}
    result = command.run("finetune", "--stream-params", **flags)
    assert result.status == 0, result.err

    tuned, report = their_class(written[1].config.to_dict()).from_pretrained(
        flags["output"], output_loading_info=True
    )
    assert type(tuned) is type(written[1]) and not any(report.values())
    tokenizer = llm.load_tokenizer(written[0])
    ids = torch.tensor([[*tokenizer.encode(data.read_text()), tokenizer.eos_ids[0]]]).long()
    before, after = (x(ids, labels=ids).loss.item() for x in (written[1], tuned))
    assert command.metrics(flags["output"])[0]["loss"] == pytest.approx(before, rel=0.02)
    assert after < 0.9 * before
    untrained = ("vis", "projector", "layer_scalar")
    for key, weight in written[1].state_dict().items():
        is_same = torch.allclose(weight, tuned.state_dict()[key], 2**-15, 0)
        assert is_same == any(part in key for part in untrained), key


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_a_head_that_differs_from_its_tied_embedding_is_loaded_untied(name, tmp_path):
    untied = llm.describe(TINY[name] | {"tie_word_embeddings": False})
    llm.export(tmp_path, untied, llm_models.weights(untied), llm_models.tokenizer())
    (tmp_path / "config.json").write_text(json.dumps(TINY[name]))
    model, params, tokenizer = llm.load(tmp_path)
    llm.export(tmp_path / "ours", model, params, tokenizer)
    for folder in (tmp_path, tmp_path / "ours"):
        assert_logits_agree(folder, model, params, np.arange(20)[None])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_real_models_agree_both_ways(name, tmp_path):
    model, params, tokenizer = llm.load(name)
    tokens = tokenizer.encode("The capital of France is Paris, and that of Italy is Rome.")[None]
    assert_logits_agree(name, model, params, tokens)
    assert_tokenizers_agree(name, tokenizer)

    params["final_norm"] = jax.tree.map(lambda x: np.asarray(x) / 2, params["final_norm"])
    llm.export(tmp_path, model, params, tokenizer)
    assert_logits_agree(tmp_path, model, params, tokens)
    assert_tokenizers_agree(tmp_path, tokenizer)
