"""Preference pairs: from a record to two sequences, the chosen one and then the rejected."""

import itertools
import json
import os
import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.finetune.data import forms
from jaxoffload.finetune.data.forms import MOST_COLUMNS_NAMED, LeftOut, Text, role_of, text_of
from jaxoffload.finetune.data.tokenizing import Encoded, Encoder, Steps, Tokens

Turns: TypeAlias = str | list[Any]  # A text, or messages.

SIDES = ("chosen", "rejected")
CONVERSATIONS = ("conversations", "messages")
PROMPT_LIKE = re.compile("prompt|question|query|input|context|problem|instruction", re.IGNORECASE)
IDENTIFIER = re.compile(r"[\w./:@#+-]*", re.ASCII)
SHORTEST_ECHO = 16  # Bytes. An answer may well start with a prompt as short as "Hello".


class Sides(NamedTuple):
    """A supervised record for each side."""

    chosen: dict[str, Any]
    rejected: dict[str, Any]
    is_whole_text: bool = False  # Whether they were cut from two whole texts.
    note: str | None = None


class PairEncoder(Encoder):
    """Reads each side as a supervised run would read a completion."""

    is_paired = True

    def _record(self, record: Any) -> Steps[Encoded]:
        sides = _sides(forms.with_messages(record), self.is_chat)
        chosen = yield from self._side(sides.chosen, sides.is_whole_text)
        rejected = yield from self._side(sides.rejected, sides.is_whole_text)
        notes = list(dict.fromkeys(filter(None, [sides.note, *chosen.notes, *rejected.notes])))
        sequences = [self._opened(x) for x in chosen.sequences + rejected.sequences]
        if not (chosen.sequences and rejected.sequences):
            sequences = []
        elif fault := self._fault(sequences):
            sequences, notes = [], [f"left out: {fault}"]
        ignored = chosen.ignored + rejected.ignored
        return Encoded(chosen.example, sequences, notes, ignored, chosen.stops | rejected.stops)

    def _side(self, record: dict[str, Any], is_whole_text: bool) -> Steps[Encoded]:
        if not is_whole_text:
            return (yield from super()._record(record))
        # It is laid out already, so no template applies. And it may do without a prompt.
        example, ignored = forms.interpret(record, is_chat=False)
        if example == LeftOut(forms.EMPTY_PROMPT):
            example = Text(record["completion"], record["prompt"])
        if isinstance(example, LeftOut):
            return Encoded(example, [], [f"left out: {example.reason}"], ignored, set())
        return (yield from super()._record(example))._replace(ignored=ignored)

    def _opened(self, tokens: Tokens) -> Tokens:
        """With no prompt and no opening token, nothing would predict an answer's first token."""
        if not tokens.taught[0]:
            return tokens
        return Tokens(np.r_[self._eos, tokens.ids], np.r_[False, tokens.taught])

    def _fault(self, sequences: list[Tokens]) -> str | None:
        """Why these make no pair, if they do not."""
        if len(sequences) > 2:
            return "a side has several answers, and the chat template rewrites the earlier ones"
        a, b = sequences
        if np.array_equal(a.ids, b.ids):
            return "the two sides are equal"
        if not np.array_equal(a.ids[: a.taught.argmax()], b.ids[: b.taught.argmax()]):
            return "the two sides answer different prompts"
        if np.array_equal(a.ids[: self.most + 1], b.ids[: self.most + 1]):
            return f"the two sides do not differ within the first {self.most:,} tokens (--seq-len)"
        return None


def _sides(record: Any, is_chat: bool) -> Sides:
    given = record if isinstance(record, dict) else {}
    rest = {key: value for key, value in given.items() if value is not None}
    if not rest.keys() >= {*SIDES}:
        raise InputError(
            f'--objective dpo needs "chosen" and "rejected", but found {_names(rest) or "no keys"}'
            ". Say which column is which, as in --columns chosen=better rejected=worse"
        )
    chosen, rejected = _of_one_kind(*map(rest.pop, SIDES))
    prompt = _pop_prompt(rest, chosen, rejected)

    def both(key: str, **more: Any) -> Sides:
        return Sides(rest | more | {key: chosen}, rest | more | {key: rejected})

    if isinstance(chosen, list):
        turns = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = [x for x, _ in itertools.takewhile(lambda x: x[0] == x[1], turns)]
        has_question = all(any(map(_is_question, x)) for x in (chosen, rejected))
        chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
        if not (prompt or has_question) and rest.get("instruction"):
            prompt = forms.alpaca_prompt(rest)
        if prompt or has_question:
            return both("completion", prompt=_history(prompt, shared))
    elif prompt:
        chosen, rejected, note = _without_echo(prompt, chosen, rejected, is_chat)
        return both("completion", prompt=prompt)._replace(note=note)
    elif rest.get("instruction"):
        chosen, rejected, note = _without_echo(str(rest["instruction"]), chosen, rejected, True)
        return both("output")._replace(note=note)
    else:
        start = _shared_start(chosen, rejected)
        is_elsewhere = any(_may_be_the_prompt(key, value, start) for key, value in rest.items())
        # Where the column is there but empty, the sides are answers unless they share whole lines.
        if not is_elsewhere and (prompt is None or "\n" in start):
            chosen, rejected = chosen[len(start) :], rejected[len(start) :]
            return both("completion", prompt=start)._replace(is_whole_text=True)
    if prompt is not None or "instruction" in rest:  # It is empty, and will be counted so.
        return both("completion", prompt="")
    raise InputError(
        f'it has no "prompt". It has {_names(given)}. Name the column of the prompt, as in '
        "--columns prompt=question. If the two sides hold it, drop the other columns of text, as "
        "in --columns source="
    )


