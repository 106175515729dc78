"""Finds the values of `optax.inject_hyperparams` in an optimizer's state."""

from collections.abc import Iterable, Iterator

import jax
import optax

from jaxoffload._types import PyTree


def find_hyperparams(state_types: PyTree, names: Iterable[str]) -> dict[str, list[int]]:
    """For each name, the indices of the state's leaves that hold an injected value of that name.

    The optimizer need not be fused. Several groups may each have a value of the same name.

    Raises:
        ValueError: If a name is unknown, or if a schedule would overwrite its value.
    """
    tree = jax.tree.structure(state_types)
    indices: dict[str, list[int]] = {}
    scheduled: set[str] = set()
    for state in _injected_states(tree.unflatten(range(tree.num_leaves))):
        scheduled.update(state.hyperparams_states)
        for name, value in state.hyperparams.items():
            indices.setdefault(name, []).extend(jax.tree.leaves(value))

    found = {}
    for name in names:
        if not indices:
            raise ValueError(
                f"the optimizer has no hyperparameter {name!r} that can be set: build it with "
                "optax.inject_hyperparams, as in inject_hyperparams(cpu_adamw)(learning_rate=1e-3)"
            )
        if name not in indices:
            known = ", ".join(sorted(indices))
            raise ValueError(f"the optimizer has no hyperparameter {name!r}; it has {known}")
        if name in scheduled:
            raise ValueError(
                f"{name} follows a schedule, which would overwrite the new value at the next "
                "update. Give optax.inject_hyperparams a number for it instead."
            )
        found[name] = sorted(indices[name])
    return found


def _injected_states(tree: PyTree) -> Iterator[optax.InjectStatefulHyperparamsState]:
    is_injected = lambda node: isinstance(node, optax.InjectStatefulHyperparamsState)
    for state in filter(is_injected, jax.tree.leaves(tree, is_leaf=is_injected)):
        yield state
        yield from _injected_states(state.inner_state)
