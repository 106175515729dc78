"""What a record means: a conversation, or text with or without a prompt."""

import json
from typing import Any, NamedTuple, TypeAlias

from jaxoffload.finetune.records import Block
from jaxoffload.llm import InputError

Message: TypeAlias = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
FORMS = '"messages", or "prompt" and "completion", or "text"'


class Conversation(NamedTuple):
    """Messages for the chat template."""

    messages: list[Message]
    taught: list[int]  # The indices of the turns that the loss covers.
    tools: Any = None


class Text(NamedTuple):
    """Text that no template applies to. The loss covers all but the prompt."""

    text: str
    prompt: str | None = None
    is_first: bool = True  # A long file comes in several blocks.
    is_last: bool = True


def interpret(record: Any) -> Conversation | Text:
    """Raises an InputError that says what is wrong with the record."""
    if isinstance(record, Block):
        return Text(record.text, None, record.is_first, record.is_last)
    if not isinstance(record, dict):
        raise InputError(f"expected an object with {FORMS}, but found {_show(record)}")
    messages, prompt, completion, text = map(
        record.get, ("messages", "prompt", "completion", "text")
    )
    example: Conversation | Text
    if messages is not None:
        example = _conversation(messages, 0, record.get("tools"))
    elif isinstance(prompt, list) and isinstance(completion, list):
        example = _conversation(prompt + completion, len(prompt), record.get("tools"))
    elif completion is not None or (prompt is not None and text is None):
        example = Text(_string("completion", completion), _string("prompt", prompt))
    elif "text" in record:
        example = Text(_string("text", text))
    else:
        raise InputError(f"expected {FORMS}, but its keys are {_show(list(record))}")
    try:
        json.dumps(example, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = _show(error.object[error.start])
        raise InputError(f"it has the lone surrogate {half}, half of a character") from None
    return example


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _string(key: str, value: Any) -> str:
    if not isinstance(value, str):
        found = "missing" if value is None else _show(value)
        raise InputError(f'"{key}" must be a string, but is {found}')
    return value


def _conversation(given: Any, first_taught: int, tools: Any) -> Conversation:
    if not isinstance(given, list):
        raise InputError(f'"messages" must be a list, but is {_show(given)}')
    messages, taught = [], []
    for index, message in enumerate(given):
        try:
            messages.append(_message(message))
        except InputError as error:
            raise InputError(f"message {index + 1}: {error}") from None
        is_answer = messages[-1]["role"] == "assistant"
        if is_answer and index >= first_taught and message.get("weight") != 0:
            taught.append(index)
    return Conversation(messages, taught, tools)


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise InputError(f'expected an object with "role" and "content", but found {_show(given)}')
    # Tables that are saved as JSON fill the fields that a message lacks with null.
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = _string("role", message.get("role")).strip().lower()
    if message["role"] not in ROLES:
        raise InputError(f"the role {_show(message['role'])} is none of {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f'"weight" must be 0 or 1, but is {_show(message["weight"])}')
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        content = "".join(map(_text_part, content))
    return message | {"content": _string("content", content)}


def _text_part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        raise InputError(f'each part of "content" must be of type "text", but one is {_show(part)}')
    return _string("text", part.get("text"))
