"""The RMS norm in Triton. Each pass reads its arrays once, where XLA's would read them thrice.

The arrays are [vectors, features], and a step takes `ROWS` of the vectors.
"""

import triton
import triton.language as tl


@triton.jit
def _places(step, count, FEATURES: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    vectors, features = step.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    exists = (vectors < count)[:, None] & (features < FEATURES)[None]
    return vectors[:, None] * FEATURES + features[None], exists


@triton.jit
def norm_forward(
    xs, scales, sizes, ys,
    EPSILON: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    STEPS: tl.constexpr,
):  # fmt: skip
    features, count = tl.arange(0, PADDED), tl.load(sizes)
    scale = tl.load(scales + features, features < FEATURES, 0.0)
    for step in range(STEPS):
        places, exists = _places(tl.program_id(0) * STEPS + step, count, FEATURES, PADDED, ROWS)
        x = tl.load(xs + places, exists, 0.0).to(tl.float32)
        gain = tl.rsqrt(tl.sum(x * x, 1) / FEATURES + EPSILON)
        tl.store(ys + places, (x * gain[:, None] * scale[None]).to(ys.dtype.element_ty), exists)


@triton.jit
def norm_backward(
    xs, scales, sizes, d_ys, d_xs, d_scales,
    EPSILON: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    STEPS: tl.constexpr,
):  # fmt: skip
    """Each block leaves its own part of the scale's gradient."""
    features, count = tl.arange(0, PADDED), tl.load(sizes)
    scale = tl.load(scales + features, features < FEATURES, 0.0)
    d_scale = tl.zeros((ROWS, PADDED), tl.float32)
    for step in range(STEPS):
        places, exists = _places(tl.program_id(0) * STEPS + step, count, FEATURES, PADDED, ROWS)
        x = tl.load(xs + places, exists, 0.0).to(tl.float32)
        d_y = tl.load(d_ys + places, exists, 0.0).to(tl.float32)
        gain = tl.rsqrt(tl.sum(x * x, 1) / FEATURES + EPSILON)[:, None]
        unit = x * gain
        d_unit = d_y * scale[None]
        along = tl.sum(d_unit * unit, 1)[:, None] / FEATURES
        tl.store(d_xs + places, (gain * (d_unit - along * unit)).to(d_xs.dtype.element_ty), exists)
        d_scale += d_y * unit
    own = d_scales + tl.program_id(0).to(tl.int64) * FEATURES
    tl.store(own + features, tl.sum(d_scale, 0), features < FEATURES)
