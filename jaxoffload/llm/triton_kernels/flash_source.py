"""Causal attention in Triton, after FlashAttention-2 (Dao, 2023).

Queries, keys, values and their gradients are [rows, length, heads, features], as the layers make
them. `first` is [rows, length], and what is kept for each query is [rows, heads, length]. The grid
is (blocks, heads, rows). Each block writes only its own results, so nothing is atomic.

Scores are in base 2. The length is read at run time, so that one kernel serves every length.
"""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(-1e30)  # Finite, so that a query that sees nothing in a block yields no NaN.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _head(array, length, head, HEADS: tl.constexpr, FEATURES: tl.constexpr):
    """Where this row's first token has that head."""
    return array + (tl.program_id(2).to(tl.int64) * length * HEADS + head) * FEATURES


@triton.jit
def _places(
    head, tokens, length, HEADS: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr
):
    features = tl.arange(0, PADDED)
    places = head + tokens.to(tl.int64)[:, None] * (HEADS * FEATURES) + features[None]
    return places, (tokens < length)[:, None] & (features < FEATURES)[None]


@triton.jit
def _load(head, tokens, length, HEADS: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr):
    places, exists = _places(head, tokens, length, HEADS, FEATURES, PADDED)
    return tl.load(places, exists, 0.0)


@triton.jit
def _store(head, tokens, length, values, HEADS: tl.constexpr, FEATURES: tl.constexpr):
    places, exists = _places(head, tokens, length, HEADS, FEATURES, values.shape[1])
    tl.store(places, values.to(head.dtype.element_ty), exists)


@triton.jit
def _kept(array, length, head, HEADS: tl.constexpr):
    return array + (tl.program_id(2).to(tl.int64) * HEADS + head) * length


@triton.jit
def _earliest(first, tokens, length):
    """A token past the row's end sees nothing."""
    return tl.load(first + tl.program_id(2).to(tl.int64) * length + tokens, tokens < length, 2**30)


