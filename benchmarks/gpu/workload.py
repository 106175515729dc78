"""The model that is measured, and each way of training it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gpt
import jaxoffload
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.spec.options import Options
from train_gpt_flax import OptaxLoop

RATE, CLIP_NORM = 1e-4, 1.0
TRAINER_OPTIONS: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "delayed": {"delay": jaxoffload.Delay(warmup=1)},
    "streamed": {"delay": jaxoffload.Delay(warmup=1), "stream_params": True},
    "direct": {"transfer": "direct"},
    "hidden": {"transfer": "direct", "stream_params": True},
    "packed": {"transfer": "direct", "stream_params": True, "state_dtype": "int8", "accumulate": 2},
    "compact": {"state_dtype": "bfloat16"},
    "callback": {"transfer": "callback"},
}


def parked(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The recipe of JAX's documentation: the moments visit the device for every update."""

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        state = jax.device_put(state, jax.memory.Space.Device)
        updates, state = optimizer.update(grads, state, params)
        return updates, jaxoffload.to_host(state)

    return optax.GradientTransformation(lambda p: jaxoffload.to_host(optimizer.init(p)), update)


def require_route(trainer: jaxoffload.Trainer, transfer: str) -> None:
    """A Trainer only warns when it takes another route, whose figures would mislead."""
    if trainer.transfer != transfer:
        raise RuntimeError(f"the Trainer fell back from {transfer!r} to {trainer.transfer!r}")


LOOP_OPTIMIZERS = {
    "optax": optax.adamw(RATE),
    "recipe": parked(optax.adamw(RATE)),
    "dropin": jaxoffload.cpu_adamw(RATE),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    preset: str
    batch_size: int

    @property
    def model(self) -> gpt.GPT:
        return gpt.GPT(gpt.PRESETS[self.preset])

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.model.shapes()))

    @property
    def tokens(self) -> int:
        return self.batch_size * self.model.config.context

    @property
    def flops(self) -> int:
        """Of forward and backward. What a checkpoint recomputes is not counted."""
        config = self.model.config
        attention = 12 * config.layers * config.width * config.context
        return self.tokens * (6 * self.parameters + attention)

    def batch(self) -> np.ndarray:
        shape = self.batch_size, self.model.config.context + 1
        return np.random.default_rng(0).integers(self.model.config.vocabulary, size=shape)

    def params(self) -> Any:
        """One random stretch over and over, since drawing billions would take minutes."""
        stretch = np.random.default_rng(0).normal(0, gpt.INIT_STDDEV, 1_000_003).astype(np.float32)

        def quicken(weight: gpt.HostWeight) -> gpt.HostWeight:
            if np.prod(weight.shape) < stretch.size:
                return weight
            return gpt.HostWeight(weight.shape, lambda: np.resize(stretch, weight.shape))

        return jax.tree.map(quicken, self.model.init_on_host(0))

    def ring_bytes(self, route: str) -> int:
        options = Options(**TRAINER_OPTIONS[route])
        return sum(Blueprint(self.model.shapes(), jaxoffload.cpu_adamw(), options).rings)

    def start(self, route: str, compute_dtype: Any = jnp.bfloat16) -> Any:
        loss, options = self.model.loss, {"compute_dtype": compute_dtype, "clip_norm": CLIP_NORM}
        if route in LOOP_OPTIMIZERS:
            return OptaxLoop(loss, self.params(), LOOP_OPTIMIZERS[route], **options)
        options |= TRAINER_OPTIONS[route]
        trainer = jaxoffload.Trainer(loss, self.params(), jaxoffload.cpu_adamw(RATE), **options)
        require_route(trainer, options.get("transfer", "pinned"))
        return trainer
