"""An ordinary jitted Optax loop, with enough of the Trainer's interface to stand in for it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxoffload
import loop_checkpoints


class Result(NamedTuple):
    """As much of `jaxoffload.StepResult` as the example reads."""

    loss: jax.Array
    skipped: bool = False
    phases: tuple[Any, ...] = ()


class OptaxLoop:
    """Owns the weights and the optimizer's state, which each step donates to the next."""

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], jax.Array],
        params: Any,
        optimizer: optax.GradientTransformation,
        *,
        compute_dtype: Any,
        clip_norm: float,
    ) -> None:
        optimizer = optax.chain(optax.clip_by_global_norm(clip_norm), optimizer)
        narrow = lambda params: optax.tree.cast(params, compute_dtype)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def advance(params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
            loss, grads = jax.value_and_grad(lambda p: loss_fn(narrow(p), batch))(params)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, loss

        self._advance = advance
        self._apply = jax.jit(lambda fn, params, *args: fn(narrow(params), *args), static_argnums=0)
        self.params = jax.tree.map(lambda leaf: jnp.array(np.asarray(leaf)), params)
        self.opt_state = optimizer.init(self.params)
        self.steps = 0

    def step(self, batch: Any) -> Result:
        self.params, self.opt_state, loss = self._advance(self.params, self.opt_state, batch)
        self.steps += 1
        return Result(loss)

    def evaluate(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self._apply(fn, self.params, *args)

    def save(self, directory: Path, *, extra: Any) -> None:
        leaves = _by_name((self.params, self.opt_state, extra))
        arrays = {name: np.asarray(leaf, order="C") for name, leaf in leaves.items()}
        loop_checkpoints.write(directory, self.steps, arrays)

    def restore(self, directory: Path, *, extra: Any) -> Any:
        if not (found := loop_checkpoints.find(directory)):
            raise FileNotFoundError(f"there is no checkpoint in {directory}")
        step, path = max(found.items())
        like = self.params, self.opt_state, extra
        stored, wanted = loop_checkpoints.read(path), _by_name(like)
        for name in sorted(stored | wanted):
            there, here = (np.shape(x[name]) if name in x else "absent" for x in (stored, wanted))
            if there != here:
                raise jaxoffload.CheckpointError(
                    f"{path} does not match: {name} is {there} there, but {here} here"
                )

        def place(value: np.ndarray, old: Any) -> Any:
            if not isinstance(old, jax.Array):
                return value.item()
            return jax.device_put(value, old.sharding, may_alias=False)

        leaves = [place(stored.pop(name), old) for name, old in wanted.items()]
        self.params, self.opt_state, extra = jax.tree.structure(like).unflatten(leaves)
        self.steps = step
        return extra

    def close(self) -> None:
        jax.block_until_ready(self.params)


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
