"""From a user's file to batches: what the loss covers, what is refused, and how rows are packed."""

import datetime
import functools
import itertools
import json
import lzma
from collections import Counter

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import chat_models
from chat_models import chat, jsonl
from jaxoffload import llm
from jaxoffload.finetune.data import chat as templates
from jaxoffload.finetune.data import dataset, packing, text_files, tokenizing
from jaxoffload.finetune.data.finding import Selection
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.llm import InputError

tokenizer = functools.cache(chat_models.tokenizer)
CLEAN = [chat("Où?", "Ici\u2028même."), {"prompt": "2+2=", "completion": "4"}, {"text": "a\n\nb"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"port": "string"}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
CALLED = '<tool>tide{"port": "Oban"}'
PAIR = {"prompt": "a", "completion": "b"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder, date = tmp_path_factory.mktemp("data"), datetime.date(2001, 2, 3)

    def load(contents, template="chatml", most=4096, name="data.jsonl", encoding=None, **options):
        contents = jsonl(contents) if isinstance(contents, list) else contents
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        model = tokenizer(template) if isinstance(template, str | None) else template
        ours = Encoder(model, "tiny", most, date, options.get("chat_template", True))
        return dataset.load(Selection([folder / name], encoding), ours)

    return load


def split(data, length, share, seed):
    return [packing.Rows(data, x, length) for x in packing.hold_out(data, share, seed)]


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


def asking(*messages, **more):
    """A record in which these messages follow a question."""
    return {"messages": [said("user", "a"), *messages], **more}


def shown(data):
    """Each sequence as text, with «» around what the loss covers."""
    sequences = []
    for start, stop in itertools.pairwise(data.bounds):
        runs = itertools.groupby(range(start, stop), lambda i: data.taught[i])
        texts = [
            (is_taught, tokenizer("gemma4").decode(data.ids[list(run)])) for is_taught, run in runs
        ]
        sequences.append("".join(f"«{text}»" if is_taught else text for is_taught, text in texts))
    return sequences


@pytest.mark.parametrize(
    "template, record, expected",
    [
        (
            "chatml",
            chat("assistant", "user", ".", "assistant\n"),
            "<|start|>system\nBe kind.<|end|>\n<|start|>user\nassistant<|end|>\n"
            "<|start|>assistant\n«user<|end|>»\n<|start|>user\n.<|end|>\n"
            "<|start|>assistant\n«assistant\n<|end|>»",
        ),
        (
            "llama3",
            chat(" a ", ".", "c", " b\n", "unanswered"),
            # The two line breaks are one token at a prompt's end, and two within the history.
            "<s><|start|>user<|body|>\n\na<|end|><|start|>assistant<|body|>\n\n«.<|end|>» | "
            "<s><|start|>user<|body|>\n\na<|end|><|start|>assistant<|body|>\n\n.<|end|>"
            "<|start|>user<|body|>\n\nc<|end|><|start|>assistant<|body|>\n\n«b<|end|>»",
        ),
        (
            "qwen3",
            chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}},
            "<|start|>user\na<|end|>\n<|start|>assistant\n<think>\n\n</think>\n\n«b<|end|>»",
        ),
        (
            "r1",
            chat("a", "<think>x</think>b"),
            "<|start|>user\na<|end|>\n<|start|>assistant\n<think>\n«x</think>b<|end|>»",
        ),
        (
            "r1",
            chat("a", "b</think>b"),
            "<|start|>user\na<|end|>\n<|start|>assistant\n<think>\n«b</think>b<|end|>»",
        ),
        (
            "mistral",
            chat("a", "yes", "c", "d", system="S"),
            "<s>[INST] S: a[/INST]« yes</s>» | "
            "<s>[INST] a[/INST] yes</s>[INST] S: c[/INST]« d</s>»",
        ),
        ("dated", chat("a", "b"), "3 Feb 2001, 00:00a<|end|>\n«b<|end|>»"),
        ("mistral", PAIR | {"system": "S"}, "<s>[INST] S: a[/INST]« b</s>»"),
        ("mistral", PAIR | {"prompt": chat("a")["messages"]}, "<s>[INST] a[/INST]« b</s>»"),
        ("mistral", {"text": "See [/INST] here."}, "<s>«See [/INST] here.</s>»"),
        (
            "counting",
            chat("a", "b", "cc", "d"),
            "<|start|>user1\na<|end|>\n<|start|>assistant\n«b<|end|>»\n"
            "<|start|>user2\ncc<|end|>\n<|start|>assistant\n«d<|end|>»",
        ),
        (
            "bare",
            chat("a", "b", "c", "d"),
            "user:a\nassistant:«b</s>» | user:a\nassistant:b\nuser:c\nassistant:«d</s>»",
        ),
        ("bare", {"messages": chat("a", "b")["messages"][1:]}, "assistant:«b</s>»"),
        (
            "mistral",
            {
                "prompt": chat("a", "b", "c")["messages"],
                "completion": chat("", "d")["messages"][1:],
            },
            "<s>[INST] a[/INST] b</s>[INST] c[/INST]« d</s>»",
        ),
        (
            "mistral",
            chat([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "c"),
            "<s>[INST] ab[/INST]« c</s>»",
        ),
        (
            "granite",
            chat("a", "b"),
            "February 03, 2001</s>\n<|start|>user<|body|>a</s>\n<|start|>assistant<|body|>«b</s>»",
        ),
        (
            "gemma",
            asking(said("model", "b")),
            "<s><|start|>user\na<|end|>\n<|start|>model\n«b<|end|>»",
        ),
        (
            "gemma4",
            chat("a", "<|channel>thought\nx\n<channel|>b"),
            "<s>!<|start|>user\na<|end|>\n<|start|>model\n«<|channel>thought\nx\n<channel|>b<|end|>»",
        ),
        (
            "ministral",
            chat("a", [{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "b"}]),
            "<s>[THINK] first.[INST]a[/INST]«[THINK]x[/THINK]b</s>»",
        ),
        (None, {"prompt": "Is it?", "completion": " yes"}, "<s>Is it?« yes</s>»"),
        (None, {"prompt": "Is it? ", "completion": "yes"}, "<s>Is it? «yes</s>»"),
        (None, {"text": "Some text"}, "<s>«Some text</s>»"),
    ],
)
def test_the_loss_covers_the_answers_and_what_ends_them(load, template, record, expected):
    assert " | ".join(shown(load([record], template))) == expected


@functools.cache
def judge(template):
    ours = tokenizer(template)
    inner = tokenizers.Tokenizer.from_str(json.dumps(ours.document))
    dated = ours.chat_template.replace("strftime_now('%B %d, %Y')", "'February 03, 2001'")
    settings = ours.settings | {"chat_template": dated}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)


