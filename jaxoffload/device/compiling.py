"""What the GPU compiler must be told, so that transfers inside a step are fast and right."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version

# Without it, copies to and from the host do not overlap with compute. Not every GPU has it on.
GPU_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True}

if jaxlib.version.__version_info__ < (0, 11, 1):
    # This pass takes a backward loop's index into host memory for a forward one, which would hand
    # each layer another's gradient (openxla/xla#46231). Without it, the GPU computes the address.
    GPU_COMPILER_OPTIONS["xla_disable_hlo_passes"] = "dynamic-slice-annotator"


def jit_for(platform: str | None) -> Callable[..., Any]:
    options = GPU_COMPILER_OPTIONS if platform == "gpu" else None
    return functools.partial(jax.jit, compiler_options=options)
