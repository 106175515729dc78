"""--template and --special-tokens: a tokenizer with what it lacked."""

import datetime
import json
import re
from collections.abc import Sequence
from pathlib import Path

from jaxoffload._errors import InputError
from jaxoffload.finetune.data import chat
from jaxoffload.llm.hub.documents import as_json
from jaxoffload.llm.hub.source import Document, Source, read_json
from jaxoffload.llm.hub.tokenizer import Tokenizer, read_tokenizer

MOST_BYTES, MOST_TOKENS = 1 << 24, 1 << 16
ADDED_TOKENS = "added_tokens.json"
# What a template from a file is taken to mean as a token. DeepSeek's have wide bars.
MARKUP = re.compile(r"<[|\uff5c][^\s<>{}]+[|\uff5c]>|<(?:start|end)_of_turn>|\[/?INST\]")
FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def extend(tokenizer: Tokenizer, template: str | None, special: Sequence[str]) -> Tokenizer:
    """Its first stop is then the token that ends the template's answers."""
    if len(special) > MOST_TOKENS:
        raise InputError(f"--special-tokens takes at most {MOST_TOKENS:,}")
    wanted = {text: PLAIN | {"special": True} for text in special}
    if template is None:
        return _with_tokens(tokenizer, wanted)
    path = Path(template).expanduser()
    is_file = path.is_file() or (path.suffix.lower() in FILE_SUFFIXES and not path.is_dir())
    settings, needed = _from_file(tokenizer, path) if is_file else _from_model(tokenizer, template)
    extended = _with_tokens(tokenizer.changed(settings=settings), wanted | needed)
    try:
        return _stopping_with_its_template(extended)
    except InputError as error:
        raise InputError(f"--template {template}: {error}") from None


def spellings(before: Tokenizer, after: Tokenizer) -> dict[int, list[int]]:
    """For each new token, those that spelled it."""
    added = _added(after) if after is not before else []
    new = (token for token in added if before.id_of(token["content"]) is None)
    return {token["id"]: before.encode(token["content"]).tolist() for token in new}


def _from_file(tokenizer: Tokenizer, path: Path) -> tuple[Document, dict[str, Document]]:
    """The settings that change, and the tokens that they need."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over the limit of 16 MiB for --template")
        is_json = path.suffix.lower() == ".json"
        text = read_json(path).get("chat_template") if is_json else path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read --template {path}: {error}") from None
    if not (isinstance(text, str) and "messages" in text):
        raise InputError(f"{path} holds no chat template")
    settings = {"chat_template": text}
    tokens = MARKUP.findall(_markup(tokenizer.changed(settings=settings)))
    return settings, {token: PLAIN | {"special": True} for token in tokens}


def _from_model(tokenizer: Tokenizer, name: str) -> tuple[Document, dict[str, Document]]:
    """Likewise. The model keeps a first token of its own."""
    donor = read_tokenizer(Source(name), None)
    if not donor.chat_template:
        raise InputError(f"--template {name} has no chat template")
    source = "".join(donor.templates.values())
    roles = {role: x for role, x in donor.named_tokens.items() if role in source}
    if "bos_token" in tokenizer.named_tokens:
        roles.pop("bos_token", None)
    settings = roles | {"chat_template": donor.settings["chat_template"]}
    markup = _markup(donor.changed(settings={"bos_token": roles.get("bos_token")}))
    tokens = (x for x in _added(donor) if x["content"].strip())
    needed = [x for x in tokens if x["content"] in markup or x["content"] in roles.values()]
    return settings, {token["content"]: token for token in needed}


def _added(tokenizer: Tokenizer) -> list[Document]:
    return tokenizer.document.get("added_tokens") or []


def _markup(tokenizer: Tokenizer) -> str:
    rendered = chat.samples(tokenizer, datetime.date.today())
    return " ".join([*rendered, *tokenizer.templates.values()])


def _with_tokens(tokenizer: Tokenizer, wanted: dict[str, Document]) -> Tokenizer:
    added, size = _added(tokenizer), tokenizer.size
    known, new = {token["content"] for token in added}, list[Document]()
    for text in (x for x in wanted if x not in known):
        if (index := tokenizer.id_of(text)) is None:
            index, size = size, size + 1
        new.append(wanted[text] | {"content": text, "id": index})
    if not new:
        return tokenizer
    special = [*tokenizer.settings.get("additional_special_tokens", [])]
    special += [token["content"] for token in new if token["special"]]
    extended = tokenizer.changed(
        document={"added_tokens": sorted(added + new, key=lambda token: token["id"])},
        settings={"additional_special_tokens": special},
    )
    for token in (x for x in new if extended.id_of(x["content"]) != x["id"]):
        raise InputError(f"this tokenizer cannot take the token {token['content']!r}")

    # Two more places may list them, and `transformers` prefers those.
    if listed := extended.inherited.get("added_tokens_decoder"):
        entries = {str(x["id"]): {key: x[key] for key in x if key != "id"} for x in new}
        extended.inherited["added_tokens_decoder"] = listed | entries
    if ADDED_TOKENS in extended.files:
        ids = {token["content"]: token["id"] for token in new}
        extended.files[ADDED_TOKENS] = as_json(json.loads(extended.files[ADDED_TOKENS]) | ids)
    return extended


def _stopping_with_its_template(tokenizer: Tokenizer) -> Tokenizer:
    if (stop := end_of_turn(tokenizer)) is None:
        return tokenizer
    stopping = tokenizer.changed(settings={"eos_token": tokenizer.decode([stop])})
    stopping.generation["eos_token_id"] = list(dict.fromkeys([stop, *tokenizer.eos_ids]))
    return stopping


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The first special token that the template puts after an answer."""
    turns = [{"role": role, "content": "\ufdd0"} for role in ("user", "assistant")]
    ending = tokenizer.encode(tokenizer.render_chat(turns).rpartition("\ufdd0")[2]).tolist()
    return next((x for x in ending if not tokenizer.decode([x], skip_special_tokens=True)), None)
