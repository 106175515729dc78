"""What each version of XLA:GPU must be told, in its own spelling."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jaxlib.version
from jax.experimental.xla_metadata import set_xla_metadata

# XLA copies a slice of host memory with a memcpy only if it has worked out the address ahead of
# the loop. Older versions take a backward loop's index for a forward one there, which would hand
# each layer another's gradient (openxla/xla#46231). For them, kernels do the copies.
PRECOMPUTES_ADDRESSES = jaxlib.version.__version_info__ >= (0, 11, 1)

# Whether the C++ kernel can be called on moments in host memory from a GPU program.
CALLS_KERNEL_ON_HOST_OPERANDS = jaxlib.version.__version_info__ >= (0, 11)

# Older versions have cuDNN compute a gradient for a boolean mask too (jax-ml/jax#39512).
CUDNN_SKIPS_MASK_GRADIENT = jax.__version_info__ >= (0, 11, 2)

# For a Trainer and for `plan` alike, so that what is planned is what runs.
COMPILER_OPTIONS: dict[str, bool | int | str] = {
    # Without it, copies to and from the host do not overlap with compute. Not every GPU has it on.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # cuBLAS takes every matrix product. Some of Triton's have no kernel until one is tuned on a
    # GPU, and they fuse differently in a streamed and in a resident step.
    "xla_gpu_enable_triton_gemm": False,
    # To join the products of one input, XLA would copy their matrices together in every tile.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
if not PRECOMPUTES_ADDRESSES:
    COMPILER_OPTIONS["xla_disable_hlo_passes"] = "dynamic-slice-annotator"


def jit_for(platform: str | None) -> Callable[..., jax.stages.Wrapped]:
    """`jax.jit`, with the options that the platform needs."""
    options = COMPILER_OPTIONS if platform == "gpu" else None
    return functools.partial(jax.jit, compiler_options=options)


def keeping_loops() -> contextlib.AbstractContextManager[None]:
    """A loop traced in this context stays a loop, even if it runs only once."""
    return set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"})


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or is_out_of_pinned_memory(error)


def is_out_of_pinned_memory(error: BaseException) -> bool:
    """As against the device's own. XLA pins from its pool, and a few bytes for each loop."""
    signs = ("Out of host memory", "xla_gpu_host_bfc", ") of pinned host memory")
    return any(sign in str(error) for sign in signs)