@triton.jit
def attention_forward(
    queries, keys, values, first, sizes, sinks, outs, log_totals,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    length, head = tl.load(sizes), tl.program_id(1)
    begin = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES  # The longest go first.
    i = begin + tl.arange(0, QUERIES)
    query = _load(_head(queries, length, head, HEADS, FEATURES), i, length, HEADS, FEATURES, PADDED)
    keys = _head(keys, length, head // (HEADS // KV_HEADS), KV_HEADS, FEATURES)
    values = _head(values, length, head // (HEADS // KV_HEADS), KV_HEADS, FEATURES)
    earliest = _earliest(first, i, length)

    out = tl.zeros((QUERIES, PADDED), tl.float32)
    total = tl.full((QUERIES,), 1, tl.float32)  # The sink's, which may be too low to count.
    peak = tl.full((QUERIES,), tl.load(sinks + tl.program_id(2) * HEADS + head), tl.float32)
    for start in range(tl.min(earliest) // KEYS * KEYS, tl.minimum(begin + QUERIES, length), KEYS):
        j = start + tl.arange(0, KEYS)
        key = _load(keys, j, length, KV_HEADS, FEATURES, PADDED)
        value = _load(values, j, length, KV_HEADS, FEATURES, PADDED)
        scores = tl.dot(query, tl.trans(key)) * (LOG2_E * FEATURES**-0.5)
        is_visible = (earliest[:, None] <= j[None]) & (j[None] <= i[:, None])
        scores = tl.where(is_visible, scores, HIDDEN)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        out = tl.dot(weights.to(value.dtype), value, out * fade[:, None])
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
    outs = _head(outs, length, head, HEADS, FEATURES)
    _store(outs, i, length, out / total[:, None], HEADS, FEATURES)
    tl.store(_kept(log_totals, length, head, HEADS) + i, peak + tl.log2(total), i < length)


@triton.jit
def attention_backward_queries(
    queries, keys, values, first, sizes, outs, log_totals, d_outs, d_queries, means,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also leaves each query's mean of its weights' gradients, for the other half of backward."""
    length, head = tl.load(sizes), tl.program_id(1)
    begin = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    i = begin + tl.arange(0, QUERIES)
    query = _load(_head(queries, length, head, HEADS, FEATURES), i, length, HEADS, FEATURES, PADDED)
    out = _load(_head(outs, length, head, HEADS, FEATURES), i, length, HEADS, FEATURES, PADDED)
    d_out = _load(_head(d_outs, length, head, HEADS, FEATURES), i, length, HEADS, FEATURES, PADDED)
    mean = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(_kept(means, length, head, HEADS) + i, mean, i < length)
    log_total = tl.load(_kept(log_totals, length, head, HEADS) + i, i < length, 0.0)
    keys = _head(keys, length, head // (HEADS // KV_HEADS), KV_HEADS, FEATURES)
    values = _head(values, length, head // (HEADS // KV_HEADS), KV_HEADS, FEATURES)
    earliest = _earliest(first, i, length)

    d_query = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(tl.min(earliest) // KEYS * KEYS, tl.minimum(begin + QUERIES, length), KEYS):
        j = start + tl.arange(0, KEYS)
        key = _load(keys, j, length, KV_HEADS, FEATURES, PADDED)
        value = _load(values, j, length, KV_HEADS, FEATURES, PADDED)
        scores = tl.dot(query, tl.trans(key)) * (LOG2_E * FEATURES**-0.5)
        is_visible = (earliest[:, None] <= j[None]) & (j[None] <= i[:, None])
        weights = tl.where(is_visible, tl.exp2(scores - log_total[:, None]), 0.0)
        d_scores = weights * (tl.dot(d_out, tl.trans(value)) - mean[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    d_queries = _head(d_queries, length, head, HEADS, FEATURES)
    _store(d_queries, i, length, d_query * FEATURES**-0.5, HEADS, FEATURES)


@triton.jit
def attention_backward_keys(
    queries, keys, values, first, sizes, ends, log_totals, means, d_outs, d_keys, d_values,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, FEATURES: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A block of keys sums over all the heads of its group, and the queries up to its `ends`."""
    length, own = tl.load(sizes), tl.program_id(1)
    begin = tl.program_id(0) * KEYS
    j = begin + tl.arange(0, KEYS)
    key = _load(_head(keys, length, own, KV_HEADS, FEATURES), j, length, KV_HEADS, FEATURES, PADDED)
    values = _head(values, length, own, KV_HEADS, FEATURES)
    value = _load(values, j, length, KV_HEADS, FEATURES, PADDED)
    end = tl.load(ends + tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))

    d_key = tl.zeros((KEYS, PADDED), tl.float32)
    d_value = tl.zeros((KEYS, PADDED), tl.float32)
    for head in range(own * (HEADS // KV_HEADS), (own + 1) * (HEADS // KV_HEADS)):
        its_queries = _head(queries, length, head, HEADS, FEATURES)
        its_d_outs = _head(d_outs, length, head, HEADS, FEATURES)
        for start in range(begin, end, QUERIES):
            i = start + tl.arange(0, QUERIES)
            query = _load(its_queries, i, length, HEADS, FEATURES, PADDED)
            d_out = _load(its_d_outs, i, length, HEADS, FEATURES, PADDED)
            log_total = tl.load(_kept(log_totals, length, head, HEADS) + i, i < length, 0.0)
            mean = tl.load(_kept(means, length, head, HEADS) + i, i < length, 0.0)
            scores = tl.dot(key, tl.trans(query)) * (LOG2_E * FEATURES**-0.5)
            is_visible = (_earliest(first, i, length)[None] <= j[:, None]) & (j[:, None] <= i[None])
            weights = tl.where(is_visible, tl.exp2(scores - log_total[None]), 0.0)
            d_value = tl.dot(weights.to(d_out.dtype), d_out, d_value)
            d_scores = weights * (tl.dot(value, tl.trans(d_out)) - mean[None])
            d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    d_keys = _head(d_keys, length, own, KV_HEADS, FEATURES)
    _store(d_keys, j, length, d_key * FEATURES**-0.5, KV_HEADS, FEATURES)
    _store(_head(d_values, length, own, KV_HEADS, FEATURES), j, length, d_value, KV_HEADS, FEATURES)
