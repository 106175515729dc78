"""Keeps a donated buffer in its own kind of memory.

Unless `jit` is given `out_shardings`, JAX hands each donated argument to the first free result of
its shape, wherever that should be. A step that donates only its optimizer state would get its new
weights in the moments' pinned buffers, and a copy of the moments besides.
"""

from collections import defaultdict
from typing import Any

from jax.extend.mlir import ir

ALIAS, KIND, DONE = "tf.aliasing_output", "mhlo.memory_kind", "jaxoffload.donations_paired"


def pair_within_memory_kinds(module: Any) -> None:
    """Mends the signature of a module that is being lowered, if any pair in it is crossed."""
    if DONE in module.operation.attributes:
        return
    module.operation.attributes[DONE] = ir.UnitAttr.get()
    main: Any = ir.SymbolTable(module.operation)["main"]
    if not all(name in main.attributes for name in ("arg_attrs", "res_attrs")):
        return
    arguments, results = _dicts(main.arg_attrs), _dicts(main.result_attrs)
    pairs = {i: int(attrs[ALIAS]) for i, attrs in enumerate(arguments) if ALIAS in attrs}
    if all(_kind(arguments[i]) == _kind(results[j]) for i, j in pairs.items()):
        return

    free = defaultdict(list)
    for j, result_type in enumerate(main.type.results):
        free[result_type, _kind(results[j])].append(j)
    argument_types = main.type.inputs
    for i in pairs:
        del arguments[i][ALIAS]
        if fitting := free[argument_types[i], _kind(arguments[i])]:
            arguments[i][ALIAS] = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), fitting.pop(0)
            )
    main.arg_attrs = ir.ArrayAttr.get(list(map(ir.DictAttr.get, arguments)))


def _dicts(attributes: Any) -> list[dict[str, Any]]:
    return [{named.name: named.attr for named in entry} for entry in attributes]


def _kind(attributes: dict[str, Any]) -> str:
    return attributes[KIND].value if KIND in attributes else "device"
