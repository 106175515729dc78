"""What a record means: a conversation, or text with or without a prompt.

A key that changes that meaning is honoured or refused. Any other is reported as ignored.
"""

import json
from typing import Any, NamedTuple, TypeAlias

from jaxoffload._errors import InputError
from jaxoffload.finetune.data import nested

Message: TypeAlias = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# Other names for those, most of them ShareGPT's.
ALIASES = dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
ALIASES |= {"human": "user", "function": "tool", "observation": "tool", "function_response": "tool"}
FORMS = (
    '"messages", "conversations", "prompt" and "completion", "instruction" and "output", or "text"'
)
# Keys that hold part of an example. Beside another form they may only repeat what it says.
PARTS = ["prompt", "completion", "text", "instruction", "input", "context", "history", "output"]
PARTS += ["response", "chosen", "rejected", "conversations", "reasoning_content"]
UNSUPPORTED = ["image", "images", "audio", "audios", "video", "videos", "input_ids", "labels"]
UNSUPPORTED += ["train_detail", "train_turns", "completion_mask", "assistant_masks"]
# Whether a record or a turn is taught, in the words of several trainers. "masked" says the reverse.
SWITCHES = (
    "weight",
    "label",
    "train",
    "training",
    "loss_mask",
    "step_loss_mask",
    "kto_tag",
    "masked",
)
VARIABLES = ("tools", "documents", "enable_thinking", "reasoning_effort")
# Arguments of the renderer, which a record must not set.
RESERVED = {"self", "messages", "conversations", "chat_template", "add_generation_prompt", "date"}
RESERVED |= {"continue_final_message", "return_assistant_tokens_mask", "tokenize"}
# All that a record's key can mean.
KEYS = {"messages", "system", "system_prompt", "functions", "chat_template_kwargs"}
KEYS |= {*PARTS, *SWITCHES, *VARIABLES} - {"context", "response"}
KINDS_OF_PART = ("text", "image", "image_url", "input_audio")
MOST_COLUMNS_NAMED = 30
EMPTY_PROMPT = "an empty prompt"
BESIDE_CONTENT = ("tool_calls", "reasoning_content")
SPEAKERS = {*ROLES, *ALIASES, "function_call"}


class Conversation(NamedTuple):
    """Messages for the chat template."""

    messages: list[Message]
    taught: list[int]  # The indices of the turns that the loss covers.
    variables: dict[str, Any]  # For the template, such as `tools`.


class Text(NamedTuple):
    """Text that no template applies to. The loss covers all but the prompt."""

    text: str
    prompt: str | None = None
    is_first: bool = True  # A long file comes in several blocks.
    is_last: bool = True


class LeftOut(NamedTuple):
    """A record that teaches nothing."""

    reason: str


Example: TypeAlias = Conversation | Text | LeftOut


def interpret(record: Any, is_chat: bool) -> tuple[Example, list[str]]:
    """The example and the keys that it ignores, or an InputError that says what is wrong.

    Args:
        is_chat: Whether a prompt and a completion that are strings make a conversation.
    """
    if not isinstance(record, dict):
        raise InputError(f"expected an object with {FORMS}, but found {_show(record)}")
    unread = _supported(record)  # Each key is popped as it is read.
    example = _example(unread, is_chat, record)
    if isinstance(example, Text):
        for key in ("system", "system_prompt", "functions", "chat_template_kwargs", *VARIABLES):
            if unread.get(key):
                raise InputError(f'"{key}" needs a conversation and a chat template')
    if not isinstance(unread.get("label", True), bool):  # 0 and 1 may be classes.
        raise InputError(
            f'"label" must be true or false, but is {_show(unread["label"])}. To drop it, pass '
            "--columns label="
        )
    if switch := _switched_off(unread):
        return LeftOut(f'"{switch}" is {_show(record[switch])}'), list(unread)
    if lack := _lack(example):
        return LeftOut(lack), list(unread)
    return example, list(unread)


