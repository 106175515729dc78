"""Wherever the examples lie, and in whichever form, they give the same tokens."""

import bz2
import csv
import datetime
import functools
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import datasets
import huggingface_hub
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chat_models
from chat_models import chat, jsonl
from command import run, terminated_after
from jaxoffload import __main__
from jaxoffload.finetune import preparing
from jaxoffload.finetune.data import dataset, finding, text_files
from jaxoffload.finetune.data.finding import Selection
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.finetune.objectives.pairs import PairEncoder
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.start import Start
from jaxoffload.llm import InputError
from jaxoffload.llm.hub import loading
from support import LFS_POINTER

TEXTS = [("007", "NA"), ("1.50", "null"), ('Say "é", then;\ta\nline', " TRUE"), ("1e3", "-")]
PAIRS = [{"prompt": prompt, "completion": completion} for prompt, completion in TEXTS]
OTHER = [{"prompt": "other", "completion": "one"}]


@functools.cache
def encoder(template="qwen2", most=512, day=3, is_chat=True):
    date = datetime.date(2001, 2, day)
    return Encoder(chat_models.tokenizer(template), "tiny", most, date, is_chat)


def load(*paths, **options):
    return dataset.load(Selection(paths, **options), encoder())


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(path, rows):
    """In the container that its name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kinds = {".parquet": pyarrow.parquet.write_table, ".arrow": pyarrow.feather.write_feather}
    if path.suffix in kinds:
        kinds[path.suffix](pyarrow.Table.from_pylist(rows), path)
        return path
    if isinstance(rows, str):
        text = rows
    elif {".csv", ".tsv"} & {*path.suffixes}:
        text = table(rows, delimiter="\t" if ".tsv" in path.suffixes else ",")
    else:
        text = jsonl(rows)
    packers = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    packers[".zst"] = functools.partial(pyarrow.compress, codec="zstd", asbytes=True)
    path.write_bytes(packers.get(path.suffix, bytes)(text.encode()))
    return path


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    """That of these records in JSON Lines."""
    path = tmp_path_factory.mktemp("clean") / "clean.jsonl"
    return lambda records: load(save(path, records)).digest()


@pytest.fixture(autouse=True)
def as_the_command_runs(monkeypatch):
    """With PyTorch kept out. And nothing here may reach the hub."""
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "name",
    "jsonl.gz jsonl.bz2 jsonl.xz jsonl.zst csv tsv csv.gz parquet arrow".split(),  # noqa: SIM905
)
def test_each_container_gives_the_same_tokens(tmp_path, digest, name):
    first, second = save(tmp_path / f"a.{name}", PAIRS[:3]), save(tmp_path / "b.jsonl", PAIRS[3:])
    assert load(first, second).digest() == digest(PAIRS) != digest(PAIRS[::-1])


CELLS = st.lists(st.sampled_from(["0", "NA", ",", ";", "\t", '"', "\n", " ", "é", "text", "[{"]))


@settings(max_examples=30)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.sampled_from(",;\t|"))
def test_any_cell_stays_the_text_that_it_is(tmp_path_factory, digest, cells, delimiter):
    rows = [{"prompt": "".join(a) + "?", "completion": "".join(b) + "."} for a, b in cells]
    path = save(tmp_path_factory.getbasetemp() / "cells.csv", table(rows, delimiter=delimiter))
    assert load(path).digest() == digest(rows)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + table(PAIRS, lineterminator="\n").replace("\n", "\r\n"),
        "sep=;\n" + table(PAIRS, delimiter=";"),
        "Our examples,\n,\n" + table(PAIRS, quoting=csv.QUOTE_ALL) + ",\n\n",
        table(PAIRS).replace("prompt,completion", "Prompt ,COMPLETION"),
        table([{"": i} | pair | {"text": "", "weight": "1"} for i, pair in enumerate(PAIRS)]),
        table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
        table([x | {"train": "TRUE"} for x in PAIRS] + [OTHER[0] | {"train": "FALSE"}]),
        table([{"messages": json.dumps(chat(*texts)["messages"])} for texts in TEXTS]),
        table([x | {"prompt": json.dumps(chat(x["prompt"])["messages"])} for x in PAIRS]),
    ],
    ids=["excel", "sep", "title", "names", "index", "joined", "switch", "messages", "lists"],
)
def test_tables_as_spreadsheets_save_them_read_like_a_clean_one(tmp_path, digest, text):
    assert load(save(tmp_path / "a.csv", text)).digest() == digest(PAIRS)


@pytest.mark.parametrize(
    "text, message",
    [
        ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells, but the header has 2"),
        ("prompt,completion\na\n", "line 2: it has 1 cells"),
        ('prompt,completion\na,"b\nc,d\n', "line 2: .*starts with a quote"),
        ("text,Text\na,b\n", 'line 1: two columns are named "text"'),
        ("q;a\nb;c\n", 'line 2: .* but found "q", "a". .*--columns'),
        ("q,a\nb,text\nc,d\n", 'line 2: .* but found "q", "a"'),
        ("one\ntext\ntwo\n", 'line 2: .* but found "one"'),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        load(save(tmp_path / "a.csv", text))


TURNS = [("system", "S"), ("human", "a"), ("gpt", "b"), ("human", "c\nd"), ("gpt", "e")]
ALPACA = {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize(
    "record, columns",
    [
        (ALPACA, []),
        (ALPACA | {"instruction": "c\nd", "input": "", "text": "### c d ### e"}, []),
        ({"conversations": [{"from": role, "value": text} for role, text in TURNS]}, []),
        ({"conversations": chat("a", "b", "c\nd", "e")["messages"], "system": "S"}, []),
        (ALPACA | {"input": "c", "instruction": "d"}, ["instruction=input", "input=instruction"]),
        (ALPACA | {"output": "x", "Best": "e", "label": 3}, ["output=Best", "label="]),
    ],
)
def test_each_form_gives_the_same_tokens(tmp_path, digest, name, record, columns):
    if name == "a.csv":
        record = {key: json.dumps(x) if isinstance(x, list) else x for key, x in record.items()}
    found = load(save(tmp_path / name, [record]), columns=columns)
    assert found.digest() == digest([chat("a", "b", "c\nd", "e", system="S")])


def sharegpt(texts):
    return [{"from": ("human", "gpt")[i % 2], "value": x} for i, x in enumerate(texts)]


FORMS = {
    "messages": lambda a, b, _: chat(a, b),
    "sharegpt": lambda a, b, _: {"conversations": sharegpt([a, b])},
    "lists": lambda a, b, _: {"prompt": sharegpt([a]), "completion": sharegpt([a, b])[1:]},
    "whole": lambda a, b, _: {"prompt": a, "completion": chat(a, b)["messages"]},
    "history": lambda a, b, c: {"history": [[a, b]], "instruction": c, "output": b},
    "pair": lambda a, b, c: {"chosen": chat(a, b)["messages"], "rejected": sharegpt([a, c])},
}


def as_json_text(record):
    return {key: x if isinstance(x, str) else json.dumps(x) for key, x in record.items()}


WRITERS = {
    "plain.parquet": save,
    "text.parquet": lambda path, rows: save(path, list(map(as_json_text, rows))),
    "text.jsonl": lambda path, rows: save(path, list(map(as_json_text, rows))),
    "text.tsv": lambda path, rows: save(path, list(map(as_json_text, rows))),
    "printed.csv": save,
    "pandas.csv": lambda path, rows: pandas.DataFrame(rows).to_csv(path),
    "arrays.csv": lambda path, rows: pyarrow.Table.from_pylist(rows).to_pandas().to_csv(path),
    "datasets.csv": lambda path, rows: datasets.Dataset.from_list(rows).to_csv(path),
}
PIECES = ["a", "'", '"', "\\", "\n", "\t", " ", "é😀", "} {", "] [", "None", ", "]
CONTENTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=8)
@given(st.lists(st.tuples(CONTENTS, CONTENTS, CONTENTS), min_size=1, max_size=2))
def test_messages_give_the_same_tokens_in_every_container(tmp_path_factory, form, texts):
    rows = [FORMS[form](f"{a}?", f"{b}.", f"{c}!") for a, b, c in texts]
    if form == "pair":  # Arrow needs one type in a column, but not in two.
        ours = PairEncoder(chat_models.tokenizer("qwen2"), "tiny", 512, datetime.date.min)
    else:
        ours = encoder()
    folder = tmp_path_factory.mktemp("containers")
    expected = dataset.load(Selection([save(folder / "clean.jsonl", rows)]), ours).digest()
    for name, write in WRITERS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, "torch")
            patch.setattr(datasets.config, "TORCH_AVAILABLE", False)
            write(folder / name, rows)
        if form == "history" and "dtype=object" in (folder / name).read_text(errors="replace"):
            with pytest.raises(InputError, match="flattened by to_csv"):
                dataset.load(Selection([folder / name]), ours)
        else:
            assert dataset.load(Selection([folder / name]), ours).digest() == expected, name


def test_a_stray_quote_does_not_swallow_rows_of_a_tsv(tmp_path):
    text = 'prompt\tcompletion\nSing.\t"Tis the tide\nDepth?\tTen feet\nWidth?\tAbout 12"\n'
    with pytest.raises(InputError, match="line 2: a quote joins 3 lines"):
        load(save(tmp_path / "a.tsv", text))


def test_a_row_of_many_lines_has_the_limit_of_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MOST_CHARACTERS", 100)
    with pytest.raises(InputError, match="line 2: it is longer than the limit"):
        load(save(tmp_path / "a.csv", [{"prompt": "a\n" * 40, "completion": "b\n" * 40}]))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.jsonl.gz", "set/a.parquet"])
def test_a_pointer_of_git_lfs_is_refused_as_one(tmp_path, name):
    (tmp_path / "set").mkdir()
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(InputError, match="lfs pull"):
        load(tmp_path / name.partition("/")[0])


def test_a_missing_shard_is_named(tmp_path):
    shards = [save(tmp_path / f"train-0000{i}-of-00003.jsonl", PAIRS) for i in (0, 2)]
    with pytest.raises(InputError, match="train-00001-of-00003 is missing"):
        load(tmp_path)
    assert load(*shards).found.notes == ["without the shard train-00001-of-00003"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"columns": ["question=prompt"]}, "takes KEY=COLUMN"),
        ({"columns": ["system=sytem"]}, '"sytem", which no record has'),
        ({"split": "train"}, "is a file, which has no subsets or splits"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load(save(tmp_path / "a.jsonl", PAIRS), **options)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*chat("a")["messages"], {"role": "assistant", "tool_calls": [call]}]}


def test_a_call_gains_no_null_arguments_and_loses_none(tmp_path, digest):
    calls = [calling(port="Oban"), calling(day=3)]
    assert load(save(tmp_path / "a.parquet", calls)).digest() == digest(calls)
    calls.append(calling(port=None))
    assert load(save(tmp_path / "shards/a.jsonl", calls).parent).digest() == digest(calls)
    assert digest(calls[2:]) != digest([calling()])
    if hasattr(datasets, "Json"):
        kinds = datasets.Features(messages=datasets.List(datasets.Json()))
        rows = pyarrow.Table.from_pylist(
            [{"messages": [*map(json.dumps, x["messages"])]} for x in calls]
        )
        noted = rows.replace_schema_metadata(kinds.arrow_schema.metadata).cast(kinds.arrow_schema)
        pyarrow.parquet.write_table(noted, tmp_path / "b.parquet")
        assert load(tmp_path / "b.parquet").digest() == digest(calls)


def test_images_are_refused_by_name(tmp_path, digest):
    text = datasets.Value("string")
    kinds = datasets.Features(prompt=text, completion=text, photo=datasets.Image())
    rows = [PAIRS[0] | {"photo": None}, PAIRS[1] | {"photo": {"path": "a.png"}}]
    rows = pyarrow.Table.from_pylist(rows, kinds.arrow_schema)
    pyarrow.parquet.write_table(rows, path := tmp_path / "a.parquet")
    with pytest.raises(InputError, match='row 2: "photo" holds image data'):
        load(path)
    assert load(path, columns=["photo="]).digest() == digest(PAIRS[:2])


def test_a_folder_gives_the_shards_of_one_split_and_gains_no_files(tmp_path, digest):
    for name, rows in {"train-1": PAIRS[2:], "train-0": PAIRS[:2], "test": OTHER}.items():
        save(tmp_path / f"{name}.csv", rows)
    before = sorted(tmp_path.rglob("*"))
    assert load(tmp_path).digest() == digest(PAIRS)
    assert load(tmp_path, is_evaluation=True).digest() == digest(OTHER)
    assert sorted(tmp_path.rglob("*")) == before
    with pytest.raises(InputError, match="--split must be one of train, test"):
        load(tmp_path, split="dev")
    save(tmp_path / "more.csv", OTHER)
    with pytest.raises(InputError, match=r"more\.csv would be skipped"):
        load(tmp_path)


def test_a_folder_of_prose_loses_no_file(tmp_path, digest):
    save(tmp_path / "a.txt", "one\ntwo")
    assert load(tmp_path).digest() == digest([{"text": "one\ntwo"}])
    save(tmp_path / "b.md", "three")
    with pytest.raises(InputError, match=r"b\.md would be skipped"):
        load(tmp_path)


def test_a_folder_from_save_to_disk(tmp_path, digest, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        train = datasets.Dataset.from_list(PAIRS[::-1]).select([3, 2, 1, 0])
        parts = datasets.DatasetDict(train=train, test=datasets.Dataset.from_list(OTHER))
        parts.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    assert load(tmp_path).digest() == load(tmp_path / "train").digest() == digest(PAIRS)
    assert load(tmp_path, split="test").digest() == digest(OTHER)


CARD = """---
configs:
- {config_name: few, data_files: [{split: train, path: few/*}]}
- {config_name: all, data_files: [{split: sft, path: all/a*}, {split: dev, path: all/b*}]}
---
"""


@pytest.fixture
def repository(tmp_path):
    save(tmp_path / "set/README.md", CARD)
    for name, rows in {"few/a": PAIRS[:1], "all/a": PAIRS, "all/b": OTHER}.items():
        save(tmp_path / f"set/{name}.parquet", rows)
    return tmp_path / "set"


def test_a_repository_gives_its_subset_and_split(repository, digest):
    assert load(repository, subset="few").digest() == digest(PAIRS[:1])
    assert load(repository, subset="all", split="dev").digest() == digest(OTHER)
    with pytest.raises(InputError, match=r"few.*all"):
        load(repository)


def test_only_the_files_of_the_split_are_fetched_from_the_hub(repository, digest, monkeypatch):
    build, fetched = datasets.load_dataset_builder, []

    def as_from_the_hub(name, subset, revision, **options):
        assert (name, revision) == ("owner/set.v2", "tag")
        builder = build(str(repository), subset, **options)
        for files in builder.config.data_files.values():
            files[:] = [x.replace(str(repository), f"hf://datasets/{name}@c0ffee") for x in files]
        return builder

    def download(name, file, repo_type, revision):
        fetched.append((name, file, repo_type, revision))
        return repository / file

    monkeypatch.setattr(datasets, "load_dataset_builder", as_from_the_hub)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load(Path("owner/set.v2@tag"), subset="all", split="sft").digest() == digest(PAIRS)
    assert fetched == [("owner/set.v2", "all/a.parquet", "dataset", "c0ffee")]


def test_a_run_stays_with_the_commit_of_its_data(model, tmp_path, monkeypatch):
    commits = {"a" * 40: save(tmp_path / "old/train.jsonl", PAIRS)}

    def as_from_the_hub(_, name, subset, revision=None):
        return {"train": [f"hf://datasets/{name}@{revision or max(commits)}/train.jsonl"]}

    monkeypatch.setattr(finding, "_splits", as_from_the_hub)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **x: commits[x["revision"]])
    flags = {"model": model, "data": "owner/set", "steps": 2, "output": tmp_path / "out"}
    with terminated_after(1):
        run("finetune", **flags)
    commits["b" * 40] = save(tmp_path / "new/train.jsonl", OTHER)
    result = run("finetune", **flags)
    assert result.status == 0 and "Resuming" in result.out, result.err


@pytest.mark.parametrize("name", ["absent", "folder/absent", "absent/chats.jsonl.gz", "a/b/c"])
def test_a_missing_file_is_not_looked_for_on_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"cannot read {name}: No such file"):
        load(Path(name))


def test_stored_tokens_serve_only_the_same_data_and_settings(tmp_path, monkeypatch):
    paths = [save(tmp_path / "a.jsonl", [chat("q"), *PAIRS]), save(tmp_path / "b.csv", OTHER)]
    selection, read, reads = Selection(paths), finding.read, []
    monkeypatch.setattr(finding, "read", lambda *a, **k: reads.append(1) or read(*a, **k))

    def is_read(selection=selection, **changes):
        reads.clear()
        dataset.load(selection, encoder(**changes), tmp_path)
        return bool(reads)

    dataset.store(tmp_path, made := dataset.load(selection, encoder(), tmp_path))
    [stored] = tmp_path.glob("tokens-*")
    assert not is_read() and tmp_path.name.encode() not in stored.read_bytes()
    again = dataset.load(selection, encoder(), tmp_path)
    assert (again.digest(), again.groups.tolist()) == (made.digest(), made.groups.tolist())
    assert (again.examples, again.stops) == (6, made.stops)
    assert again.notes == ["1 left out: no turn of the assistant (line 1 of a.jsonl)"]

    for changes in ({"template": "qwq"}, {"most": 99}, {"day": 4}, {"is_chat": False}):
        assert is_read(**changes)
    for changes in ({"columns": ["a="]}, {"encoding": "cp1252"}, {"sources": paths[::-1]}):
        assert is_read(selection._replace(**changes))
    whole = stored.read_bytes()
    for damaged in (whole[:-30], whole.replace(made.ids.tobytes(), made.ids[::-1].tobytes())):
        stored.write_bytes(damaged)
        assert is_read()
    dataset.store(tmp_path, made)
    assert not is_read()
    save(paths[1], [{"prompt": "other", "completion": "two"}])
    assert is_read()


def test_the_first_bad_record_is_named_among_many_batches(tmp_path, digest, monkeypatch):
    records = [chat("a", "b", "c", str(i)) for i in range(20)]
    expected = digest(records)
    monkeypatch.setattr(dataset, "BATCH", 3)
    assert digest(records) == expected
    records[9]["messages"][3]["reasoning_content"] = "Found only at its second answer."
    with pytest.raises(InputError, match="line 10: message 4"):
        digest([*records[:10], {}, *records[10:]])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(chat_models.write_model(tmp_path_factory.mktemp("model"), "mistral"))


def test_eval_data_takes_the_place_of_the_split(tmp_path, model):
    many, long = save(tmp_path / "a.csv", PAIRS * 10), [{"text": "a" * 100}, *OTHER]
    flags = {"data": [many], "eval_data": [save(tmp_path / "b.jsonl", long)]}
    split = preparing.prepare(Start(Settings(model, **flags))).split
    assert (len(split.training.sequences), len(split.held_out.sequences)) == (40, 2)
    assert split.held_out.batch([0], 1)["weights"].sum() == 101 + len(" one") + 1
    with pytest.raises(InputError, match="take the place of --held-out"):
        preparing.prepare(Start(Settings(model, **flags, held_out=0.1)))


def report(model, **flags):
    prepared = preparing.prepare(Start(Settings(model, **flags)))
    return preparing.describe(prepared), prepared.split


def test_no_example_is_both_trained_and_validated_on(tmp_path, model):
    data, mixed = save(tmp_path / "a.csv", PAIRS), save(tmp_path / "b.jsonl", PAIRS[:2] + OTHER)
    said, split = report(model, data=[data], eval_data=[mixed])
    assert len(split.held_out.sequences) == 1 and "of --eval-data, 2 left out" in said
    with pytest.raises(InputError, match="every example of --eval-data is in --data"):
        report(model, data=[data, mixed], eval_data=[mixed])
    said, split = report(model, data=[data] * 5, held_out=0.1)
    assert not len(split.held_out) and "of --held-out, 2 left out" in said


def test_a_file_that_is_named_like_another_split_is_reported(tmp_path, model):
    save(tmp_path / "train.jsonl", PAIRS)
    save(tmp_path / "blood_test_results.jsonl", OTHER)
    assert "another split: blood_test_results.jsonl" in report(model, data=[tmp_path])[0]
    assert "another split" not in report(model, data=[tmp_path], eval_split="test")[0]


def test_a_preview_shows_every_source_and_what_is_only_spelled(tmp_path, model):
    first = save(tmp_path / "a.jsonl", [chat("a", "<|body|> or [INST]?")] * 3)
    files = ["--data", str(first), str(save(tmp_path / "b.csv", OTHER))]
    files += ["--eval-data", str(save(tmp_path / "c.csv", PAIRS))]
    lines = run("finetune", *files, model=model, preview=1).out.splitlines()
    names = [line.partition(",")[0] for line in lines if line.startswith("---")]
    assert names == ["--- a.jsonl", "--- b.csv", "--- validation: c.csv"]
    assert "<s>[INST] a[/INST]⟦ <|body|> or ⟪[INST]⟫?</s>⟧" in lines


def test_a_preview_marks_what_is_taught_and_loads_no_weights(tmp_path, model, capsys, monkeypatch):
    records = [chat("a\x1b", "b", "c", "d", system="S"), chat("q"), {"text": "t"}, {"bad": 1}]
    path = save(tmp_path / "a.jsonl", records)
    monkeypatch.setattr(loading, "load", lambda *_, **__: pytest.fail("the weights were loaded"))
    assert __main__.main(["finetune", "--model", model, "--data", str(path), "--preview", "3"]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == [
        "--- a.jsonl, line 1; split into several sequences, since a later prompt changes an "
        "earlier turn",
        r"<s>[INST] S: a\x1b[/INST]⟦ b</s>⟧",
        "--- and",
        r"<s>[INST] a\x1b[/INST] b</s>[INST] S: c[/INST]⟦ d</s>⟧",
        "",
        "--- a.jsonl, line 2; left out: no turn of the assistant",
        "",
        "--- a.jsonl, line 3",
        "<s>⟦t</s>⟧",
    ]
