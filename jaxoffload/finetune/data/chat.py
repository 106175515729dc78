"""What a model reads when it is asked for an answer, and what it should then generate.

Templates rewrite history: they strip old reasoning, or move the tools to the last question. So
each answer's prompt is rendered as a server would render it, from the messages before it alone.
"""

import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from jaxoffload.finetune.data.forms import Conversation, Message
from jaxoffload.llm import InputError, Tokenizer

Render: TypeAlias = Callable[..., str]  # What `renderer` returns, with a record's variables.

THINK, END_THINK = "<think>", "</think>"

_MARK = "\ufdd0mark\ufdd1"  # Unicode reserves these two characters for internal use.
_QUESTION, _ANSWER = ({"role": role, "content": _MARK} for role in ("user", "assistant"))
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


class Reasoning(NamedTuple):
    """How a family of models marks its reasoning."""

    tags: tuple[str, str]
    opening: str
    closing: str

    def is_left_open(self, prompt: str, answer: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip()) and self.tags[1] not in answer

    def is_closed_at_once(self, prompt: str, answer: str) -> bool:
        is_open = prompt.rstrip().endswith(self.opening.strip())
        return is_open and answer.lstrip().startswith(self.tags[1])


THINK_BLOCK = Reasoning((THINK, END_THINK), f"{THINK}\n", f"\n{END_THINK}\n\n")
CHANNEL = Reasoning(("<|channel>", "<channel|>"), "<|channel>thought\n", "\n<channel|>")  # Gemma 4.
BRACKETS = Reasoning(("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]")  # Ministral 3.
HARMONY = "<|channel|>analysis"  # In gpt-oss's templates, which make a message of the reasoning.


def reasoning_of(template: str) -> Reasoning:
    return next((x for x in (CHANNEL, BRACKETS) if x.tags[0] in template), THINK_BLOCK)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `strings`, as a tokenizer does. Its `split` keeps the matches."""
    choices = "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def samples(tokenizer: Tokenizer, date: datetime.date) -> list[str]:
    """What the template makes of a few conversations, since it may build its tags from parts."""
    render, texts = renderer(tokenizer, date), []
    system, result = ({"role": role, "content": _MARK} for role in ("system", "tool"))
    turn = [_QUESTION, _ANSWER]
    for messages in ([*turn, _QUESTION], turn, [system, *turn], [*turn, result]):
        with contextlib.suppress(InputError):  # Many take only some of the roles.
            texts.append(render(messages, messages[-1] is not _ANSWER))
    return texts


def renderer(tokenizer: Tokenizer, date: datetime.date) -> Render:
    """`Tokenizer.render_chat` for JSON's values, on a fixed date, and several times as fast.

    It is the same sandbox, less the work that `transformers` repeats for each call: copying the
    messages, gathering the variables, and asking whether the same attribute of a type is safe.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template("").environment.overlay()
    look_up, is_safe = sandbox.getattr, sandbox.is_safe_attribute
    methods = frozenset(dir(dict))
    verdicts: dict[tuple[type, str], bool] = {}

    def attribute(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in methods:
            return owner[name] if name in owner else sandbox.undefined(obj=owner, name=name)
        if verdicts.get((type(owner), name)) and type(x := getattr(owner, name, ())) in (bool, int):
            return x  # Such as `loop.last`.
        return look_up(owner, name)

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    sandbox.getattr, sandbox.is_safe_attribute = attribute, is_safe_attribute
    fixed = {"strftime_now": lambda format: date.strftime(format), "tools": None, "documents": None}

    @functools.cache
    def compiled(has_tools: bool) -> Any:
        source = (has_tools and tokenizer.templates.get("tool_use")) or tokenizer.chat_template
        template = sandbox.from_string(source)
        template.globals = {**template.globals, **fixed, **tokenizer.named_tokens}
        return template

    def render(messages: list[Message], is_prompt: bool = False, **variables: Any) -> str:
        variables["add_generation_prompt"] = is_prompt
        variables["messages"] = [
            {"thinking": x["reasoning_content"]} | x if "reasoning_content" in x else x
            for x in messages
        ]
        try:
            return compiled(variables.get("tools") is not None).render(variables)
        except Exception as error:  # A template can raise whatever Python does.
            raise InputError(f"the chat template fails: {error}") from None

    return render


class ChatTemplate:
    """A model's chat template. `special` matches the tokenizer's special tokens.

    Attributes:
        header: What stands between a question and its answer, before any reasoning.
    """

    def __init__(self, tokenizer: Tokenizer, special: re.Pattern[str], date: datetime.date) -> None:
        self._render = renderer(tokenizer, date)
        self._knows_reasoning = THINK[1:] in (tokenizer.chat_template or "")
        self.reasoning = reasoning_of(tokenizer.chat_template or "")
        self._is_harmony = HARMONY in (tokenizer.chat_template or "")
        header = _header(self._render, [_QUESTION])[0]
        self.header = header.partition(self.reasoning.tags[0])[0].strip()
        self._trailer = self._render([_QUESTION, _ANSWER]).rpartition(_MARK)[2]
        stops = [tokenizer.decode([index]) for index in tokenizer.eos_ids]
        self._stop = found[0] if (found := special.search(self._trailer)) else stops[0]
        self._last_special = re.compile(special.pattern + r"\Z")
        self._stops = any_of([self._stop, *filter(special.fullmatch, stops)])

    def adapted(self, conversation: Conversation) -> Conversation:
        """With its reasoning where the template wants it, and thinking on if it has any."""
        messages, taught, variables = conversation
        if self.reasoning is not THINK_BLOCK or self._is_harmony:
            messages = [self._adapted(x) if x["role"] == "assistant" else x for x in messages]
        if any(_parted(messages[index], THINK_BLOCK)[0] for index in taught):
            variables = {"enable_thinking": True} | variables
        return Conversation(messages, taught, variables)

    def _adapted(self, message: Message) -> Message:
        """Gemma 4 and gpt-oss take reasoning beside the content, and Ministral 3 within it."""
        style = self.reasoning if self.reasoning.tags[1] in message["content"] else THINK_BLOCK
        thought, said = _parted(message, style)
        message = {key: value for key, value in message.items() if key != "reasoning_content"}
        if thought and self.reasoning is BRACKETS:
            return message | {"content": BRACKETS.opening + thought + BRACKETS.closing + said}
        return message | {"content": said} | ({"reasoning_content": thought} if thought else {})

    def turn(self, conversation: Conversation, index: int, checked: int) -> tuple[str, str]:
        """The prompt for message `index`, and that answer through the token that stops it.

        Raises:
            InputError: If the template leaves out part of a message from `checked` to `index`.
        """
        messages, _, variables = conversation
        asked = messages[:index]
        render = functools.partial(self._render, **variables) if variables else self._render
        prompt = render(asked, True) if asked else render([_ANSWER]).partition(_MARK)[0]
        for key in ("tools", "documents") if asked and not checked else ():
            if variables.get(key) and render(asked, True, **{key: None}) == prompt:
                raise InputError(f'the chat template cannot show "{key}". Use a model that can')
        answer = self._answer(render, asked, prompt, messages[index])
        for at in range(checked, index + 1):
            if at == index or messages[at]["role"] != "assistant":
                _require_text(render, messages, at, answer if at == index else prompt)
            _require_calls(render, messages, at)
        if stop := self._stops.search(answer):
            return prompt, answer[: stop.end()]
        if not answer.endswith(self._trailer) and self._last_special.search(answer):
            return prompt, answer  # Gemma 4 ends a call with the token that asks for its result.
        return prompt, answer.removesuffix(self._trailer) + self._stop

    def _answer(self, render: Render, asked: list[Message], prompt: str, message: Message) -> str:
        """With its reasoning, which some templates strip even from the last turn."""
        content, given = message["content"], message.get("reasoning_content", "").strip()
        is_thinking_off = prompt.rstrip().endswith(self.reasoning.tags[1])
        if is_thinking_off and _parted(message, THINK_BLOCK)[0]:
            raise InputError(
                f"message {len(asked) + 1} has reasoning, but its prompt turns thinking off. Set "
                '"enable_thinking" in "chat_template_kwargs", or remove the reasoning'
            )
        if self.reasoning is CHANNEL:  # Its templates differ in which turns show it, so we add it.
            plain = _continuation(render, asked, prompt, message | {"reasoning_content": ""})
            if not prompt.rstrip().endswith(self._stop):  # One opens the turn again after a result.
                plain = plain.removeprefix(self.header.removeprefix(self._stop).lstrip() + "\n")
            if prompt.endswith(CHANNEL.opening):
                return (given + CHANNEL.closing if given else CHANNEL.tags[1]) + plain
            return (CHANNEL.opening + given + CHANNEL.closing) * bool(given) + plain
        thought, closed, _ = content.rpartition(END_THINK)
        marked = {"reasoning_content": _MARK} if given else {"content": thought + _MARK + closed}
        if is_thinking_off or not (given or closed) or _MARK in render([*asked, message | marked]):
            return _continuation(render, asked, prompt, message)
        if given:
            if not self._knows_reasoning:
                raise _left_out('"reasoning_content"', len(asked))
            content = THINK_BLOCK.opening + given + THINK_BLOCK.closing + content
        hidden = message | {"content": content.replace(END_THINK, f"<{_MARK}{END_THINK[1:]}")}
        return _continuation(render, asked, prompt, hidden).replace(_MARK, "")


def _parted(message: Message, style: Reasoning) -> tuple[str, str]:
    """An answer's reasoning, wherever it is given, and the rest of its content."""
    given, content = message.get("reasoning_content", "").strip(), message["content"]
    thought, closed, said = content.partition(style.tags[1])
    before, opened, within = thought.partition(style.opening.strip())
    if given or not closed or (opened and before.strip()):  # The last only speaks of the tags.
        return given, content
    return (within if opened else before).strip(), said.lstrip("\n")


def _header(render: Render, marked: list[Message]) -> tuple[str, str]:
    """The prompt after a mark: what a finished conversation has too, and what it lacks."""
    texts = render(marked, True), render([*marked, _ANSWER])
    tails = [text.partition(_MARK)[2] for text in texts]
    pairs = zip(*map(_TAG_OR_CHARACTER.findall, tails), strict=False)
    header = "".join(x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return header, tails[0].removeprefix(header)


def _continuation(render: Render, asked: list[Message], prompt: str, message: Message) -> str:
    """All that follows `prompt` if the answer is `message`."""
    if (finished := render([*asked, message])).startswith(prompt):
        return finished.removeprefix(prompt)
    # The history has changed, or the prompt opens a block of reasoning that a finished turn lacks.
    marked = [*asked[:-1], *(last | {"content": last["content"] + _MARK} for last in asked[-1:])]
    _, mark, tail = render([*marked, message]).partition(_MARK)
    header, opener = _header(render, marked) if asked else ("", "")
    if not (asked and mark and tail.startswith(header)):
        raise InputError(f"the chat template does not show where message {len(asked) + 1} starts")
    answer, tag = tail.removeprefix(header), opener.strip()
    if tag and answer.lstrip().startswith(tag):
        return answer.lstrip().removeprefix(tag).removeprefix(opener.partition(tag)[2])
    return answer


def _require_text(render: Render, messages: list[Message], index: int, text: str) -> None:
    """A template may quote or change the content, so where `text` leaves doubt, marks settle it."""
    message = messages[index]
    thought, closed, said = message["content"].rpartition(END_THINK)
    is_ordinary = message["role"] in ("user", "assistant") and "tool_calls" not in message
    if said.strip() and not (is_ordinary and said.strip() in text):
        content = thought + closed + _MARK + said + _MARK
        if _marks_shown(render, messages, index, {"content": content}) < 2:
            beside = " beside a tool call" * ("tool_calls" in message)
            raise _left_out(f"the {message['role']}'s text{beside}", index)


def _require_calls(render: Render, messages: list[Message], index: int) -> None:
    if calls := messages[index].get("tool_calls"):
        marked = [call | {"function": call["function"] | {"name": _MARK}} for call in calls]
        if _marks_shown(render, messages, index, {"tool_calls": marked}) < len(calls):
            raise _left_out("a tool call", index)


def _marks_shown(render: Render, messages: list[Message], index: int, changes: Message) -> int:
    """When the changed message is the latest answer, or the next answer is asked for."""
    is_answer = lambda at: messages[at]["role"] == "assistant"
    stop = index + 1 if is_answer(index) else next(filter(is_answer, range(index, len(messages))))
    changed = [*messages[:index], messages[index] | changes, *messages[index + 1 : stop]]
    return render(changed, not is_answer(index)).count(_MARK)


def _left_out(what: str, index: int) -> InputError:
    return InputError(
        f"message {index + 1}: the chat template cannot show {what}. Remove it, or use a model "
        "whose template can"
    )