def with_messages(record: Any) -> Any:
    """Reads the messages that a record has as text, as tables keep them, in any kind of file."""
    if not isinstance(record, dict):
        return record
    keys = record.keys() & {"messages", "conversations", "prompt", "completion", "text"}
    keys |= record.keys() & {"chosen", "rejected"}
    return record | {key: nested.messages(key, record[key], SPEAKERS) for key in sorted(keys)}


def role_of(message: Any) -> str | None:
    role = isinstance(message, dict) and (message.get("role") or message.get("from"))
    name = str(role).strip().lower()
    return ALIASES.get(name, name) if role else None


def text_of(message: dict[str, Any]) -> str:
    return str(message.get("content", message.get("value"))).strip()


def alpaca_prompt(unread: dict[str, Any]) -> list[Message]:
    """Its history, and then its instruction and input as one question."""
    pairs = _decoded("history", unread.pop("history", ""), list)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InputError(f'"history" must be pairs of a question and an answer: {_show(pairs)}')
    texts = [_string("history", text) for pair in pairs for text in pair]
    parts = [_string(key, unread.pop(key, "")) for key in ("instruction", "input")]
    texts.append("\n".join(filter(str.strip, parts)))
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def _lack(example: Conversation | Text) -> str | None:
    """A cell that nobody filled in would teach the model to stop at once, or to answer nothing."""
    if isinstance(example, Text):
        if not example.text.strip():
            return "an empty answer" if example.prompt else "no text"
        is_unasked = example.prompt is not None and not example.prompt.strip()
        return EMPTY_PROMPT if is_unasked else None
    if not example.taught:
        return "no turn of the assistant"
    for index in example.taught:
        answer = example.messages[index]
        if not (answer["content"].strip() or any(map(answer.get, BESIDE_CONTENT))):
            return "an empty answer"
    asked = example.messages[: example.taught[-1]]
    if any(x["role"] == "user" and not x["content"].strip() for x in asked):
        return EMPTY_PROMPT
    return None


def _example(unread: dict[str, Any], is_chat: bool, record: dict[str, Any]) -> Conversation | Text:
    if "messages" in unread:
        return _conversation(_decoded("messages", unread.pop("messages"), list), 0, unread)
    if unread.keys() & {"rejected", "preferred_output"}:
        raise InputError(
            "it is a preference pair, for --objective dpo. To teach only the chosen answer, pass "
            "--columns completion=chosen rejected="
        )
    if "completion" not in unread:
        if "conversations" in unread:
            return _sharegpt(unread)
        if {"instruction", "output"} <= unread.keys():
            return _alpaca(unread)
        if "text" in unread:
            for key in (*PARTS, "question", "answer"):
                if key != "text" and unread.get(key):
                    raise _conflict(key, '"text"')
            if isinstance(unread["text"], list):
                raise InputError('"text" holds a list. For messages, pass --columns messages=text')
            return Text(_string("text", unread.pop("text")))
    if not {"prompt", "completion"} <= unread.keys():
        names = [json.dumps(x[:40]) + " (null)" * (x not in unread) for x in record]
        found = ", ".join(names[:MOST_COLUMNS_NAMED]) + ", ..." * (len(names) > MOST_COLUMNS_NAMED)
        raise InputError(
            f"expected {FORMS}, but found {found or 'no keys'}. Say which column is which, as in "
            "--columns prompt=question completion=answer"
        )
    prompt, completion = unread.pop("prompt"), unread.pop("completion")
    if isinstance(completion, list):
        prompt, completion = _without_repeat(prompt, completion)
    if not (is_chat or isinstance(prompt, list) or isinstance(completion, list)):
        text = Text(_string("completion", completion), _string("prompt", prompt))
        _require_repeats(unread, [prompt, completion], [])
        return text
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": _string("prompt", prompt)}]
    if not isinstance(completion, list):
        answer = {"role": "assistant", "content": _string("completion", completion)}
        completion = [answer | {"reasoning_content": unread.pop("reasoning_content", None)}]
    return _conversation(prompt + completion, len(prompt), unread)


