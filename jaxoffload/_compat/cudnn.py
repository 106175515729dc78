"""How each version of JAX calls cuDNN's attention."""

import jax

# Older versions have cuDNN compute a gradient for a boolean mask too (jax-ml/jax#39512).
SKIPS_MASK_GRADIENT = jax.__version_info__ >= (0, 11, 2)
