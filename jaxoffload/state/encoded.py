"""Fields of a leaf, as a codec over planes from any store."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from jaxoffload.state.boxes import Box
from jaxoffload.state.codecs import Codec, Plain
from jaxoffload.state.tensor import Chunk, Reader, Tensor

Total = Callable[[Callable[[], float]], float]  # Adds up a function's result over the processes.


class Encoded:
    """The kernel works on `planes`. Everyone else reads `fields`, and writes through `fill`."""

    def __init__(self, codec: Codec, planes: Sequence[Tensor]) -> None:
        self.codec, self.planes = codec, list(planes)
        self.bound = 0.0

    @classmethod
    def plain(cls, tensor: Tensor) -> Self:
        return cls(Plain(tensor.dtype), [tensor])

    @property
    def fields(self) -> list[Tensor]:
        if self.codec.fields == self.codec.planes:
            return self.planes
        return [_Field(self, index) for index in range(len(self.codec.fields))]

    def fill(self, readers: Sequence[Reader], total: Total) -> None:
        """Overwrites all the fields."""

        def read(box: Box) -> list[np.ndarray]:
            pairs = zip(readers, self.codec.fields, strict=True)
            return [np.asarray(reader(box), dtype).ravel() for reader, dtype in pairs]

        parts = self.planes[0].parts()
        if self.codec.has_bound:
            self.bound = total(lambda: sum(self.codec.bound_of(read(part)) for part in parts))
        for part in parts:
            with self.borrow(self.planes[0].locate(part), write=True) as planes:
                self.codec.encode(read(part), planes, self.bound)

    @contextlib.contextmanager
    def borrow(self, chunk: Chunk, write: bool = False) -> Iterator[list[np.ndarray]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(plane.borrow(chunk, write)) for plane in self.planes]


class _Field(Tensor):
    """Decodes what it lends. It can be written only if it is its codec's one field."""

    def __init__(self, encoded: Encoded, index: int) -> None:
        first = encoded.planes[0]
        super().__init__(first.shape, encoded.codec.fields[index], first.layout)
        self._encoded, self._index = encoded, index

    @contextlib.contextmanager
    def borrow(self, chunk: Chunk, write: bool = False) -> Iterator[np.ndarray]:
        codec, bound = self._encoded.codec, self._encoded.bound
        with self._encoded.borrow(chunk, write) as planes:
            if write:
                yield (values := np.empty(chunk.size, self.dtype))
                codec.encode([values], planes, bound)
            else:
                yield codec.decode(planes, bound)[self._index]