WITH_TOOLS = ["qwen2", "qwen3", "qwen3-thinking", "llama3", "mistral", "gemma4", "ministral"]
WITH_TOOLS += ["harmony"]
OPEN_THE_BLOCK = ["qwen3-thinking", "r1", "qwq", "olmo3"]
REASONERS = ["qwen3", "gemma4", "ministral", "smollm3", "harmony", *OPEN_THE_BLOCK]
WORDS = st.lists(st.sampled_from(["a", " y", "e", "s", "é", "\n", "<b>", "<t", '"']), max_size=3)


def generated(template, thought, words, calls, is_open):
    """What a model of the family writes. `is_open`: Gemma 4's prompt has opened its channel."""
    block = f"<think>\n{thought}\n</think>\n\n" * bool(thought or template.startswith("qwen3"))
    if template == "gemma4":
        block = "<|channel>thought\n" * (not is_open) + f"{thought}\n" * bool(thought)
        block = (block + "<channel|>") * bool(thought or is_open)
        return block + (CALLED + "<|result>" if calls else words.strip() + "<|end|>")
    if template == "harmony":
        block = f"<|channel|>analysis<|body|>{thought}<|end|><|start|>assistant" * bool(thought)
        return block + (CALLED + "<|result>" if calls else f"<|channel|>final<|body|>{words}</s>")
    if template == "ministral":
        block = f"[THINK]{thought}[/THINK]" * bool(thought)
    elif template in OPEN_THE_BLOCK:
        block = block.removeprefix("<think>" if template == "olmo3" else "<think>\n")
    if template.startswith("qwen3"):
        words = words.lstrip("\n")
    elif template in ("llama3", "mistral", "gemma"):
        words = " " * (template == "mistral") + words.strip()
    stop = "</s>" if template in ("mistral", "ministral", "bare", "olmo3", "granite") else "<|end|>"
    return block + words + CALLED * len(calls) + stop