def _without_repeat(prompt: Any, completion: list[Any]) -> tuple[Any, list[Any]]:
    """A completion may be the whole conversation, as the chosen side of a pair often is."""
    if isinstance(prompt, list):
        is_repeated = completion[: len(prompt)] == prompt
        return prompt, completion[len(prompt) :] if is_repeated else completion
    roles = list(map(role_of, completion))
    if "user" not in roles[: (*roles, "assistant").index("assistant")]:
        return prompt, completion
    if not any(_string("prompt", prompt).strip() in text_of(x) for x in completion if role_of(x)):
        raise InputError(
            '"completion" is a conversation that does not start with "prompt". If its text is the '
            'answer itself, give the example as "messages"'
        )
    return [], completion


def _sharegpt(unread: dict[str, Any]) -> Conversation:
    if tools := _objects("tools", unread.pop("tools", "")):  # This form lists bare functions.
        wrapped = lambda tool: {"type": "function", "function": tool}
        unread["tools"] = [tool if "function" in tool else wrapped(tool) for tool in tools]
    return _conversation(_decoded("conversations", unread.pop("conversations"), list), 0, unread)


def _alpaca(unread: dict[str, Any]) -> Conversation:
    prompt = alpaca_prompt(unread)
    answer: Message = {"role": "assistant", "content": _string("output", unread.pop("output"))}
    answer["reasoning_content"] = unread.pop("reasoning_content", None)
    return _conversation([*prompt, answer], 0, unread)


def _conversation(given: list[Any], first_taught: int, unread: dict[str, Any]) -> Conversation:
    messages, taught = [], []
    for index, message in enumerate(given):
        try:
            messages.append(message := _message(message))
            asks_for_loss = len(message) > 2 and any(map(message.get, SWITCHES[1:-1]))
            is_off = len(message) > 2 and _switched_off(message)
        except InputError as error:
            raise InputError(f"message {index + 1}: {error}") from None
        if message["role"] == "assistant":
            taught += [index] * (index >= first_taught and not is_off)
        elif asks_for_loss:
            raise InputError(f"message {index + 1} asks to be trained on, but is no assistant's")
    _require_repeats(unread, [message["content"] for message in messages], given)
    for key in ("system", "system_prompt"):
        if not (system := _string(key, unread.pop(key, ""))):
            continue
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
            taught = [index + 1 for index in taught]
        elif messages[0]["content"].strip() != system.strip():
            raise InputError(f'"{key}" differs from the system message. Remove one of them')
    return Conversation(messages, taught, _variables(unread))


def _variables(unread: dict[str, Any]) -> dict[str, Any]:
    variables = _decoded("chat_template_kwargs", unread.pop("chat_template_kwargs", ""), dict)
    variables = _present(variables) | {key: unread.pop(key) for key in VARIABLES if key in unread}
    if "documents" in variables:
        variables["documents"] = _objects("documents", variables["documents"])
    if reserved := variables.keys() & RESERVED:
        raise InputError(f'"chat_template_kwargs" cannot set "{min(reserved)}"')
    tools = _objects("tools", variables.pop("tools", ""))
    functions = _objects("functions", unread.pop("functions", ""))
    tools += [{"type": "function", "function": function} for function in functions]
    return variables | {"tools": tools} if tools else variables


