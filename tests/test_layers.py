"""Imports run one way."""

import re

from support import PACKAGE

LAYERS = ["_compat", "kernel", "ffi", "transform", "state", "model", "fusion", "device"]
LAYERS += ["checkpoint", "engine", "planner"]


def test_no_layer_imports_one_above_it():
    for height, layer in enumerate(LAYERS):
        for file in PACKAGE.glob(f"{layer}/*.py"):
            named = re.findall(r"from jaxoffload(?:\.| import )(\w+)", file.read_text())
            assert not set(named) & set(LAYERS[height + 1 :]), file
