"""Names for the types that Python cannot spell."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optax

PyTree: TypeAlias = Any
Device: TypeAlias = Any  # jax.Device, which is a class of jaxlib's without stubs.
Optimizer: TypeAlias = optax.GradientTransformation
LossFn: TypeAlias = Callable[..., Any]  # Takes the weights, then the arguments of a step.