@st.composite
def conversations(draw, template):
    """A record, the arguments that a server would ask with, and what each answer should be."""
    text = lambda: draw(WORDS.map("".join))
    filled = lambda: draw(WORDS.map("".join).filter(str.strip))
    tools = TOOLS if template in WITH_TOOLS and draw(st.booleans()) else None
    messages, turns = [said("system", "S")] * draw(st.booleans()), {}
    served = messages.copy()
    for _ in range(draw(st.integers(1, 3))):
        messages.append(said("user", filled()))
        served.append(messages[-1])
        for calls in [[CALL]] * draw(st.integers(0, 2 * bool(tools))) + [[]]:
            words = "" if calls and template in ("llama3", "gemma4", "harmony") else text()
            words = words if calls else filled()
            thought = text().strip() if template in REASONERS else ""
            words = words.lstrip("\n") if thought else words
            message = said("assistant", f"<think>\n{thought}\n</think>\n\n" * bool(thought) + words)
            native = apart = said("assistant", words, reasoning_content=thought)
            if thought and draw(st.booleans()):
                message = apart
            if template == "ministral":
                parts = [{"thinking": thought}] * bool(thought) + [{"text": words}]
                native = said("assistant", parts)
            elif template == "harmony":
                native = said("assistant", words) | ({"thinking": thought} if thought else {})
            elif template != "gemma4":
                native = message
            turns[len(messages)] = thought, words, calls
            if len(turns) > 1 and draw(st.integers(0, 4)) == 4:
                message["weight"], _ = 0, turns.popitem()
            result = [said("tool", text())] * len(calls)
            called = {"tool_calls": calls} if calls else {}
            messages += [message | called, *result]
            served += [native | called, *result]
    thinks = any(thought for thought, _, _ in turns.values())
    answers = {
        at: generated(template, *turn, thinks and messages[at - 1]["role"] == "tool")
        for at, turn in turns.items()
    }
    options = {"tools": tools} | ({"enable_thinking": True} if thinks else {})
    return {"messages": messages, "tools": tools}, served, options, answers


@pytest.mark.parametrize("template", sorted(chat_models.TEMPLATES.keys() - {"dated", "counting"}))
@settings(max_examples=20)
@given(drawn=st.data())
def test_each_answer_is_taught_whole_after_what_the_model_reads_when_asked(load, template, drawn):
    record, served, options, answers = drawn.draw(conversations(template))
    expected, sequences = [], 0
    for index, answer in answers.items():
        prompt = judge(template).apply_chat_template(
            served[:index], add_generation_prompt=True, **options
        )["input_ids"]
        before = [*itertools.chain(*expected[-1])] if expected else [None]
        sequences += prompt[: len(before)] != before
        expected.append((prompt, judge(template).encode(answer, add_special_tokens=False)))

    data, found = load([record], template), []
    for start, stop in itertools.pairwise(data.bounds):
        edges = start + np.flatnonzero(np.diff(data.taught[start:stop], prepend=0, append=0))
        found += [
            (data.ids[start:a].tolist(), data.ids[a:b].tolist()) for a, b in edges.reshape(-1, 2)
        ]
    assert found == expected
    assert len(data.lengths) == sequences and data.stops == {ids[-1] for _, ids in expected}


def test_a_prompt_and_a_completion_may_bypass_the_template(load):
    assert shown(load([PAIR], chat_template=False)) == ["<s>a«b</s>»"]


