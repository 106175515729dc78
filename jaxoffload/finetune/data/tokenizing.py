"""From records to tokens, each with whether the loss covers it."""

import datetime
import functools
import json
import operator
import threading
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxoffload.finetune.data.chat import ChatTemplate, any_of, reasoning_of, samples
from jaxoffload.finetune.data.forms import (
    Conversation,
    Example,
    LeftOut,
    Text,
    interpret,
    with_messages,
)
from jaxoffload.finetune.data.text_files import Record
from jaxoffload.llm import InputError, Tokenizer

# Goes into any special token that a user's text spells. A tokenizer finds special tokens before it
# normalizes, so one whose normalizer drops this character reads the spelling as ordinary text.
BREAK = "\ufdd2"
MOST_ANSWERS = 1000  # Of one conversation, within a row. Each has its whole history rendered.
MOST_AT_ONCE = 1 << 20  # Characters. The tokenizer needs some 25 bytes for each.
FRAMING_ROLES = ("bos_token", "eos_token", "pad_token")
WIDTH = 4  # Until a sequence is whole, its ids are the bytes of int32, which join and compare fast.

T = TypeVar("T")
# Work on one record. It pauses at each need of tokens, so that many records' needs make one batch:
# it yields pieces of text, and is sent a table that has their ids.
Steps: TypeAlias = Generator[list[str], Any, T]

_flatten = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Tokens(NamedTuple):
    """One sequence."""

    ids: np.ndarray
    taught: np.ndarray  # Whether predicting each token counts in the loss.


class Encoded(NamedTuple):
    """One record, with what the report and the export should know of it."""

    example: Example
    sequences: list[Tokens]
    notes: list[str]
    ignored: list[str]
    stops: set[int]


