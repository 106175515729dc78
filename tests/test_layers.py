"""Imports run one way."""

import re

from support import PACKAGE

LAYERS = ["kernel", "ffi", "transform", "transfer", "checkpoint", "trainer", "planner"]


def test_no_layer_imports_one_above_it():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders == set(LAYERS)
    for height, layer in enumerate(LAYERS):
        for file in PACKAGE.glob(f"{layer}/*.py"):
            named = re.findall(r"from jaxoffload(?:\.| import )(\w+)", file.read_text())
            assert not set(named) & set(LAYERS[height + 1 :]), file
