"""Traces a step again with its transfers. This decides what crosses, and where in the program.

A scan stacks its results on the device, so a gradient that is sent after `jax.grad` returns has
been there whole. Here each layer's gradient is sent from the scan's body instead, and each layer of
a streamed weight is fetched there. Whatever cannot go by layer goes whole: a weight when it is
first needed, and a gradient as soon as it exists. How the bytes move is up to a `Transport`.

If the host does the indexing, a scan's body is rewritten by the same rules. So its slices cross one
by one as they are needed, and a scan within it slices them again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.typing import DTypeLike

from jaxoffload._compat import jaxprs
from jaxoffload._compat.jaxprs import Graph, Jaxpr, Node, Scan, Value
from jaxoffload._types import PyTree
from jaxoffload.device.transport import SLICE, Arrays, Crossing, Loop, Streamed, Term, Transport
from jaxoffload.spec.leaves import Leaf
from jaxoffload.spec.sharding import DATA_AXIS
from jaxoffload.state.partition import Partition

# A transfer takes microseconds whatever its size, so an activation with smaller layers stays.
LEAST_ACTIVATION_BYTES = 16 << 10
NOTHING_TO_OFFLOAD = (
    "offload_activations has nothing to offload: no scan of this model keeps a large array for "
    "backward. Run the layers in `jax.lax.scan`, each under `jax.checkpoint`."
)


def emit(
    jaxpr: Jaxpr,
    operands: Sequence[jax.Array],
    leaves: Sequence[Leaf],
    gradients: int,
    transport: Transport,
    offloads_activations: bool = False,
) -> tuple[list[jax.Array | None], list[int]]:
    """Evaluates a jaxpr that takes the leaves first, and returns so many gradients first.

    Returns its results, with the transport's in place of the gradients, and the numbers of the
    gradients that a loop builds up whole on the device.
    """
    streamed = [
        Streamed(i, leaf.partition, dtype=aval.dtype, handle=handle) if leaf.is_streamed else handle
        for i, (leaf, aval, handle) in enumerate(
            zip(leaves, jaxpr.in_avals, operands, strict=False)
        )
    ]
    terms = {i: Term(i, leaves[i].partition) for i in range(gradients)}
    scope = _Scope(jaxpr, [*streamed, *operands[len(leaves) :]], terms, transport, len(leaves))
    late = [x.leaf for value, own in scope.sends.items() if _comes_from_a_loop(value) for x in own]
    if offloads_activations:
        scope.offload(leaves[0].partition.mesh)
    others = scope.run()
    return [*(scope.sent[i] for i in range(gradients)), *others.values()], sorted(late)


class _Scope:
    """Traces the nodes of a program or of a scan's body, and owns what each value has become.

    Attributes:
        sends: The values that are sent from here.
        sent: The transport's result for each gradient.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        operands: Sequence[jax.Array | Streamed],
        terms: dict[int, Term],
        transport: Transport,
        leaves: int,
    ) -> None:
        """`terms` are for some of the jaxpr's results. Activations are numbered from `leaves`."""
        self._transport, self._leaves, self._graph = transport, leaves, Graph()
        inputs = [Value(aval) for aval in jaxpr.in_avals]
        outputs = self._graph.add(jaxpr, inputs)
        self._uses = self._graph.uses(outputs)
        self._results = {i: value for i, value in enumerate(outputs) if i not in terms}
        self._values: dict[Value, Any] = dict(zip(inputs, operands, strict=True))
        self._fetched: dict[Value, jax.Array] = {}
        self._slices: dict[object, jax.Array] = {}  # As they arrived.
        self._stacked: dict[Value, Term] = {}  # Scans' outputs, which leave from their bodies.
        self._absorbed: set[Node] = set()  # Between those and the results.
        self.sends: dict[Value, list[Term]] = {}
        self.sent: dict[int, jax.Array | None] = {}
        for i, term in terms.items():
            self._place(outputs[i], term)

    def offload(self, mesh: jax.sharding.Mesh) -> None:
        for value, activation in _offload(self._graph, self._uses, mesh, self._transport).items():
            self._values[value] = activation
            self._stacked[value] = Term(activation.leaf, activation.partition)

    def run(self) -> dict[int, jax.Array]:
        """The results that are no terms."""
        for node in self._graph.nodes:
            if node not in self._absorbed:
                self._trace(node)
                self._send(node.outputs)
        self._send(list(self.sends))  # Those that are inputs or constants.
        return {i: self._on_device(value) for i, value in self._results.items()}

    def _place(self, value: Value, term: Term) -> None:
        """Decides where a term leaves."""
        between: list[Node] = []
        found = self._find_stacked(value, term, between)
        cuts = {tuple(x.through(SLICE).axes) for x in found.values()}
        if len(cuts) == 1 and all(map(self._can_slice, found.values())):
            self._stacked |= found
            self._absorbed.update(between)
        else:
            self.sends.setdefault(value, []).append(term)

    def _find_stacked(self, value: Value, term: Term, between: list[Node]) -> dict[Value, Term]:
        """The scans' outputs that add up to `value`, or none if anything else has a part in it."""
        if (node := value.producer) is None or self._uses[value] != 1:
            return {}
        if scan := node.scan:
            return {value: term} if node.outputs.index(value) >= scan.carry_count else {}
        between.append(node)
        if _can_defer(node, self._transport):
            return self._find_stacked(node.inputs[0], term.through(node), between)
        if node.name == jaxprs.ADD_GRADIENTS and self._transport.host_indexes_and_adds:
            left, right = (self._find_stacked(x, term, between) for x in node.inputs)
            return left | right if left and right else {}
        return {}

    def _can_slice(self, crossing: Crossing) -> bool:
        axes = crossing.through(SLICE).axes
        if crossing.leaf >= self._leaves and len(axes) > 1:  # An activation lies by whole layers.
            return False
        return self._transport.moves_layers(crossing.partition, axes)

    def _send(self, values: Iterable[Value]) -> None:
        for value in values:
            for term in self.sends.pop(value, ()):
                grad = term.to_send(self._on_device(value))
                self.sent[term.leaf] = self._transport.send(term, grad)

    def _held(self, value: Value) -> Any:
        """An array, or a `Streamed` value."""
        return self._values[value] if value.constant is None else value.constant

    def _on_device(self, value: Value) -> jax.Array:
        if not isinstance(held := self._held(value), Streamed):
            return held
        if value not in self._fetched:
            self._fetched[value] = held.value_of(self._fetch(held))
        return self._fetched[value]

    def _fetch(self, weight: Streamed) -> jax.Array:
        """A slice crosses once in an iteration, however many values are made of it."""
        if not weight.axes:
            return self._transport.fetch(weight)
        if (key := (weight.leaf, *weight.axes)) not in self._slices:
            self._slices[key] = self._transport.fetch(weight)
        return self._slices[key]

    def _trace(self, node: Node) -> None:
        """Or defers the node, if it can wait for a streamed value's arrival."""
        inputs = list(map(self._held, node.inputs))
        streams = any(isinstance(x, Streamed) for x in inputs)
        if (scan := node.scan) and (streams or any(x in self._stacked for x in node.outputs)):
            self._scan(node, scan)
            return
        outputs: Sequence[jax.Array | Streamed]
        if streams and _can_defer(node, self._transport):
            outputs = [inputs[0].through(node)]
        elif streams and node.is_barrier:
            # Behind the barrier they are fetched anew, so the first copy can be dropped.
            outputs = self._transport.barrier(inputs)
        else:
            outputs = node.bind(*map(self._on_device, node.inputs))
        self._values.update(zip(node.outputs, outputs, strict=True))

    def _scan(self, node: Node, scan: Scan) -> None:
        count = scan.carry_count
        fixed = list(map(self._on_device, node.inputs[: scan.constant_count + count]))
        constants, carry = fixed[: scan.constant_count], fixed[scan.constant_count :]
        stacked, outputs = node.inputs[len(fixed) :], node.outputs
        fetches = {
            i: x.through(SLICE)
            for i, x in enumerate(map(self._held, stacked))
            if isinstance(x, Streamed) and scan.length and self._can_slice(x)
        }
        resident = {i: self._on_device(x) for i, x in enumerate(stacked) if i not in fetches}
        sends = {
            i: self._stacked[x].through(SLICE) for i, x in enumerate(outputs) if x in self._stacked
        }

        def operands(carry: Arrays, slices: dict[int, Any]) -> list[Any]:
            return [*constants, *carry, *(slices[i] for i in range(len(stacked)))]

        def as_it_is(
            carry: Arrays, slices: PyTree, fetched: Arrays
        ) -> tuple[Arrays, PyTree, Arrays]:
            layers = {i: x.value_of(y) for (i, x), y in zip(fetches.items(), fetched, strict=True)}
            results = dict(enumerate(jaxpr_as_fun(scan.body)(*operands(carry, slices | layers))))
            grads = [term.to_send(results.pop(i)) for i, term in sends.items()]
            return [results.pop(i) for i in range(count)], results, grads

        def rewritten(carry: Arrays, slices: PyTree, _: Arrays) -> tuple[Arrays, PyTree, Arrays]:
            given = operands(carry, slices | fetches)
            results = _Scope(scan.body, given, sends, self._transport, self._leaves).run()
            return [results.pop(i) for i in range(count)], results, []

        if self._transport.host_indexes_and_adds:
            loop = Loop(scan, rewritten, carry, resident, [], [])
        else:
            loop = Loop(scan, as_it_is, carry, resident, [*fetches.values()], [*sends.values()])
        carry, ys, results = self._transport.loop(loop)
        self._values.update(zip(outputs[:count], carry, strict=True))
        self._values.update((outputs[i], y) for i, y in ys.items())
        self.sent |= dict.fromkeys(term.leaf for term in sends.values())
        self.sent.update(zip((term.leaf for term in loop.sends), results, strict=True))