class Encoder:
    """Turns records into one model's tokens. Several threads may use it at once.

    Args:
        name: The model's, for messages.
        most: The positions that a sequence may take.
        date: What the chat template takes for today.
        is_chat: Whether a prompt and a completion go through that template, if there is one.
        vocabulary: The model's, if the tokenizer may have tokens beyond it.
        literal: The special tokens that data means as tokens, even if the template has them.

    Attributes:
        identity: All of this that changes the tokens, as JSON's values.
        reserved: The ids of the tokens whose spelling in a user's text stays ordinary text.
        spelling: Matches those spellings.
    """

    is_paired = False  # Whether a record's sequences are the two sides of a preference.

    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str,
        most: int,
        date: datetime.date,
        is_chat: bool = True,
        vocabulary: int | None = None,
        literal: Sequence[str] = (),
    ) -> None:
        if not tokenizer.eos_ids:
            raise InputError(f"{name} has no end-of-text token, so it could not learn to stop")
        self.tokenizer, self.most, self._name, self._date = tokenizer, most, name, date
        self._template, self._eos = tokenizer.chat_template or "", tokenizer.eos_ids[0]
        self.is_chat = is_chat and bool(self._template)
        self._lock = threading.Lock()
        self.identity: list[object] = [tokenizer.name, tokenizer.settings, tokenizer.eos_ids]
        self.identity += [most, date.isoformat(), is_chat, type(self).__name__, *literal]

        document: dict[str, Any] = tokenizer.document
        added = document.get("added_tokens", [])
        every = {
            token["content"]: token["id"]
            for token in added
            if token["special"] or token["id"] in tokenizer.eos_ids
            if token["content"] not in reasoning_of(self._template).tags  # Data means these.
        }
        rendered = samples(tokenizer, date) if self._template else []
        opening = _opening(tokenizer, rendered)
        self._opening = np.array(opening, np.int32).tobytes()
        self._any_special = any_of(every)
        self._markup = {x for x, i in every.items() if i != self._eos and i not in opening}
        self._markup -= {*literal}
        special = _reserved(tokenizer, every, rendered, vocabulary or tokenizer.size)
        escaped = {text: index for text, index in special.items() if text not in literal}
        self.reserved = [*escaped.values()]
        self.spelling = any_of(escaped)
        self._flat_spelling = any_of(_flatten(text)[1:-1] for text in escaped)
        special.pop(document["model"].get("unk_token"), None)  # Any text may yield it.
        self._special, self._special_ids = any_of(special), [*special.values()]

        # A tokenizer starts afresh at such a token, so the text may be cut before it. A history is
        # then the same pieces in each prompt, and a system prompt the same in each record.
        self._cuts = any_of(
            text
            for token in added
            if (text := token["content"]) in special
            if text in self._template or token["id"] in tokenizer.eos_ids
            if not any(map(token.get, ("lstrip", "single_word", "normalized")))
            if sum(text in other["content"] for other in added) == 1
        )

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """Raises an InputError that names the first bad record."""
        pending = dict(enumerate(self._record(record.value) for record in records))
        done: dict[int, Encoded] = {}
        faults: dict[int, Exception] = {}
        known: dict[str, bytes | None] | None = None
        while pending:
            needed: set[str] = set()
            for index, steps in list(pending.items()):
                try:
                    needed.update(steps.send(known))
                    continue
                except StopIteration as stop:
                    done[index] = stop.value
                except (InputError, RecursionError) as error:
                    faults[index] = error
                del pending[index]
            known = {} if known is None else known
            self._tokenize(needed.difference(known), known)
        if faults:
            raise records[min(faults)].refusal(faults[min(faults)])
        return [done[index] for index in range(len(records))]

    def prompt(self, text: str) -> np.ndarray:
        """What the model reads when it is asked this, as in a record's "prompt"."""
        record = Record(Path("--sample"), repr(text[:40]), {"prompt": text, "completion": "."})
        ids, taught = self.encode([record])[0].sequences[0]
        return ids[: taught.argmax()]

    def _record(self, record: Any) -> Steps[Encoded]:
        is_block, record = isinstance(record, Text), with_messages(record)
        example, ignored = (record, []) if is_block else interpret(record, self.is_chat)
        encoded = Encoded(example, [], [], ignored, set())
        if isinstance(example, LeftOut):
            encoded.notes.append(f"left out: {example.reason}")
            return encoded
        if spells := self._flat_spelling.search(_require_text(example)):
            encoded.notes.append("with the spelling of a special token, which stays ordinary text")
        if spells:
            self._require_bare_answers(record, example)
        if isinstance(example, Text):
            self._require_no_markup(example.prompt or example.text)
            yield from self._text(example, encoded)
            return encoded
        if record.get("messages") is None:
            for text in map(record.get, ("prompt", "instruction")):
                self._require_no_markup(text if isinstance(text, str) else "")
        escaped = Conversation(*self._escape(list(example))) if spells else example
        yield from self._conversation(escaped, encoded)
        return encoded

    def _text(self, example: Text, encoded: Encoded) -> Steps[None]:
        whole = self._escape((example.prompt or "") + example.text)
        cut = len(self._escape(example.prompt or ""))
        prompt, answer = yield from self._apart(whole[:cut], whole[cut:])
        prompt = self._opening * example.is_first + prompt
        answer += np.int32(self._eos).tobytes() * example.is_last
        encoded.sequences.append(_tokens(prompt + answer, _mask(b"", prompt, answer)))
        encoded.stops.add(self._eos)

    def _conversation(self, conversation: Conversation, encoded: Encoded) -> Steps[None]:
        """An answer joins the sequence before it if that is how its own prompt starts.

        Nothing is rendered past the end of a row, so a long conversation costs what its start does.
        """
        chat, ids, taught = self._chat, b"", b""
        conversation = chat.adapted(conversation)
        checked, count, is_past_row = 0, 0, False
        is_unclosed = is_thoughtless = False
        for index in conversation.taught:
            is_question = conversation.messages[index - 1]["role"] == "user"
            if is_past_row and not is_question:  # Only a new question can shorten the history.
                continue
            if (count := count + 1) > MOST_ANSWERS:
                raise InputError(f"it has more than the limit of {MOST_ANSWERS:,} answers in a row")
            texts, checked = chat.turn(conversation, index, checked), index + 1
            is_unclosed |= chat.reasoning.is_left_open(*texts)
            is_thoughtless |= chat.reasoning.is_closed_at_once(*texts)
            prompt, answer = yield from self._apart(*texts)
            if not prompt.startswith(ids):
                encoded.sequences.append(_tokens(ids, taught))
                taught = b""
            ids, taught = prompt + answer, _mask(taught, prompt, answer)
            encoded.stops.update(memoryview(answer[-WIDTH:]).cast("i"))
            if (is_past_row := len(prompt) > self.most * WIDTH) and is_question:
                break
        encoded.sequences.append(_tokens(ids, taught))
        tag = chat.reasoning.tags[0]
        if is_unclosed:
            encoded.notes.append(f"with an answer that never closes the {tag} of its prompt")
        if is_thoughtless:
            encoded.notes.append(
                f"with no reasoning, which teaches the model to close {tag} at once"
            )
        keys = {key: None for message in conversation.messages for key in message}
        known = ("role", "content", "tool_calls", "reasoning_content")
        encoded.ignored.extend(x for x in keys if x not in known and x not in self._template)

    def _apart(self, prompt: str, answer: str) -> Steps[tuple[bytes, bytes]]:
        """The tokens of the prompt, and of the answer after those."""
        *history, last = self._pieces(prompt)
        ending = self._pieces(last + answer)
        known = yield [*history, last, *ending]
        head, whole = _joined(known, [last]), _joined(known, ending)
        if whole.startswith(head):
            return _joined(known, history) + head, whole[len(head) :]
        # A token straddles the prompt's end. Prompted, the model will see it cut there.
        tail = _joined((yield [answer]), [answer])
        decode = lambda ids: self.tokenizer.decode(memoryview(ids).cast("i"))
        if decode(head + tail) != decode(whole):  # This tokenizer starts a text with a space.
            yield ["\n", "\n" + answer]
            tail = _joined(known, ["\n" + answer])[len(known["\n"]) :]
        return _joined(known, history) + head, tail

    def _pieces(self, text: str) -> list[str]:
        parts = self._cuts.split(text)
        return [parts[0], *map(operator.add, parts[1::2], parts[2::2])]

    def _tokenize(self, pieces: Iterable[str], known: dict[str, bytes | None]) -> None:
        """Adds the ids of each piece, or None if a spelled special token would become one."""
        batches: list[list[str]] = [[]]
        size = 0
        for piece in pieces:
            if BREAK in piece:
                with self._lock:  # Else each thread might build its own.
                    ids = self._unescaping.encode(piece)
                is_text = np.isin(ids, self._special_ids).sum() == len(self._special.findall(piece))
                known[piece] = ids.tobytes() if is_text else None
                continue
            if (size := size + len(piece)) > MOST_AT_ONCE:
                batches.append([])
                size = len(piece)
            batches[-1].append(piece)
        for batch in filter(None, batches):
            encoded = map(np.ndarray.tobytes, self.tokenizer.encode_batch(batch))
            known.update(zip(batch, encoded, strict=True))

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        if not self._template:
            raise InputError(
                f"{self._name} has no chat template, which messages need. Use a chat model, "
                '--template, or data with "prompt" and "completion" as strings'
            )
        return ChatTemplate(self.tokenizer, self._special, self._date)

    def _require_no_markup(self, text: str) -> None:
        """Prose that quotes markup is let through, as it does not start or end with a tag."""
        if not (text.lstrip().startswith(("<", "[")) or text.rstrip().endswith((">", "]"))):
            return
        header = self._template and self._chat.header
        tags = self._markup & {*self._any_special.findall(text)}
        if (header and header in text) or (len(tags) > 1 and self.spelling.search(text)):
            raise InputError(
                "it has been through a chat template already, so its markup would be taught as "
                'ordinary text. Give the conversation as "messages"'
            )

    def _require_bare_answers(self, record: Any, example: Conversation | Text) -> None:
        """In "messages" an answer may quote any markup, as long as it opens no turn."""
        if isinstance(example, Text):
            answers = [example.text] if example.prompt else []
        else:
            answers = [example.messages[index]["content"] for index in example.taught]
        is_given_as_messages = isinstance(record, dict) and record.get("messages") is not None
        for answer in filter(self.spelling.search, answers):
            pieces = self.spelling.split(answer.strip())
            if is_given_as_messages:
                header = self._chat.header
                is_templated = not pieces[0] and bool(header) and header in answer
            else:
                self._require_no_markup(answer)
                is_templated = not pieces[-1]
            if is_templated:
                raise InputError(
                    f"its answer has {pieces[-2]}, as from a chat template, which would be taught "
                    "as ordinary text. Remove it: what ends an answer is added anyway"
                )

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.spelling.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list) else value

    @functools.cached_property
    def _unescaping(self) -> Tokenizer:
        document = self.tokenizer.document
        drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = list(filter(None, [drop, document.get("normalizer")]))
        return Tokenizer(document | {"normalizer": {"type": "Sequence", "normalizers": steps}})


