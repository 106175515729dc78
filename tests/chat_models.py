"""Tiny chat models. Their templates lay conversations out as the named families do."""

import json

import tokenizers

import llm_models
from jaxoffload import llm

SPECIAL = ["<s>", "</s>", "<|start|>", "<|body|>", "<|end|>", "[INST]", "[/INST]"]
TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
EACH = "{% for m in messages %}"
TEMPLATES = {
    # A default system prompt, as in Qwen2 and SmolLM2. Tool calls follow the content.
    "chatml": "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}"
    + EACH
    + "<|start|>{{ m.role }}\n{{ m.content }}"
    + "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    + ASK,
    # Its own first token, and trimmed contents.
    "llama3": "{{ bos_token }}"
    + EACH
    + "<|start|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|end|>{% endfor %}"
    + "{% if add_generation_prompt %}<|start|>assistant<|body|>\n\n{% endif %}",
    # Earlier turns lose their reasoning, and the last one always has a block for it.
    "qwen3": EACH
    + "{% set before, _, answer = m.content.rpartition('</think>') %}<|start|>{{ m.role }}\n"
    + "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% if loop.last %}"
    + "<think>{{ before.removeprefix('<think>') }}</think>{% endif %}{{ answer }}{% endif %}"
    + "<|end|>\n{% endfor %}"
    + ASK,
    # No prompt for the answer, and the system prompt only in a user's message that comes last.
    "mistral": "{{ bos_token }}"
    + EACH
    + "{% if m.role == 'user' %}[INST] {% if loop.last and messages[0].role == 'system' %}"
    + "{{ messages[0].content }}: {% endif %}{{ m.content }}[/INST]"
    + "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim }}</s>{% endif %}{% endfor %}",
    # The prompt opens a block that finished turns lack.
    "thinking": EACH + TURN + "{% endfor %}" + ASK.replace("\n", "\n<think>"),
    # It reads the contents, which marks would disturb.
    "counting": EACH
    + "<|start|>{{ m.role }}{{ m.content | length if m.role == 'user' }}\n"
    + "{{ m.content }}<|end|>\n{% endfor %}"
    + ASK,
    # No special token at all.
    "bare": EACH
    + "{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
}


def tokenizer(template="chatml"):
    """Bytes and a few merges. It puts <s> before plain text."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "y"), ("e", "s"), ("Ċ", "Ċ")]
    vocabulary = {x: i for i, x in enumerate([*letters, *map("".join, merges), *SPECIAL])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    first, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    document = {
        "version": "1.0",
        "added_tokens": [
            flags | {"id": vocabulary[x], "content": x, "special": True} for x in SPECIAL
        ],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, {"Sequence": text}],
            "pair": [first, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [vocabulary["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(map(" ".join, merges))},
    }
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"chat_template": TEMPLATES[template]} if template else {}
    return llm.Tokenizer(document, settings, {"eos_token_id": vocabulary["</s>"]})


def write_model(folder, template="chatml"):
    """With random weights."""
    model = llm.describe(llm_models.LLAMA | {"hidden_size": 32, "intermediate_size": 64})
    llm.export(folder, model, model.random_params(), tokenizer(template))
    return folder


def chat(*contents, system=None):
    """The user and the assistant take turns."""
    opening = [{"role": "system", "content": system}] if system else []
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
    return {"messages": opening + turns}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
