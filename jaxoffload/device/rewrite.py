"""Emits a traced step again, with its transfers moved inside the loops over layers.

A scan stacks its results on the device, so a gradient that is sent after `jax.grad` returns has
been there whole. Here each layer's gradient is sent from the scan's body instead. Likewise each
layer of a streamed weight is fetched in the body, one iteration before it is needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxoffload._compat import internals
from jaxoffload.device.graph import Graph, Node, Value
from jaxoffload.state.layout import Layout


@dataclass(frozen=True)
class Streamed:
    """A weight that is still on the host, and what to do to it when it arrives."""

    pinned: jax.Array
    layout: Layout
    dtype: Any
    deferred: tuple[Node, ...] = ()

    def fetch(self) -> jax.Array:
        return self._finish(jax.device_put(self.pinned, jax.memory.Space.Device), layer=False)

    def fetch_layer(self, layer: jax.Array) -> jax.Array:
        """Only the copy, so that nothing has to wait for it until `finish_layer`."""
        piece = jax.lax.dynamic_index_in_dim(self.pinned, layer, allow_negative_indices=False)
        return jax.device_put(piece, jax.memory.Space.Device)

    def finish_layer(self, fetched: jax.Array) -> jax.Array:
        return self._finish(fetched[0], layer=True)

    def _finish(self, x: jax.Array, layer: bool) -> jax.Array:
        return _apply(self.deferred, self.layout.gather(x.astype(self.dtype), layer=layer), layer)


@dataclass(frozen=True)
class Sink:
    """Takes a result to the host: `send(value, layer)`, where `layer` is None for all of it."""

    send: Callable[[jax.Array, jax.Array | None], jax.Array]
    takes_layers: bool


def emit(
    closed: Any, arguments: Sequence[Any], sinks: dict[int, Sink]
) -> tuple[list[Any], list[int]]:
    """Evaluates the jaxpr, passing result i to `sinks[i]`. Arguments may be `Streamed`.

    Returns the results, and the indices of those that a loop builds up whole on the device.
    """
    graph = Graph(closed)
    exits = dict(filter(None, (_exit(graph, i, sink) for i, sink in sinks.items())))
    absorbed = {node for way_out in exits.values() for node in way_out.deferred}
    emitter = _Emitter({**graph.constants, **dict(zip(graph.inputs, arguments, strict=True))})
    for node in graph.nodes:
        if node not in absorbed:
            emitter.run(node, exits)

    sent = {way_out.result: emitter.values[value] for value, way_out in exits.items()}
    late = [i for i in sinks if i not in sent and _comes_from_a_loop(graph.outputs[i])]
    for i in sorted(sinks.keys() - sent.keys()):
        sent[i] = sinks[i].send(jnp.asarray(emitter.on_device(graph.outputs[i])), None)
    results = [sent[i] if i in sent else emitter.on_device(v) for i, v in enumerate(graph.outputs)]
    return results, late


@dataclass(frozen=True)
class _Exit:
    """A scan's stacked output that, after the deferred operations, is a result for a sink."""

    result: int
    sink: Sink
    deferred: tuple[Node, ...]


def _exit(graph: Graph, result: int, sink: Sink) -> tuple[Value, _Exit] | None:
    value, deferred = graph.outputs[result], list[Node]()
    while sink.takes_layers and graph.uses[value] == 1 and (node := value.producer):
        if node.name == "scan":
            is_stacked = node.outputs.index(value) >= internals.scan_arity(node.params)[1]
            return (value, _Exit(result, sink, tuple(deferred))) if is_stacked else None
        if not _works_by_layer(node):
            break
        deferred.insert(0, node)
        value = node.inputs[0]
    return None


def _works_by_layer(node: Node) -> bool:
    if node.name == "transpose":
        return node.params["permutation"][0] == 0
    return node.name in ("convert_element_type", "copy", "name", "sharding_constraint")


