"""Imports run one way, and what depends on the extension or on JAX's insides has one home."""

import ast
from collections import Counter
from pathlib import PurePath

import pytest

from support import PACKAGE

# From the bottom up. The other modules whose names start with an underscore lie beside _compat.
LAYERS = ["_compat", "kernel", "ffi", "transform", "state", "spec", "fusion", "device"]
LAYERS += ["engine", "checkpoint", "trainer", "fit", "llm", "finetune"]
LAYERS += ["__init__", "doctor", "__main__"]
MOST_FILES = 15
VERSIONS = {"__version__", "__version_info__", "version"}


def imported(node, file):
    """The absolute names that one statement or call imports."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            package = ["jaxoffload", *file.parts][:-level] if level else []
            return [".".join(filter(None, [*package, module, alias.name])) for alias in names]
        case ast.Call(
            ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
            [ast.Constant(str(name)), *_],
        ):
            return [name]
    return []


def names_used(source, file):
    """What a module imports anywhere, and the attributes that it reads of those, as paths."""
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import)]
    aliases = {alias.asname: alias.name for node in imports for alias in node.names}
    # A version that is only printed decides nothing.
    fields = [node for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)]
    printed = {node.value for node in fields}
    for node in ast.walk(tree):
        yield from (name.split(".") for name in imported(node, file))
        if isinstance(node, ast.Attribute) and node not in printed:
            root, *rest = ast.unparse(node).split(".")
            yield [*aliases.get(root, root).split("."), *rest]


def height(name):
    if name in LAYERS:
        return LAYERS.index(name)
    return 0 if name.startswith("_") and not name.startswith("__") else LAYERS.index("__init__")


def faults(source, file):
    layer, found = PurePath(file.parts[0]).stem, set()
    if layer not in LAYERS and height(layer) > 0:
        return {"unlisted"}
    for root, *path in names_used(source, file):
        if root == "jaxoffload":
            target = path[0] if path else "__init__"
            if height(target) > height(layer):
                found.add("upward")
            if "_native" in path and layer != "kernel":
                found.add("_native")
        elif root in ("jax", "jaxlib") and layer != "_compat":
            if "_src" in path:
                found.add("jax._src")
            if VERSIONS & set(path):
                found.add("version")
    return found


def test_the_package_keeps_to_its_layers():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    assert PurePath("kernel/__init__.py") in files
    found = {str(file): faults((PACKAGE / file).read_text(), file) for file in files}
    assert {file: kinds for file, kinds in found.items() if kinds} == {}


def test_no_folder_is_crowded_and_no_two_modules_have_one_name():
    files = [path for path in PACKAGE.rglob("*.py") if not path.stem.startswith("__")]
    assert max(Counter(path.parent for path in files).values()) <= MOST_FILES
    names = [path.stem for path in files] + [x.name for x in {path.parent for path in files}]
    singulars = Counter(name.strip("_").removesuffix("s") for name in names)
    assert [name for name, count in singulars.items() if count > 1] == []


def test_the_engine_knows_no_route_and_the_loop_no_objective():
    engine = {path.stem: path.read_text() for path in (PACKAGE / "engine").glob("*.py")}
    assert {name for name, text in engine.items() if "DirectRoute" in text} == {
        "blueprint",  # It has the table of routes.
        "direct_check",
    }
    others = [*(PACKAGE / "finetune/running").glob("*.py"), *(PACKAGE / "fit").glob("*.py")]
    assert others and not [path for path in others if "dpo" in path.read_text().lower()]


@pytest.mark.parametrize(
    "file, source, fault",
    [
        ("state/a.py", "from jaxoffload import kernel, engine", "upward"),
        ("state/a.py", "import os, jaxoffload.engine.host as host", "upward"),
        ("state/a.py", "from .. import engine", "upward"),
        ("state/deep/__init__.py", "from ...engine import host", "upward"),
        ("state/a.py", "def f():\n  from jaxoffload import Trainer", "upward"),
        ("state/a.py", "import jaxoffload", "upward"),
        ("state/a.py", "importlib.import_module('jaxoffload.llm')", "upward"),
        ("trainer.py", "from .fit import plan", "upward"),
        ("_trees.py", "from jaxoffload.kernel import zeros", "upward"),
        ("novel/a.py", "", "unlisted"),
        ("novel.py", "", "unlisted"),
        ("engine/a.py", "from jaxoffload import _native", "_native"),
        ("engine/a.py", "from .._native import update", "_native"),
        ("ffi/a.py", "from jax import _src", "jax._src"),
        ("ffi/a.py", "import jax\njax._src.core", "jax._src"),
        ("ffi/a.py", "import jax as j\nold = j.__version_info__ < (0, 11)", "version"),
        ("ffi/a.py", "from jaxlib import version", "version"),
        ("engine/a.py", "from . import host\nfrom ..state import layout", None),
        ("_compat/a.py", "from jax._src import core\njax.__version_info__", None),
        ("doctor.py", "f'jax {jax.__version__}'", None),
    ],
)
def test_each_kind_of_fault_is_seen(file, source, fault):
    assert faults(source, PurePath(file)) == ({fault} if fault else set())
