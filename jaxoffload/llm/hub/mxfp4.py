"""The four-bit experts of gpt-oss, read as the bfloat16 tensors that hold the same values.

32 inputs of one output make a block. It has 16 bytes, each with two E2M1 numbers, the first in the
low bits, and a power of two as its scale. A packed matrix is a wide one's transpose.
"""

import dataclasses
import functools
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from jaxoffload import _threads
from jaxoffload._errors import InputError
from jaxoffload.llm.hub.source import Document
from jaxoffload.llm.hub.storage import StoredTensor

BLOCKS, SCALES = "_blocks", "_scales"
BLOCK, BLOCK_BYTES, BIAS = 32, 16, 127
VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def widen_document(document: Document) -> Document:
    """The config.json that the model has once it is widened."""
    quantization = document.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if (document.get("model_type"), method) != ("gpt_oss", "mxfp4"):
        return document
    others = {key: x for key, x in document.items() if key != "quantization_config"}
    return others | {"dtype": "bfloat16"}


def widen(stored: Iterable[StoredTensor], owner: str) -> list[StoredTensor]:
    """With one tensor in the place of each pair of blocks and scales."""
    tensors = list(stored)
    packed = {x.key: x for x in tensors if x.dtype == "U8" and ".mlp.experts." in x.key}
    for blocks in [x for x in packed.values() if x.key.endswith(BLOCKS)]:
        name = blocks.key.removesuffix(BLOCKS)
        scales = packed.get(name + SCALES)
        if not scales or len(scales.shape) != 3 or blocks.shape != (*scales.shape, BLOCK_BYTES):
            raise InputError(f"{owner} has no {name}{SCALES} that match its {blocks.key}")
        experts, outputs, count = scales.shape
        shape = experts, count * BLOCK, outputs
        wide = dataclasses.replace(blocks, key=name, shape=shape, dtype="BF16")
        tensors[tensors.index(blocks)] = _Widened(**vars(wide), blocks=blocks, scales=scales)
        tensors.remove(scales)
    return tensors


@dataclasses.dataclass(frozen=True)
class _Widened(StoredTensor):
    blocks: StoredTensor
    scales: StoredTensor

    def read(self, begin: int, end: int) -> np.ndarray:
        _, inputs, outputs = self.shape
        size, parts = inputs * outputs, []
        for start in range(begin - begin % size, end, size):
            parts.append(
                self._of_expert(start // size, max(begin - start, 0), min(end - start, size))
            )
        return np.concatenate(parts)

    def extent(self, dtype: np.dtype) -> None:
        return None

    def _of_expert(self, expert: int, begin: int, end: int) -> np.ndarray:
        outputs = self.shape[2]
        first, last = begin // (BLOCK * outputs), -(-end // (BLOCK * outputs))
        pairs = _packed(self.blocks, expert)[:, first:last]
        exponents = _packed(self.scales, expert)[:, first:last, None].astype(np.int32) - BIAS
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(outputs, -1, BLOCK)
        values = np.ldexp(VALUES[codes], exponents).reshape(outputs, -1).T.ravel()
        return values[begin - first * BLOCK * outputs :][: end - begin]


@functools.lru_cache(2 * _threads.THREADS)
def _packed(tensor: StoredTensor, expert: int) -> np.ndarray:
    """Each piece of a wide matrix needs a little of every row of the packed one."""
    size = tensor.nbytes // tensor.shape[0]
    return tensor.read_bytes(expert * size, (expert + 1) * size).reshape(tensor.shape[1:])
