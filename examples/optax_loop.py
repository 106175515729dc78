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


class Result(NamedTuple):
    loss: jax.Array
    skipped: bool = False
    phases: tuple[Any, ...] = ()


class OptaxLoop:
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
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        with ocp.CheckpointManager(directory.absolute(), options=options) as manager:
            state = self.params, self.opt_state, extra
            manager.save(self.steps, args=ocp.args.StandardSave(state))

    def restore(self, directory: Path, *, extra: Any) -> Any:
        import orbax.checkpoint as ocp

        with ocp.CheckpointManager(directory.absolute()) as manager:
            if (step := manager.latest_step()) is None:
                raise FileNotFoundError(f"there is no checkpoint in {directory}")
            like = self.params, self.opt_state, extra
            restored = manager.restore(step, args=ocp.args.StandardRestore(like))
        self.params, opt_state, extra = restored
        offloaded = any(x.sharding.memory_kind != "device" for x in jax.tree.leaves(self.opt_state))
        self.opt_state, self.steps = jaxoffload.to_host(opt_state) if offloaded else opt_state, step
        return extra

    def close(self) -> None:
        jax.block_until_ready(self.params)