def _opening(tokenizer: Tokenizer, rendered: list[str]) -> list[int]:
    """The tokens before plain text. Gemma 4's tokenizers leave theirs to the chat template."""
    bare, framed = (tokenizer.encode("a", add_special_tokens=x).tolist() for x in (False, True))
    if opening := framed[: framed.index(bare[0])] if bare else []:
        return opening
    token = tokenizer.named_tokens.get("bos_token")
    index = tokenizer.id_of(token)
    if token and index is not None and rendered and rendered[0].rfind(token) == 0:
        return [index]  # In SmolLM2's template, it opens every turn and not the text.
    return []


def _reserved(
    tokenizer: Tokenizer, special: dict[str, int], rendered: list[str], vocabulary: int
) -> dict[str, int]:
    """The template's own markup, and what opens, ends or pads a text. Data means any other."""
    templates, roles = "".join(tokenizer.templates.values()), tokenizer.named_tokens
    ids = {*tokenizer.eos_ids, *tokenizer.encode("", add_special_tokens=True).tolist()}
    named = {x for role, x in roles.items() if role in FRAMING_ROLES or role in templates}
    markup = templates + "".join(rendered)
    return {
        text: index
        for text, index in special.items()
        if index in ids or text in named or text in markup or index >= vocabulary
    }


def _require_text(example: Example) -> str:
    """Returns all of the example as JSON text."""
    try:
        (flat := _flatten(example)).encode()
    except UnicodeEncodeError as error:
        half = json.dumps(error.object[error.start])
        raise InputError(f"it has the lone surrogate {half}, half of a character") from None
    except TypeError as error:  # Arrow has bytes and dates.
        raise InputError(f"its messages or tools have a value that is no text ({error})") from None
    return flat


def _joined(known: dict[str, Any], pieces: list[str]) -> bytes:
    if None in (ids := list(map(known.__getitem__, pieces))):
        raise InputError("it spells a special token, which this tokenizer cannot read as text")
    return b"".join(ids)


def _mask(earlier: bytes, prompt: bytes, answer: bytes) -> bytes:
    return earlier.ljust(len(prompt) // WIDTH, b"\0") + b"\1" * (len(answer) // WIDTH)


def _tokens(ids: bytes, taught: bytes) -> Tokens:
    return Tokens(np.frombuffer(ids, np.int32), np.frombuffer(taught, bool))
