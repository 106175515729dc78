"""The Trainer: the public front of the engine."""

import contextlib
import functools
import inspect
import os
import traceback
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxoffload._compat import internals
from jaxoffload._types import LossFn, Optimizer, PyTree
from jaxoffload.checkpoint.saving import Checkpointer
from jaxoffload.engine import assembly
from jaxoffload.engine.optimizers import FusedOptimizer
from jaxoffload.engine.results import StepResult
from jaxoffload.spec.options import Delay, Options, require_count, require_weight

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The state is whole at every point of these, so a signal handler may look at it meanwhile.
_INTERRUPTIBLE = ("step", "evaluate", "flush")
_LOOKING = ("params", "opt_state", "skipped_updates", "save")
_AFTER_CLOSE = ("params", "opt_state", "skipped_updates", "close")


def _guarded(
    method: Callable[Concatenate["Trainer", Arguments], Result],
) -> Callable[Concatenate["Trainer", Arguments], Result]:
    """Refuses a call that cannot be exact, and shields the others from the caller's mesh."""
    name = method.__name__

    @functools.wraps(method)
    def call(self: "Trainer", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        cluster = self._pipeline.cluster
        if os.getpid() != self._process:
            raise RuntimeError("a forked process cannot use its parent's Trainer")
        if self._is_closed and name not in _AFTER_CLOSE:
            raise RuntimeError("the Trainer is closed")
        outer = _call_under_way(self)
        if outer and not (outer in _INTERRUPTIBLE and name in _LOOKING and cluster.size == 1):
            raise RuntimeError(
                f"{name} was called while {outer} is under way. In a signal handler, set a flag "
                "and act on it between steps."
            )
        eager = internals.outside_any_trace() if outer else contextlib.nullcontext()
        with eager, jax.set_mesh(None), cluster.watching_peers():
            return method(self, *args, **kwargs)

    return call


def _call_under_way(trainer: "Trainer") -> str | None:
    """Reads it from the stack, since an interrupt could leave a flag set."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame.f_locals for frame in frames if frame.f_code is _GUARD)
    _, *outer = (call["name"] for call in calls if call["self"] is trainer)
    return outer[0] if outer else None


_GUARD = _guarded(lambda _: None).__code__  # All guarded methods share it.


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
            lazy: an object with `shape`, `dtype` and `__array__`, which is read once, or in
            slices of its first axis if it is large and has `__getitem__`.
        optimizer: Any Optax transformation. jaxoffload's own run fused in the kernel, also behind
            a clip, in a partition or with injected hyperparameters. Others run jitted on the CPU
            device. `update_path` tells which.
        has_aux: Whether `loss_fn` returns a pair.
        compute_dtype: bfloat16, float32, or float16, which brings dynamic loss scaling.
        clip_norm: As `optax.clip_by_global_norm`.
        accumulate: How many calls of `step` are averaged into one update.
        delay: See `Delay`. Without one, `step` waits for its update.
        trainable: A tree of booleans, a function from `params` to one, or a class of nodes, like
            `nnx.LoRAParam`. Frozen weights are rounded to `compute_dtype` on the device; frozen
            constants, such as rotary frequencies, keep float32.
        opt_state: An Optax state to continue from.
        transfer: "pinned" leaves the copies to JAX. "direct" makes its own, which takes less host
            memory and, with `stream_params`, hides the update behind the next forward pass: see
            docs/design.md. The slower "callback" keeps nothing in pinned memory.
        stream_params: Keeps the weights on the host too, and fetches each layer as it is needed.
        state_dtype: bfloat16 halves the moments. int8 packs both into two bytes and, with bfloat16
            compute, the master weights into one more than the device's. None follows the optimizer.
        mesh: Its axis "data" splits the batch. The host state is split over all its devices.
        param_specs: How the weights are split on the devices: PartitionSpecs in a tree like
            `params`, or a prefix of it. By default, as Flax's metadata or their placement says.
        state_dir: Keeps the master weights and the moments on the disk of this directory, in a
            file without a name. Every update reads and writes all of them.
        host_memory: Bytes, or text such as "48GiB", that the whole process may take. With
            `state_dir`, RAM keeps what fits and the disk takes the rest: first the moments, then
            the master weights and, with transfer="direct", the gradients and the 16-bit weights.
        offload_activations: What a scan keeps for backward waits in host memory, and not on the
            device. It needs transfer="direct".
        borrow_frozen: The frozen leaves stay yours: checkpoints leave them out, and `restore` and
            `set_params` leave them alone. Streamed on the direct route, weights from `llm.load` are
            read from the model's files where `host_memory` has no room for them.
    """

    def __init__(
        self,
        loss_fn: LossFn,
        params: PyTree,
        optimizer: Optimizer,
        *,
        has_aux: bool = False,
        compute_dtype: DTypeLike = jnp.bfloat16,
        clip_norm: float | None = None,
        accumulate: int = 1,
        delay: Delay | None = None,
        trainable: PyTree = None,
        opt_state: PyTree = None,
        transfer: str = "pinned",
        stream_params: bool = False,
        state_dtype: DTypeLike | None = None,
        mesh: jax.sharding.Mesh | None = None,
        param_specs: PyTree = None,
        state_dir: str | os.PathLike[str] | None = None,
        host_memory: int | str | None = None,
        offload_activations: bool = False,
        borrow_frozen: bool = False,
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
            state_dir=state_dir,
            host_memory=host_memory,
            offload_activations=offload_activations,
            borrow_frozen=borrow_frozen,
        )
        with jax.set_mesh(None):
            self._pipeline = assembly.assemble(loss_fn, params, optimizer, opt_state, options)
        self._process, self._is_closed = os.getpid(), False
        self._checkpointer = Checkpointer(self._pipeline, has_given_state=opt_state is not None)

    @_guarded
    def step(self, *args: Any, weight: ArrayLike = 1.0) -> StepResult:
        """Trains on one micro-batch, with the gradient of `loss_fn(params, *args)`.

        A step happens whole or not at all. After Ctrl-C, `steps` tells which.

        Args:
            *args: Arrays and numbers, in any pytrees, are traced. Anything else is static.
            weight: A window's gradient is the mean of its calls, weighted by these. If the loss is
                a mean over tokens, pass their number. A call of weight 0 adds nothing.
        """
        return self._pipeline.step(args, require_weight(weight))

    @_guarded
    def flush(self) -> None:
        """Updates with the micro-batches accumulated so far, if any, as at the end of an epoch.

        The next step reports that update's norm.
        """
        self._pipeline.flush()

    @_guarded
    def evaluate(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Returns `fn(params, *args)`, jitted, on `self.params` as the loss would see them."""
        if not callable(fn):
            raise TypeError(f"evaluate takes a function first, not {type(fn).__name__}")
        return self._pipeline.evaluate(fn, args)

    @property
    @_guarded
    def params(self) -> PyTree:
        """A NumPy copy of the float32 master weights, and of the frozen leaves as given."""
        return self._pipeline.settle().read_params()

    @property
    @_guarded
    def opt_state(self) -> PyTree:
        """A NumPy copy of the state, in Optax's own tree. Frozen leaves are None in it."""
        return self._pipeline.settle().read_opt_state()

    @property
    def steps(self) -> int:
        """How many times `step` has been called, before a restore too."""
        return self._pipeline.steps

    @property
    @_guarded
    def skipped_updates(self) -> int:
        """How many updates were left out because their gradient was not finite."""
        self._pipeline.settle()
        return self._pipeline.progress.windows - self._pipeline.progress.updates

    @property
    def update_path(self) -> str:
        """Either "fused", for one pass of the kernel, or "optax", jitted on the CPU device."""
        return "fused" if isinstance(self._pipeline.state.optimizer, FusedOptimizer) else "optax"

    @property
    def transfer(self) -> str:
        """The route in use. "pinned" and "direct" stand in for each other, and then "callback"."""
        return self._pipeline.program.route.name

    @_guarded
    def set_params(self, params: PyTree) -> None:
        """The next step sees exactly these. Moments are kept; accumulated gradients are dropped."""
        model = self._pipeline.settle().model
        values = model.values(params)
        model.require_exact_frozen(values)
        self._pipeline.set_params(values)

    @_guarded
    def set_hyperparams(self, **values: ArrayLike) -> None:
        """Sets values of `optax.inject_hyperparams`, wherever in the optimizer they are.

            optimizer = optax.inject_hyperparams(jaxoffload.cpu_adamw)(learning_rate=1e-4)
            ...
            trainer.set_hyperparams(learning_rate=1e-5)

        They hold from the next update on, and checkpoints keep them.

        Raises:
            ValueError: A name is not injected, or follows a schedule. Nothing has changed.
        """
        for leaf, value in self._pipeline.settle().find_hyperparams(values):
            leaf.assign(value)

    @_guarded
    def save(
        self, directory: str | os.PathLike[str], *, keep: int = 2, extra: PyTree = None
    ) -> str:
        """Adds a checkpoint to `directory`, keeps this run's newest `keep`, and returns its path.

        It is durable on return. `extra` is stored along with it: any pytree of arrays and JSON-able
        values, such as batch statistics, a run's name or a position in the data.
        """
        require_count("keep", keep, least=1)
        return self._checkpointer.save(directory, keep, extra)

    @_guarded
    def save_params(self, directory: str | os.PathLike[str], *, extra: PyTree = None) -> str:
        """Adds a checkpoint of the weights alone, for `read_params`, and deletes no other."""
        return self._checkpointer.save_params(directory, extra)

    @_guarded
    def restore(self, directory: str | os.PathLike[str], *, extra: PyTree = None) -> PyTree:
        """Continues from the newest complete checkpoint in `directory`, or the one that it is.

        Returns what was saved as `extra`. A tree like it is needed only if that has classes of its
        own.

        Raises:
            FileNotFoundError: There is no checkpoint.
            CheckpointError: It is damaged or belongs to another model. Nothing has changed.
        """
        return self._checkpointer.restore(directory, extra)

    @_guarded
    def close(self) -> None:
        """Ends the pending update and frees the device. `params` and `opt_state` stay readable.

        So with `state_dir`, the disk space comes back only when the Trainer itself is dropped.
        """
        was_closed, self._is_closed = self._is_closed, True
        self._pipeline.close()
        if (left := self._pipeline.progress.window.micro_batches) and not was_closed:
            warnings.warn(
                f"jaxoffload: {left} accumulated micro-batches reached no update. Call flush() "
                "before close(), unless you will resume from a checkpoint.",
                stacklevel=3,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
