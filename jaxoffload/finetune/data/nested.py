"""Lists and objects that are stored as text: as JSON, or as Python and NumPy print them."""

import ast
import json
import re
from typing import Any

from jaxoffload._errors import InputError

_OPENING = re.compile(r"""\s*(\[\s*["']?)?\{\s*\\?["']""")
_SPEAKER = re.compile(r"""["'](?:role|from)\\?["']\s*:\s*\\?["'](\w+)""")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# NumPy prints no comma between the items of an array.
_ITEM_END = re.compile(rf"""({_STRING}|[]}}])(\s+(?=["'[{{]))?""")


def parse(key: str, text: str) -> Any:
    """The value that `text` spells, or else `text` itself."""
    try:
        return json.loads(text)
    except ValueError:
        if not text.lstrip().startswith(("[", "{")):
            return text
    with_commas = _ITEM_END.sub(lambda found: found[1] + ("," if found[2] else ""), text.strip())
    try:
        value = ast.literal_eval(with_commas)
        _require_exact(value)
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise InputError(
            f'"{key}" is not valid JSON, and cannot be read back exactly as Python prints it. It '
            "may have been cut short, or flattened by to_csv. Save the data as JSON Lines instead"
        ) from None
    return value


def messages(key: str, value: Any, roles: set[str]) -> Any:
    """A list of messages, if `value` is the text of one or of several. Otherwise `value`."""
    if not (isinstance(value, str) and _OPENING.match(value)):
        return value
    speaker = _SPEAKER.search(value)
    if not speaker or speaker[1].lower() not in roles or _goes_on_in_prose(value):
        return value
    found = parse(key, value)
    items = found if isinstance(found, list) else [found]
    items = [parse(key, item) if isinstance(item, str) else item for item in items]
    return items if all(map(_is_message, items)) else value


def _goes_on_in_prose(text: str) -> bool:
    try:
        return json.JSONDecoder().raw_decode(text := text.strip())[1] < len(text)
    except ValueError:
        return False


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    keys = item.keys()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def _require_exact(value: Any, depth: int = 0) -> None:
    """Below a message's own keys, a null may be real or be one that a table has filled in."""
    if isinstance(value, dict):
        for item in value.values():
            _require_exact(item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            _require_exact(item, depth)
    elif not (isinstance(value, str | int | float) or (value is None and depth < 2)):
        raise ValueError(value)