def _offload(
    graph: Graph, uses: Counter[Value], mesh: jax.sharding.Mesh, transport: Transport
) -> dict[Value, Streamed]:
    """The scans' large stacked outputs that nothing reads but other scans, a layer at a time."""
    made, sliced = list[Value](), Counter[Value]()
    for node in graph.nodes:
        if scan := node.scan:
            made += node.outputs[scan.carry_count :]
            sliced.update(node.inputs[scan.constant_count + scan.carry_count :])

    activations = {}
    for value in made:
        if not (0 < sliced[value] == uses[value] and _is_whole_bytes(value.dtype)):
            continue
        # XLA decides how it is split, later on. The batch's axis is the first, as a rule.
        split = [i for i, n in enumerate(value.shape) if i and n % mesh.shape[DATA_AXIS] == 0]
        spec = jax.P(*[None] * split[0], DATA_AXIS) if split else jax.P()
        partition = Partition(value.shape, mesh, spec)
        size = math.prod(value.shape[1:]) * value.dtype.itemsize
        if size >= LEAST_ACTIVATION_BYTES and transport.moves_layers(partition, [0]):
            number = transport.hold(partition, value.dtype)
            activations[value] = Streamed(number, partition, dtype=value.dtype, handle=None)
    return activations


def _is_whole_bytes(dtype: DTypeLike) -> bool:
    """Random keys are not, and nor are the numbers that XLA packs several to a byte."""
    is_number = jnp.issubdtype(dtype, jnp.number)
    return dtype == jnp.bool or (is_number and jax.dtypes.itemsize_bits(dtype) >= 8)


def _can_defer(node: Node, transport: Transport) -> bool:
    """Whether the node can as well be applied to each of the layers that the transport moves."""
    order = node.axis_order
    return order is not None and (transport.host_indexes_and_adds or order[:1] in ((), (0,)))


def _comes_from_a_loop(result: Value) -> bool:
    """Whether a loop made an array of the result's size, from which the result derives."""
    frontier, seen = [result], {result}
    while frontier:
        if (value := frontier.pop()).operation in jaxprs.LOOPS:
            return True
        if value.operation != jaxprs.MATRIX_PRODUCT:
            sources = {x for x in value.operands if getattr(x.aval, "size", -1) == result.aval.size}
            frontier += sources - seen
            seen |= sources
    return False