def _of_one_kind(*given: Any) -> list[Any]:
    """Two texts, or two lists. A text beside messages is another last answer for those."""
    sides = [[x] if isinstance(x, dict) else x for x in given]
    if not all(isinstance(x, str | list) for x in sides):
        raise InputError('"chosen" and "rejected" must each be a text or a list of messages')
    if (messages := next((x for x in sides if isinstance(x, list)), None)) is None:
        return sides
    questions = [index + 1 for index, x in enumerate(messages) if _is_question(x)]
    asked = messages[: max(questions, default=0)]
    return [
        x if isinstance(x, list) else [*asked, {"role": "assistant", "content": x}] for x in sides
    ]


def _pop_prompt(rest: dict[str, Any], *sides: Turns) -> Turns | None:
    """Data sets that also serve supervised runs have a whole conversation beside the sides."""
    if rest.get("messages") in sides:
        del rest["messages"]
    key, prompt = "prompt", rest.pop("prompt", None)
    if not isinstance(prompt, str | list | None):
        raise InputError('"prompt" must be a text or a list of messages')
    if conversation := next(filter(rest.get, CONVERSATIONS), None):
        key, stated, prompt = conversation, prompt, rest.pop(conversation)
        if not isinstance(prompt, list):
            raise InputError(f'"{key}" must be a list of messages')
        if stated and _history(stated, prompt) != prompt:
            raise InputError(f'"prompt" differs from "{key}". To drop it: --columns prompt=')
    if not (isinstance(prompt, list) and prompt and role_of(prompt[-1]) == "assistant"):
        return prompt

    answers = [x.strip() if isinstance(x, str) else text_of(x[-1]) for x in sides if _has_text(x)]
    if text_of(prompt[-1]) in answers:
        return prompt[:-1]
    if all(isinstance(x, list) and any(map(_is_question, x)) for x in sides):
        return prompt
    raise InputError(f'"{key}" ends with an answer already, which is neither of its two sides')


def _has_text(side: Turns) -> bool:
    return isinstance(side, str) or bool(side and role_of(side[-1]))


def _without_echo(
    prompt: Turns, chosen: str, rejected: str, is_chat: bool
) -> tuple[str, str, str | None]:
    """`generate` returns the prompt along with its answer."""
    if isinstance(prompt, str):
        question = prompt
    else:
        question, is_chat = text_of(prompt[-1]) if _is_question(prompt[-1]) else "", True
    if not (question.strip() and chosen.startswith(question) and rejected.startswith(question)):
        return chosen, rejected, None
    if len(question.encode(errors="replace")) < SHORTEST_ECHO:
        return chosen, rejected, "with a short prompt that both answers repeat, as they are taught"
    chosen, rejected = chosen.removeprefix(question), rejected.removeprefix(question)
    if is_chat:  # The template parts them from the prompt.
        chosen, rejected = chosen.lstrip(), rejected.lstrip()
    return chosen, rejected, "with the prompt at the start of both answers, where it is dropped"


def _shared_start(chosen: str, rejected: str) -> str:
    """Up to the last whole word, so that no token is cut in two. Some scripts have no spaces."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    found = re.match(r"(?s).*\S(?=\s)", shared) or re.match(r"(?s).*[^\w\x00-\x7f]", shared)
    return found[0] if found else ""


def _may_be_the_prompt(key: str, value: Any, start: str) -> bool:
    """Whether another column may hold the prompt, and `start` be only a first word or two."""
    if isinstance(value, list):
        return any(map(role_of, value))
    if not isinstance(value, str) or value.strip() in start or key.startswith("system"):
        return False
    if not start or (PROMPT_LIKE.search(key) and not key.lower().endswith("id")):
        return True
    return not IDENTIFIER.fullmatch(value) and ("\n" not in start or len(value) > len(start))


def _history(prompt: str | list[Any] | None, shared: list[Any]) -> list[Any]:
    """The messages before the two sides part. Many data sets repeat the prompt in each side."""
    if not prompt or prompt == shared[: len(prompt)]:
        return shared
    if isinstance(prompt, list):
        return prompt + shared
    if not (questions := list(filter(_is_question, shared))):
        return [{"role": "user", "content": prompt}, *shared]
    if not any(prompt.strip() in text_of(x) for x in questions):
        raise InputError('"prompt" is not the question in its sides. To drop it: --columns prompt=')
    return shared


def _is_question(message: Any) -> bool:
    return role_of(message) == "user"


def _names(record: dict[str, Any]) -> str:
    return ", ".join(json.dumps(key[:40]) for key in list(record)[:MOST_COLUMNS_NAMED])