def _apply(nodes: Sequence[Node], x: jax.Array, layer: bool) -> jax.Array:
    for node in nodes:
        if not layer:
            (x,) = node.bind(x)
        elif node.name != "sharding_constraint":  # The leaf's layout rules its layers.
            x = node.bind(x[None])[0][0]
    return x


def _comes_from_a_loop(result: Value) -> bool:
    frontier, seen = [result], {result}
    while frontier:
        if (node := frontier.pop().producer) is None or node.name == "dot_general":
            continue
        if node.name in ("scan", "while"):
            return True
        sizes = {value: getattr(value.aval, "size", None) for value in node.inputs}
        sources = {value for value, size in sizes.items() if size == result.aval.size} - seen
        seen |= sources
        frontier += sources
    return False


class _Emitter:
    def __init__(self, values: dict[Value, Any]) -> None:
        self.values = values
        self.fetched: dict[Value, jax.Array] = {}

    def on_device(self, value: Value) -> Any:
        if not isinstance(held := self.values[value], Streamed):
            return held
        if value not in self.fetched:
            self.fetched[value] = held.fetch()
        return self.fetched[value]

    def run(self, node: Node, exits: dict[Value, _Exit]) -> None:
        inputs = [self.values[value] for value in node.inputs]
        streams = any(isinstance(x, Streamed) for x in inputs)
        if node.name == "scan" and (streams or any(value in exits for value in node.outputs)):
            outputs = self._scan(node, exits)
        elif streams and _works_by_layer(node):
            outputs = [replace(inputs[0], deferred=(*inputs[0].deferred, node))]
        elif streams and node.name == "barrier":
            # Behind the barrier they are fetched anew, so the first copy can be dropped.
            released = node.bind(*(x.pinned if isinstance(x, Streamed) else x for x in inputs))
            outputs = [
                replace(x, pinned=y) if isinstance(x, Streamed) else y
                for x, y in zip(inputs, released, strict=True)
            ]
        else:
            outputs = list(node.bind(*map(self.on_device, node.inputs)))
        self.values.update(zip(node.outputs, outputs, strict=True))

    def _scan(self, node: Node, exits: dict[Value, _Exit]) -> list[Any]:
        constant_count, carry_count = internals.scan_arity(node.params)
        length, reverse = node.params["length"], node.params["reverse"]
        fixed = list(map(self.on_device, node.inputs[: constant_count + carry_count]))
        stacked = node.inputs[len(fixed) :]
        streamed = {
            i: x
            for i, value in enumerate(stacked)
            if isinstance(x := self.values[value], Streamed)
            and not x.layout.splits_layers
            and length
        }
        resident = {i: self.on_device(v) for i, v in enumerate(stacked) if i not in streamed}

        def fetch(layer: jax.Array) -> dict[int, jax.Array]:
            return {i: weight.fetch_layer(layer) for i, weight in streamed.items()}

        def leave(value: Value, y: jax.Array, layer: jax.Array) -> jax.Array:
            if value not in exits:
                return y
            return exits[value].sink.send(_apply(exits[value].deferred, y, layer=True), layer)

        def body(state: Any, scanned: Any) -> Any:
            (carry, fetched), (layer, slices) = state, scanned
            upcoming = fetch(jnp.clip(layer - 1 if reverse else layer + 1, 0, length - 1))
            slices = slices | {i: streamed[i].finish_layer(x) for i, x in fetched.items()}
            results = jaxpr_as_fun(node.params["jaxpr"])(
                *fixed[:constant_count], *carry, *(slices[i] for i in range(len(stacked)))
            )
            ys = zip(node.outputs[carry_count:], results[carry_count:], strict=True)
            return (list(results[:carry_count]), upcoming), [leave(v, y, layer) for v, y in ys]

        (carry, _), ys = jax.lax.scan(
            body,
            (fixed[constant_count:], fetch(jnp.int32(length - 1 if reverse else 0))),
            (jnp.arange(length, dtype=jnp.int32), resident),
            reverse=reverse,
            unroll=node.params["unroll"],
        )
        return [*carry, *ys]