def test_an_answer_gains_no_space_from_a_tokenizer_that_starts_texts_with_one(load):
    ours = tokenizer(None)
    prepend = {"normalizer": {"type": "Prepend", "prepend": " "}}
    spacing = llm.Tokenizer(ours.document | prepend, ours.settings)
    assert shown(load([{"prompt": "Is it? ", "completion": "yes"}], spacing)) == [
        "<s> Is it? «yes</s>»"
    ]


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_a_special_token_that_depends_on_its_neighbours_reads_as_in_the_whole_text(load, flag):
    ours, record = tokenizer("chatml"), chat("a ", " b ", "c", "d")
    added = [x | {flag: x["content"] != "<|end|>"} for x in ours.document["added_tokens"]]
    changes = {"added_tokens": added, "normalizer": {"type": "Prepend", "prepend": " "}}
    template = ours.chat_template.replace("<|start|>", "{{ ' ' if loop else 'x' }}<|start|>")
    other = llm.Tokenizer(ours.document | changes, ours.settings | {"chat_template": template})
    prompt = other.encode(other.render_chat(record["messages"][:3], True))
    data = load([record], other)
    assert data.ids[data.bounds[-2] :][: len(prompt)].tolist() == prompt.tolist()


@pytest.mark.parametrize(
    "code",
    [
        "messages[0].__class__.mro()",
        "messages[0].clear()",
        "messages.pop()",
        "'{0.__class__.x}'.format(1)",
    ],
)
def test_a_template_stays_in_its_sandbox(code):
    ours = tokenizer("chatml")
    other = llm.Tokenizer(
        ours.document, {"chat_template": "{{ messages.copy() }}{{ " + code + " }}"}
    )
    render = templates.renderer(other, datetime.date.min)
    for _ in range(2):  # The second time, the sandbox's verdict is remembered.
        with pytest.raises(InputError, match="unsafe"):
            render(chat("a")["messages"])


def test_gemma_4_goes_on_after_a_result_even_if_its_template_would_open_the_turn_again(load):
    ours = tokenizer("gemma4")
    template = ours.chat_template.replace("loop.previtem.role != 'tool'", "true")
    other = llm.Tokenizer(ours.document, ours.settings | {"chat_template": template})
    assert shown(load([asking(CALLING, *RESULT)], other))[-1].endswith("<|body|>«Noon.<|end|>»")


def test_a_split_conversation_is_held_out_whole(load):
    data = load([chat(str(i), "b", "c", "d", "e", "f") for i in range(10)], "qwen3")
    _, held_out = split(data, 256, 0.2, seed=0)
    assert sorted(Counter(shown(data)[i][14] for i in held_out.sequences).values()) == [3, 3]
    assert data.notes[0].startswith("10 split into several sequences")


def test_unchanged_tokens_keep_the_digest_and_the_split_that_stored_runs_have(load):
    data = load([*[chat("a", "b", "c", str(i)) for i in range(9)], {"text": "t" * 200}], most=99)
    rows, held_out = split(data, 99, 0.3, seed=1)
    assert data.digest()[:16] == "c64a56ab279df9d8"
    assert (rows.sequences.tolist(), held_out.sequences.tolist()) == (
        [9, 10, 7, 5, 0, 1, 2, 6, 3],
        [8, 11, 4],
    )


LOGGED = {"arguments": '{"port": "Oban"}', "name": "tide"}
RESULT = [said("tool", '{"at": 12}'), said("assistant", "Noon.")]


@pytest.mark.parametrize(
    "record",
    [
        asking(said("assistant", None, tool_calls=[{"function": LOGGED}]), *RESULT, tools=TOOLS),
        asking(said("assistant", tool_calls=json.dumps([CALL])), *RESULT, tools=json.dumps(TOOLS)),
        asking(said("assistant", tool_calls=[LOGGED]), *RESULT, tools=[json.dumps(TOOLS[0])]),
        asking(
            said("assistant", function_call=LOGGED),
            said("function", {"at": 12}),
            RESULT[1] | {"tool_calls": []},
            functions=[TOOLS[0]["function"]],
        ),
        asking(
            said("assistant", tool_calls=[CALL]), *RESULT, chat_template_kwargs={"tools": TOOLS}
        ),
        {
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": '{"at": 12}'},
                {"from": "gpt", "value": "Noon."},
            ],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ],
)
def test_tool_data_reads_as_servers_log_it(load, record):
    clean = asking(said("assistant", tool_calls=[CALL]), *RESULT, tools=TOOLS)
    assert shown(load([record], "llama3")) == shown(load([clean], "llama3"))