def _message(given: Any) -> Message:
    """In the form that chat templates are written for."""
    if not isinstance(given, dict):
        raise InputError(f'expected an object with "role" and "content", but found {_show(given)}')
    if len(given) == 2 and given.get("role") in ROLES and isinstance(given.get("content"), str):
        return {"role": given["role"], "content": given["content"]}  # As nearly all are.
    message = _supported(given)
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    role = _string("role", message.get("role")).strip().lower()
    if role == "function_call":  # ShareGPT's turn of one call, or of a list of them.
        value = _string("value", message.pop("content", None)).strip()
        role, message["tool_calls"] = "assistant", value if value.startswith("[") else [value]
    if (role := ALIASES.get(role, role)) not in ROLES:
        raise InputError(f"the role {_show(role)} is none of {', '.join(ROLES)}")
    calls = _objects("tool_calls", message.pop("tool_calls", ""))
    calls += filter(None, [_decoded("function_call", message.pop("function_call", ""), dict)])
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    for key in filter(given.get, ("thinking", "reasoning", "reasoning_content")):
        message["reasoning_content"] = _string(key, message.pop(key))
    content = message.get("content", "" if calls else None)
    has_parts = isinstance(content, list) and any(_is_part(x, *KINDS_OF_PART) for x in content)
    if role in ("tool", "ipython") and not (has_parts or isinstance(content, str | None)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        thoughts = [x for x in content if _is_part(x, "thinking") and role == "assistant"]
        for part in thoughts:
            earlier = message.get("reasoning_content", "")
            message["reasoning_content"] = earlier + _string("thinking", part.get("thinking"))
        content = "".join(
            _text_part(x) for x in content if not (thoughts and _is_part(x, "thinking"))
        )
    return message | {"role": role, "content": _string("content", content)}


def _call(given: dict[str, Any]) -> dict[str, Any]:
    call = _present(given)
    bare = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
    function = _decoded("function", call.get("function", bare), dict)
    arguments = _decoded("arguments", function.get("arguments", function.get("parameters")), dict)
    name = _string("name", function.get("name"))
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_part(part: Any, *kinds: str) -> bool:
    return isinstance(part, dict) and part.get("type") in kinds


def _text_part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        raise InputError(f'each part of "content" must be of type "text", but one is {_show(part)}')
    return _string("text", part.get("text"))


def _switched_off(unread: dict[str, Any]) -> str | None:
    """The key which says that this record or turn is not to be taught."""
    switches = {key: unread.pop(key) for key in SWITCHES if key in unread}
    for key, value in switches.items():
        if value not in (0, 1):
            raise InputError(f'"{key}" must be 0 or 1, but is {_show(value)}')
    return next((key for key, value in switches.items() if value == (key == "masked")), None)


def _require_repeats(unread: dict[str, Any], texts: list[str], messages: list[Any]) -> None:
    """Many data sets keep, beside their messages, the columns that those were made from."""
    texts = [text.strip() for text in texts]
    for key in filter(unread.get, PARTS):
        if isinstance(value := unread[key], str):
            is_repeat = any(value.strip() in text for text in texts)
            is_repeat |= key == "text" and all(text in value for text in texts[-1:])
        else:
            is_repeat = isinstance(value, list) and value == messages[: len(value)]
        if not (is_repeat or (key == "rejected" and unread.get("chosen"))):
            raise _conflict(key, "the rest of the example")


def _conflict(key: str, other: str) -> InputError:
    return InputError(f'"{key}" would be lost beside {other}. To drop it, pass --columns {key}=')


def _supported(given: dict[str, Any]) -> dict[str, Any]:
    for key in filter(given.get, UNSUPPORTED):
        raise InputError(f'"{key}" is not supported: finetune takes text, and teaches whole turns')
    return _present(given)


def _present(given: dict[str, Any]) -> dict[str, Any]:
    """Tables that are saved as JSON fill the fields that a row lacks with null."""
    return {key: value for key, value in given.items() if value is not None}


def _decoded(key: str, value: Any, kind: type) -> Any:
    """Servers and tables keep nested values as JSON text."""
    found = nested.parse(key, value) if isinstance(value, str) else value
    if not isinstance(found := kind() if found in ("", None) else found, kind):
        name = "a list" if kind is list else "an object"
        raise InputError(f'"{key}" must be {name} or its JSON text, but is {_show(value)}')
    return found


def _objects(key: str, value: Any) -> list[dict[str, Any]]:
    return [_decoded(f"{key}[{i}]", x, dict) for i, x in enumerate(_decoded(key, value, list))]


def _string(key: str, value: Any) -> str:
    if not isinstance(value, str):
        found = "missing" if value is None else _show(value)
        raise InputError(f'"{key}" must be a string, but is {found}')
    return value


def _show(value: Any) -> str:
    text = json.dumps(value, default=lambda x: f"<{type(x).__name__}>")
    return text if len(text) <= 80 else f"{text[:77]}..."
