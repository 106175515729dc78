"""The manual's examples run, its links lead somewhere, and its error messages exist."""

import argparse
import doctest
import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxoffload
import problems
from jaxoffload.finetune import settings
from recipes import OURS
from support import PACKAGE, ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def page_to_run(page):
    compiles = any("jaxoffload.plan(" in code for code in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.compiler] * compiles)


@pytest.mark.parametrize("page", [page_to_run(page) for page in PAGES if examples(page)])
@pytest.mark.filterwarnings("error:jaxoffload")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params, batches = jax.tree.map(jnp.asarray, problems.weights()), problems.batches(4)
    names = {"loss_fn": problems.loss, "params": params, "batches": batches}
    trainers, init = [], jaxoffload.Trainer.__init__

    def note(trainer, loss_fn, *args, **options):
        init(trainer, loss_fn, *args, **options)
        trainers.append((trainer, loss_fn, trainer.params))

    monkeypatch.setattr(jaxoffload.Trainer, "__init__", note)
    for code in examples(page):
        exec(compile(code, str(page), "exec"), names)
    gains = [
        sum(loss_fn(before, x) - loss_fn(trainer.params, x) for x in batches[: trainer.steps])
        for trainer, loss_fn, before in trainers
        if trainer.steps
    ]
    assert all(gain > 0 for gain in gains), gains
    assert gains or "\nassert " in "".join(examples(page)), "nothing checks this page's examples"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_index_lists_every_page_and_the_manual_every_flag():
    index = (ROOT / "docs/README.md").read_text()
    pages = {path.name for path in ROOT.glob("docs/*.md")} - {"README.md"}
    assert set(re.findall(r"\]\(([\w-]+\.md)\)", index)) == pages
    text = "".join(page.read_text() for page in PAGES)
    flags = settings.add_flags(argparse.ArgumentParser(), is_plan=True).values()
    assert [x.dest for x in flags if not any(name in text for name in x.option_strings)] == []


def test_troubleshooting_quotes_real_messages():
    files = [*PACKAGE.glob("**/*.py"), *ROOT.glob("examples/*.py")]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    ours = (ROOT / "docs/troubleshooting.md").read_text().partition("## From JAX")[0]
    quotes = re.findall(r"^\| `(.*?)` \|", ours, re.MULTILINE)
    assert len(quotes) > 10
    assert [part for quote in quotes for part in quote.split(" ... ") if part not in source] == []


@pytest.mark.parametrize("name", vars(OURS))
def test_the_example_in_each_docstring_runs(name):
    params = jax.tree.map(jnp.asarray, problems.weights())
    names = {"functools": functools, "jax": jax, "jnp": jnp, "optax": optax}
    names |= {"jaxoffload": jaxoffload, "loss_fn": lambda p, batch: optax.tree.sum(p)}
    names |= {"params": params, "grads": params, "batch": None}
    example = doctest.DocTestParser().get_doctest(getattr(OURS, name).__doc__, names, name, "", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
