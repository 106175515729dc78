"""The Trainer: gradients down, update, weights up."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoffload import _trees
from jaxoffload.engine import assembly, optimizers, saving
from jaxoffload.engine.results import Phase, StepResult, timed
from jaxoffload.engine.weights import Snapshot, stage_trained
from jaxoffload.engine.worker import Worker
from jaxoffload.model.options import Delay, Options, require_count
from jaxoffload.state.collect import collect

__all__ = ["Delay", "StepResult", "Trainer"]


class Trainer:
    """Trains with only compute-dtype weights on the device, and everything else on the host.

        with Trainer(loss_fn, params, jaxoffload.cpu_adamw(3e-4), delay=Delay()) as trainer:
            for batch in batches:
                print(trainer.step(batch).loss)
            params = trainer.params

    Use it from one thread. With several processes, all make the same calls in the same order.

    Args:
        loss_fn: `loss_fn(params, *args)` returns a scalar, or with `has_aux` a pair (loss, aux).
        params: Any pytree. It is copied, so drop it afterwards to free its memory. A leaf may be
            lazy: an object with `shape`, `dtype` and `__array__`, which is read once.
        optimizer: jaxoffload's own run fused in the kernel; any other Optax one runs jitted on the
            CPU device. `update_path` tells which.
        compute_dtype: bfloat16, float32, or float16, which brings dynamic loss scaling.
        clip_norm: As `optax.clip_by_global_norm`.
        accumulate: How many calls of `step` are averaged into one update.
        delay: See `Delay`. Without one, `step` waits for its update.
        trainable: A tree of booleans, a function from `params` to one, or a class of nodes, like
            `nnx.LoRAParam`.
        opt_state: An Optax state to continue from.
        transfer: "pinned", or the slower "callback", which needs no pinned memory.
        stream_params: Keeps the weights on the host too, and fetches each layer as it is needed.
        state_dtype: bfloat16 halves the moments. None follows the optimizer.
        mesh: Its axis "data" splits the batch. The host state is split over all its devices.
        param_specs: How the weights are split on the devices: PartitionSpecs in a tree like
            `params`, or a prefix of it. By default, as Flax's metadata or their placement says.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        optimizer: Any,
        *,
        has_aux: bool = False,
        compute_dtype: DTypeLike = jnp.bfloat16,
        clip_norm: float | None = None,
        accumulate: int = 1,
        delay: Delay | None = None,
        trainable: Any = None,
        opt_state: Any = None,
        transfer: str = "pinned",
        stream_params: bool = False,
        state_dtype: DTypeLike | None = None,
        mesh: jax.sharding.Mesh | None = None,
        param_specs: Any = None,
    ) -> None:
        options = Options(
            has_aux=has_aux,
            compute_dtype=compute_dtype,
            clip_norm=clip_norm,
            accumulate=accumulate,
            delay=delay,
            trainable=trainable,
            transfer=transfer,
            stream_params=stream_params,
            state_dtype=state_dtype,
            mesh=mesh,
            param_specs=param_specs,
        )
        with jax.set_mesh(None):
            parts = assembly.assemble(loss_fn, params, optimizer, opt_state, options)
        self._program, self._host, self._weights, self._state_types = parts
        self._model, self._options = self._host.model, options
        # An unfused update gathers its leaves, and only the main thread may issue collectives.
        self._worker = Worker(inline=self.update_path != "fused" and self._host.cluster.size > 1)
        self._evaluated: Snapshot | None = None
        self._is_closed = self._is_torn = False

    def step(self, *args: Any) -> StepResult:
        """Trains on one micro-batch, with the gradient of `loss_fn(params, *args)`."""
        host, program, route = self._host, self._program, self._program.route
        phases: list[Phase] = []
        with self._session(wait=False):
            self._evaluated = None
            with timed("transfer", phases):
                weights, scale = self._weights.of(host.visible), host.progress.window_scale
            with timed("device", phases):
                route.expect()
                sent, loss, aux = program.run(program.step, weights, np.float32(scale), args=args)
            with timed("transfer", phases):
                grads = route.receive(sent)
                del weights, sent  # From here on, the job alone keeps the gradients alive.

            with timed("wait", phases):
                self._worker.wait()
            job = host.accept(grads, float(loss))
            norm = host.take_report()
            self._worker.start(job)
            if not job.is_delayed:
                with timed("wait", phases):
                    self._worker.wait()
                norm = host.take_report()

        phases += self._worker.phases
        self._worker.phases.clear()
        skipped = norm is not None and not math.isfinite(norm)
        return StepResult(loss, aux, norm, skipped, scale, tuple(phases))

    def evaluate(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Returns `fn(params, *args)`, jitted, on `self.params` in the compute dtype."""
        if not callable(fn):
            raise TypeError(f"evaluate takes a function first, not {type(fn).__name__}")
        host = self._host
        with self._session():
            if host.latest.looks_ahead and self._evaluated is None:
                buffers = stage_trained(
                    self._model, self._program.route, self._options.compute_dtype
                )
                self._evaluated = Snapshot.of(host.master, buffers)
            weights = self._weights.of(self._evaluated or host.latest)
            return self._program.run(self._program.evaluator(fn), weights, args=args)

    @property
    def params(self) -> Any:
        """A NumPy copy of the float32 master weights, and of the frozen leaves as given."""
        with self._session(needs_device=False):
            types = (leaf.type for leaf in self._model.arrays)
            return self._model.tree(map(_trees.from_numpy, map(collect, self._arrays()), types))

    @property
    def opt_state(self) -> Any:
        """A NumPy copy of the state, in Optax's own tree. Frozen leaves are None in it."""
        with self._session(needs_device=False):
            restore = lambda array, like: _trees.from_numpy(collect(array), like)
            return jax.tree.map(restore, self._host.optimizer.state, self._state_types)

    @property
    def steps(self) -> int:
        """How many times `step` has been called, before a restore too."""
        return self._host.progress.steps

    @property
    def skipped_updates(self) -> int:
        with self._session(needs_device=False):
            return self._host.progress.windows - self._host.progress.updates

    @property
    def update_path(self) -> str:
        """Either "fused" or "optax"."""
        return "fused" if isinstance(self._host.optimizer, optimizers.FusedOptimizer) else "optax"

    @property
    def transfer(self) -> str:
        """The route in use, which is "callback" if pinning failed."""
        return self._program.route.name

    def set_params(self, params: Any) -> None:
        """The next step sees exactly these. Moments are kept; accumulated gradients are dropped."""
        with self._session():
            values = self._model.values(params)
            self._model.require_exact_frozen(values)
            with self._overwriting():
                assembly.assign(self._arrays(), values)
                self._host.progress.micro_batches = 0
                self._host.publish_master()

    def save(self, directory: str | os.PathLike[str], *, keep: int = 2, extra: Any = None) -> str:
        """Adds a checkpoint to `directory`, keeps the newest `keep`, and returns its path.

        It is durable on return. `extra` is any pytree of arrays and numbers to store along with it,
        such as batch statistics or a position in the data.
        """
        require_count("keep", keep, least=1)
        with self._session():
            return saving.save(directory, keep, self._host, self._arrays(), extra)

    def restore(self, directory: str | os.PathLike[str], *, extra: Any = None) -> Any:
        """Continues from the newest complete checkpoint in `directory`, or the one that it is.

        Returns what was saved as `extra`, if given a tree like it.

        Raises:
            FileNotFoundError: There is no checkpoint.
            CheckpointError: It is damaged or belongs to another model. Nothing has changed.
        """
        with self._session(may_be_torn=True):
            load = saving.verify(directory, self._host, self._arrays(), extra)
            with self._overwriting():
                return load()

    def close(self) -> None:
        """Ends the pending update and frees the device. `params` and `opt_state` stay readable."""
        if self._is_closed:
            return
        try:
            self._worker.wait()
        finally:
            self._is_closed = True
            self._worker.stop()
            self._evaluated = None
            self._weights.forget()
            self._host.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _arrays(self) -> list[Any]:
        return self._host.master + [staged.host for staged in self._weights.frozen]

    @contextlib.contextmanager
    def _session(
        self, *, wait: bool = True, needs_device: bool = True, may_be_torn: bool = False
    ) -> Iterator[None]:
        if self._is_closed and needs_device:
            raise RuntimeError("the Trainer is closed")
        if self._is_torn and not may_be_torn:
            raise RuntimeError("restore or set_params was cut short; restore a checkpoint to go on")
        self._worker.wait() if wait else self._worker.catch_up()
        with jax.set_mesh(None), self._host.cluster.watching_peers():
            yield

    @contextlib.contextmanager
    def _overwriting(self) -> Iterator[None]:
        self._is_torn, self._evaluated = True, None
        self._weights.forget()
        yield
        self._is_torn = False