@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"label": False}, {"loss_mask": 0}, {"masked": 1}]
)
def test_what_is_switched_off_is_not_taught(load, switch):
    turns = [said("assistant", "b", **switch), said("user", "c"), said("assistant", "d", train=1)]
    data = load([PAIR | switch, asking(*turns, label=True)], "mistral")
    assert shown(data) == ["<s>[INST] a[/INST] b</s>[INST] c[/INST]« d</s>»"]
    [(key, value)] = switch.items()
    assert data.notes == [f'1 left out: "{key}" is {json.dumps(value)} (line 1)']


def test_ignored_keys_are_named_once(load):
    record = asking(said("assistant", "b", mood="calm"), id=1, prompt="a", images=[], system=None)
    data = load([record, record, {"text": "c", "id": 2, "url": "u"}])
    assert data.notes == ['ignored keys: "id", "prompt", "images", "mood", "url"']


CALLING = said("assistant", tool_calls=[CALL])
TEMPLATED = "<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>"
THOUGHTFUL = said("assistant", "b", reasoning_content="x")


@pytest.mark.parametrize(
    "template, record, message",
    [
        ("chatml", chat("a", "b") | {"tools": TOOLS}, 'cannot show "tools"'),
        ("chatml", chat("a", "b") | {"documents": [{"text": "d"}]}, 'cannot show "documents"'),
        ("chatml", asking(CALLING | {"content": "tide"}), "message 2: .* cannot show a tool call"),
        ("chatml", asking(CALLING | {"weight": 0}, *RESULT), "cannot show a tool call"),
        ("llama3", asking(CALLING | {"content": "Oban"}), "text beside a tool call"),
        ("mistral", asking(said("developer", "a"), RESULT[1]), "cannot show the developer's text"),
        ("chatml", asking(THOUGHTFUL), 'cannot show "reasoning_content"'),
        ("qwen3", asking(THOUGHTFUL, enable_thinking=False), "turns thinking off"),
        (
            "qwen2",
            asking(said("assistant", function_call=LOGGED | {"arguments": "{"})),
            "arguments",
        ),
        ("chatml", PAIR | {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set"),
        ("chatml", PAIR | {"weight": 0.5}, '"weight" must be 0 or 1'),
        ("chatml", PAIR | {"images": ["a.png"]}, '"images" is not supported'),
        ("chatml", PAIR | {"input": "more"}, '"input" would be lost'),
        (None, PAIR | {"context": "more"}, '"context" would be lost'),
        (None, PAIR | {"system": "S"}, '"system" needs a conversation'),
        ("chatml", chat("a", "b", system="S") | {"system": "T"}, '"system" differs'),
        ("chatml", chat("a", "b") | {"completion": "c"}, '"completion" would be lost'),
        ("chatml", asking(said("user", "b", train=True)), "message 2 asks to be trained on"),
        ("chatml", {"prompt": "a", "text": "b"}, '"prompt" would be lost beside "text"'),
        ("chatml", {"text": "a", "label": 1}, '"label" must be true or false'),
        ("chatml", {"prompt": "a", "response": "b"}, 'found "prompt", "response".*--columns'),
        ("chatml", {"prompt": "a", "chosen": "b", "rejected": "c"}, "a preference pair"),
        ("chatml", {"instruction": "a", "output": "b", "text": "c"}, '"text" would be lost'),
        ("chatml", {"instruction": "a", "output": "b", "history": ["ab"]}, "must be pairs"),
        (None, {"instruction": "a", "output": "b"}, "no chat template"),
        ("gemma4", asking(THOUGHTFUL, enable_thinking=False), "turns thinking off"),
        ("qwq", {"text": "<|start|>user\na<|end|>\n<|start|>assistant\nb"}, "through a chat"),
        ("mistral", PAIR | {"prompt": "[INST] a[/INST]"}, "through a chat template"),
        (None, {"text": "<s>[INST] a[/INST] b</s>"}, "through a chat template"),
        ("qwq", PAIR | {"completion": TEMPLATED}, "through a chat template"),
        ("qwq", chat("a", TEMPLATED), "as from a chat template"),
        ("qwq", PAIR | {"completion": "b<|end|>"}, "as from a chat template"),
        (None, PAIR | {"completion": "b</s>"}, "as from a chat template"),
        ("qwq", {"instruction": "a", "output": TEMPLATED}, "through a chat template"),
        ("qwq", PAIR | {"completion": chat("z", "b")["messages"]}, 'not start with "prompt"'),
        ("qwq", PAIR | {"completion": str(chat("a", "b")["messages"])[:-9]}, "cut short"),
    ],
)
def test_a_record_that_cannot_be_taught_as_it_is_meant_is_refused(load, template, record, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        load([{"text": "a"}, record], template)


CONTENT = st.lists(
    st.sampled_from(["a", " y", "é😀", "\n", "user", "<|end|>", "</s>", "\ufdd01\ufdd1"])
).filter(lambda parts: "".join(parts).strip())


@given(st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3))
def test_any_contents_stay_text_and_only_answers_are_taught(load, turns):
    contents = ["".join(parts) for turn in turns for parts in turn]
    data = load([chat(*contents)])
    expected = "".join(f"{answer}<|end|>" for answer in contents[1::2])
    assert tokenizer().decode(data.ids[data.taught]) == expected
    assert tokenizer().decode(data.ids) + "\n" == tokenizer().render_chat(**chat(*contents))
    assert np.sum(data.ids == tokenizer().id_of("<|end|>")) == 1 + len(contents)
    assert tokenizer().id_of("</s>") not in data.ids
    assert bool(data.notes) == any("<" in content for content in contents)


@pytest.mark.parametrize("turn", [chat("q", "a")["messages"], [CALLING, RESULT[0]]])
def test_a_conversation_is_rendered_only_as_far_as_a_row_goes(load, turn, monkeypatch):
    render, sizes = templates.renderer(tokenizer("qwen2"), datetime.date.min), []
    counting = lambda messages, *a, **k: sizes.append(len(messages)) or render(messages, *a, **k)
    monkeypatch.setattr(templates, "renderer", lambda *_: counting)
    assert load([asking(*turn * 2000)], "qwen2", most=100).notes[0].startswith("1 cut")
    assert max(sizes) < 20
    monkeypatch.setattr(tokenizing, "MOST_ANSWERS", 5)
    with pytest.raises(InputError, match="limit of 5 answers"):
        load([asking(*turn * 6)], "qwen2")


def test_a_question_brings_a_history_that_reasoning_overfilled_back_into_the_row(load):
    turns = [CALLING | {"reasoning_content": "x" * 300}, *RESULT, *chat("b", "c")["messages"]]
    assert shown(load([asking(*turns)], "qwen3", most=200))[-1].endswith("c<|end|>»")


@pytest.mark.parametrize(
    "contents",
    [
        "\ufeff" + jsonl(CLEAN).replace("\n", "\r\n"),
        "\n \n" + jsonl(CLEAN).replace("\n", "\n\n").rstrip("\n"),
        "".join("\ufeff" + jsonl([record]) for record in CLEAN),
        jsonl(CLEAN).replace('"assistant"', '"Assistant "'),
        json.dumps(CLEAN),
        json.dumps(CLEAN, indent=2),
        jsonl(CLEAN).encode("utf-16"),
        jsonl(CLEAN).encode("utf-16-be"),
        jsonl([{"messages": None, "id": 7} | record for record in CLEAN]),
    ],
    ids=[
        "bom-crlf",
        "blank",
        "joined",
        "role",
        "array",
        "indented",
        "utf-16",
        "utf-16-be",
        "nulls",
    ],
)
@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_files_as_people_save_them_read_like_a_clean_one(load, contents, name):
    assert shown(load(contents, name=name)) == shown(load(CLEAN))


def test_another_encoding_is_refused_until_it_is_named(load):
    contents = jsonl([{"text": "a"}, {"text": "é"}]).encode("cp1252")
    with pytest.raises(InputError, match=r"line 2: it is not utf-8 text; name its --encoding"):
        load(contents)
    assert shown(load(contents, encoding="cp1252"))[1] == "<s>«é</s>»"


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"text": "a', "not valid JSON .The line ends within a string"),
        ('{"text": "a"', "not valid JSON"),
        ("prose", "not valid JSON"),
        ('"text"', "expected an object"),
        ('{"txt": "a"}', 'but found "txt"'),
        ('{"text": null}', 'found "text" .null'),
        ('{"text": 3}', '"text" must be a string, but is 3'),
        ('{"text": "a", "text": "b"}', "'text' has two values"),
        ('{"prompt": "a", "completion": 1}', '"completion" must be a string, but is 1'),
        ('{"text": "\\ud83d"}', "lone surrogate"),
        ('{"text": ' + "[" * 100_000, "nested too deeply"),
        ('{"messages": "a"}', "must be a list"),
        ('{"messages": [{"role": "bob", "content": "a"}]}', 'message 1: the role "bob"'),
        ('{"messages": [{"role": "user"}]}', '"content" must be a string'),
        (json.dumps(chat([{"type": "image"}], "a")), 'must be of type "text"'),
        (json.dumps({"text": "a" * text_files.MOST_CHARACTERS}), "limit of 4,000,000 characters"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("number", [1, 3])
def test_a_bad_line_is_refused_by_its_number(load, line, message, number):
    lines = ['{"text": "a"}', "", '{"text": "b"}']
    lines.insert(number - 1, line)
    with pytest.raises(InputError, match=f"chats, line {number}: .*{message}"):
        load("\r\n".join(lines), name="chats")


@pytest.mark.parametrize("start", [b'{"text": "', b"prose "])
def test_an_endless_line_is_refused_unread(load, start, monkeypatch):
    monkeypatch.setattr(text_files, "MOST_CHARACTERS", 1000)
    monkeypatch.setattr(text_files, "BLOCK", 100)
    undecodable = b"\xff"  # It would be refused for another reason.
    with pytest.raises(InputError, match="line 1: it is longer than the limit"):
        load(start + b"a" * 100_000 + undecodable, name="data")


def test_an_array_on_one_line_may_exceed_the_limit(load, monkeypatch):
    monkeypatch.setattr(text_files, "MOST_CHARACTERS", 100)
    monkeypatch.setattr(text_files, "BLOCK", 10)
    many = [{"text": str(i)} for i in range(200)]
    assert shown(load(json.dumps(many))) == [f"<s>«{i}</s>»" for i in range(200)]


@pytest.mark.parametrize(
    "contents, options, message",
    [
        ([chat("a", "b")], {"template": None}, "tiny has no chat template"),
        ("\n", {}, "nothing to train on: it is empty"),
        ([chat("a")], {}, "nothing to train on: 1 left out: no turn of the assistant"),
        ('[{"text": "a"},\n', {}, "line 2: the file ends within an array"),
        ("a\nb\0", {"name": "data.txt"}, "line 2: it has a NUL"),
        (lzma.compress(b"{}")[:-9], {"name": "data.jsonl.xz"}, "cannot read .* ended before"),
        (b"PK", {"name": "data.zip"}, "is a compressed .zip file"),
        (b"PAR1", {"name": "data.parquet"}, "cannot read .*data.parquet"),
        (lzma.compress(b"a"), {}, "the file is compressed or binary"),
        ("PK", {"name": "data.xlsx"}, "is a .xlsx file"),
    ],
)
def test_an_unusable_file_is_refused(load, contents, options, message):
    with pytest.raises(InputError, match=message):
        load(contents, **options)


def test_what_is_cut_or_left_out_is_counted(load):
    pair = lambda prompt, completion: {"prompt": "p" * prompt, "completion": "c" * completion}
    lines = [pair(3, 4), pair(3, 5), pair(8, 1), pair(9, 1), {"text": " "}, chat("q")]
    data = load(lines, most=8, chat_template=False)
    assert shown(data) == ["<s>ppp«cccc</s>»", "<s>ppp«ccccc»"] and data.examples == 6
    assert sorted(data.notes) == [
        "1 cut to the first 8 tokens (--seq-len) (line 2)",
        "1 left out: no text (line 5)",
        "1 left out: no turn of the assistant (line 6)",
        "2 left out: no answer within the first 8 tokens (--seq-len) (first at line 3)",
    ]


@pytest.mark.parametrize("template", ["chatml", None])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_cell_that_nobody_filled_in_teaches_nothing(load, template, blank):
    data = load([PAIR | {"completion": blank}, PAIR | {"prompt": blank}, PAIR], template)
    assert shown(data) == shown(load([PAIR], template))
    assert data.notes == [
        "1 left out: an empty answer (line 1)",
        "1 left out: an empty prompt (line 2)",
    ]


def test_an_empty_turn_is_left_out_in_every_form(load):
    alpaca = {"instruction": "Draw.", "input": "A gull", "output": ""}
    alpaca["text"] = "Task:\nDraw.\n\nGiven:\nA gull\n\nReply:\n"
    data = load([alpaca, chat("a", "", "c", "d"), chat("", "b"), PAIR])
    assert len(data.lengths) == 1 and data.notes[:2] == [
        "2 left out: an empty answer (first at line 1)",
        "1 left out: an empty prompt (line 3)",
    ]


def test_a_special_token_that_the_template_does_not_use_is_taught_as_itself(load):
    data, ours = load([chat("a", "[INST]<|start|>b")]), tokenizer()
    taught = data.ids[data.taught].tolist()
    assert taught[0] == ours.id_of("[INST]") and ours.id_of("<|start|>") not in taught
    assert ours.decode(taught) == "[INST]<|start|>b<|end|>"


@pytest.mark.parametrize("template, opening", [("gemma4", "<s>"), ("chatml", "")])
def test_plain_text_opens_as_the_template_does_if_the_tokenizer_adds_nothing(
    load, template, opening
):
    ours = tokenizer(template)
    other = llm.Tokenizer(ours.document | {"post_processor": None}, ours.settings)
    data = load([{"text": "ab"}, PAIR], other, chat_template=False)
    assert [x.replace("«", "") for x in shown(data)] == [f"{opening}ab</s>»"] * 2


@pytest.mark.parametrize("template, count", [("qwen3-thinking", 2), ("qwen2", 0)])
def test_answers_that_close_the_reasoning_at_once_are_counted(load, template, count):
    notes = load([PAIR, chat("a", "<think>\nx\n</think>\n\nb"), PAIR], template).notes
    assert [int(x[0]) for x in notes if "close <think> at once" in x] == [count] * bool(count)


def test_each_token_of_plain_text_is_taught_once(load, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK", 50)
    text = "[Chapter 1]\n" + "\n".join(f"Line {i} has </s> and {{braces}}." for i in range(30))
    data = load("\ufeff" + text.replace("\n", "\r\n") + "\r\n", most=16, name="book")
    assert tokenizer().decode(data.ids[data.taught]) == text + "</s>"
    assert data.examples == 1 and data.lengths.max() == 16
    assert np.sum(data.ids == tokenizer().id_of("</s>")) == 1


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 9))
def test_an_epoch_has_each_sequence_once_and_apart(load, lengths, size):
    texts = [chr(65 + i % 26) * length for i, length in enumerate(lengths)]
    data = load([{"text": text} for text in texts])
    rows, held_out = split(data, 32, 0.2, seed=0)
    epochs = packing.Epochs(len(rows), size, seed=0)
    batches = [held_out.batch(range(len(held_out)), len(held_out))]
    for step in range(epochs.steps, 2 * epochs.steps):
        batches += packing.micro_batches(rows, epochs.rows_of(step), 2, -(-epochs.rows // 2))

    found = []
    for batch in batches:
        assert np.array_equal(batch["weights"], batch["segments"] > 0)
        for row, segments in enumerate(batch["segments"]):
            for place in ((row, segments == i) for i in range(1, segments.max() + 1)):
                found.append(tokenizer().decode(batch["targets"][place]))
                assert tokenizer().decode(batch["tokens"][place]) == "<s>" + found[-1][:-4]
                assert batch["positions"][place].tolist() == list(range(place[1].sum()))
    assert sorted(found) == sorted(text + "</s>" for text in texts)
    assert len(held_out.sequences) == len(lengths) // 5 and epochs.rows <= size


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).integers(20, 900, 5000)
    filled = np.bincount(packing.pack(lengths, 2048), lengths)
    assert filled.max() <= 2048 and filled.mean() > 0.99 * 2048
