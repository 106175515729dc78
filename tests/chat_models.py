"""Tiny chat models. Their templates lay conversations out as the named families do."""

import json

import tokenizers

import llm_models
from jaxoffload import llm

SPECIAL = ["<s>", "</s>", "<|start|>", "<|body|>", "<|end|>", "[INST]", "[/INST]"]
# Only the families that use these have them.
RARE = ["<|channel>", "<channel|>", "<|result>", "[THINK]", "[/THINK]", "<|channel|>"]
ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
OPENS_REASONING = ASK.replace("\n", "\n<think>\n")
EACH = "{% for m in messages %}"
END = "<|end|>\n{% endfor %}"
TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
CALLS = "{% for c in m.tool_calls %}<tool>{{ c.function.name }}{{ c.function.arguments | tojson }}"
CALLS += "{% endfor %}"
# Reasoning stays only after the last question, and the last turn always has a block for it.
RECENT_REASONING = (
    TOOLS
    + EACH
    + "{% set old, _, said = m.content.rpartition('</think>') %}<|start|>{{ m.role }}\n"
    + "{% set thought = m.reasoning_content or old.replace('<think>', '') | trim %}"
    + "{% set is_recent = 'user' not in messages[loop.index0:] | map(attribute='role') %}"
    + "{% if m.role == 'assistant' and is_recent and (thought or loop.last) %}"
    + "<think>\n{{ thought }}\n</think>\n\n{% endif %}{{ said.lstrip('\n') }}"
    + CALLS
    + END
)
TEMPLATES = {
    # A default system prompt, and no tools, as in SmolLM2.
    "chatml": "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}"
    + EACH
    + "<|start|>{{ m.role }}\n{{ m.content }}"
    + END
    + ASK,
    "qwen2": TOOLS + EACH + "<|start|>{{ m.role }}\n{{ m.content }}" + CALLS + END + ASK,
    "qwen3": RECENT_REASONING
    + ASK.replace("\n", "\n{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"),
    "qwen3-thinking": RECENT_REASONING + OPENS_REASONING,
    # Every turn loses its reasoning, though the prompt opens a block for it.
    "r1": EACH
    + "<|start|>{{ m.role }}\n{{ m.content.rpartition('</think>')[2] }}"
    + END
    + OPENS_REASONING,
    # The prompt opens a block that finished turns lack.
    "qwq": EACH + "<|start|>{{ m.role }}\n{{ m.content }}" + CALLS + END + OPENS_REASONING,
    # Its own first token, trimmed contents, quoted results, and a call in place of the text.
    "llama3": "{{ bos_token }}"
    + TOOLS
    + EACH
    + "<|start|>{{ m.role }}<|body|>\n\n{% if 'tool_calls' in m %}"
    + CALLS
    + "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}"
    + "<|end|>{% endfor %}"
    + "{% if add_generation_prompt %}<|start|>assistant<|body|>\n\n{% endif %}",
    # No prompt for the answer. The tools precede the last question, and the system prompt shows
    # only while that comes last.
    "mistral": "{{ bos_token }}"
    + EACH
    + "{% if m.role == 'user' %}"
    + "{% if tools and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    + "{{ tools | tojson }}{% endif %}[INST] {% if loop.last and messages[0].role == 'system' %}"
    + "{{ messages[0].content }}: {% endif %}{{ m.content }}[/INST]"
    + "{% elif m.role == 'tool' %}[INST]={{ m.content }}[/INST]"
    + "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim }}"
    + CALLS
    + "</s>{% endif %}{% endfor %}",
    # Another name for the assistant, and the system prompt within the first question.
    "gemma": "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    + "<|start|>{{ 'user' if m.role == 'user' else 'model' }}\n"
    + "{{ messages[0].content + '\n\n' if loop.first and messages[0].role == 'system' }}"
    + "{{ m.content | trim }}"
    + END
    + ASK.replace("assistant", "model"),
    # Results stand within the model's turn, which a call leaves open. Thinking is off unless it is
    # asked for, and then the prompt has an empty channel. After a result, it opens one.
    "gemma4": "{{ bos_token }}{{ '!' if enable_thinking }}"
    + TOOLS
    + EACH
    + "{% if m.role == 'tool' %}{{ m.content }}<|body|>{% else %}"
    + "{% if loop.first or loop.previtem.role != 'tool' %}"
    + "<|start|>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
    + "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    + "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    + CALLS
    + "{{ m.content.rpartition('<channel|>')[2] | trim }}"
    + "{{ '<|result>' if m.tool_calls else '<|end|>\n' }}{% endif %}{% endfor %}"
    + "{% if add_generation_prompt and messages[-1].role == 'tool' %}"
    + "{{ '<|channel>thought\n' if enable_thinking }}{% elif add_generation_prompt %}"
    + "<|start|>model\n{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}",
    # Reasoning is a part of the content, between special tokens, and stays in the history.
    "ministral": "{{ bos_token }}[THINK] first.{{ tools | tojson if tools }}"
    + EACH
    + "{% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% else %}"
    + "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
    + "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}"
    + CALLS
    + "</s>{% endif %}{% endfor %}",
    # Reasoning is a message of its own, which later turns drop. Only the last answer ends the text.
    "harmony": TOOLS
    + EACH
    + "{% set is_recent = 'user' not in messages[loop.index:] | map(attribute='role') %}"
    + "{% if 'thinking' in m and is_recent %}"
    + "<|start|>assistant<|channel|>analysis<|body|>{{ m.thinking }}<|end|>{% endif %}"
    + "<|start|>{{ m.role }}{% if m.tool_calls %}"
    + CALLS
    + "<|result>{% elif m.role == 'assistant' %}<|channel|>final<|body|>{{ m.content }}"
    + "{{ '</s>' if loop.last else '<|end|>' }}"
    + "{% else %}<|body|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + ASK.replace("\n", ""),
    # The end-of-text token follows a finished conversation, but is not what ends a turn.
    "phi3": EACH
    + "<|start|>{{ m.role }}\n{{ m.content }}"
    + END
    + "{{ '<|start|>assistant\n' if add_generation_prompt else eos_token }}",
    # The last answer ends with another token than the earlier ones.
    "olmo3": EACH
    + "<|start|>{{ m.role }}\n{{ m.content }}"
    + "{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>\n' }}{% endfor %}"
    + ASK.replace("\n", "\n<think>"),
    # A date, a system turn that never ends, and reasoning only as a part of the content.
    "smollm3": "<|start|>{{ strftime_now('%B %d, %Y') }} Use <think>.\n"
    + EACH
    + "<|start|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}"
    + END
    + ASK,
    # A date, and the end-of-text token after every turn.
    "granite": "{% set today = strftime_now('%B %d, %Y') + eos_token %}{{ today }}\n"
    + EACH
    + "<|start|>{{ m.role }}<|body|>{{ m.content }}</s>\n{% endfor %}"
    + ASK.replace("\n", "<|body|>"),
    "dated": "{{ strftime_now('%-d %b %Y, %H:%M') }}" + EACH + "{{ m.content }}" + END,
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
    special = SPECIAL + RARE * (template in ("gemma4", "ministral", "harmony"))
    vocabulary = {x: i for i, x in enumerate([*letters, *map("".join, merges), *special])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    first, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    document = {
        "version": "1.0",
        "added_tokens": [
            flags | {"id": vocabulary[x], "content": x, "special": True} for x in special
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
