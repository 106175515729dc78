"""A file in `state_dir` that has no name, and is read and written around the page cache."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jaxoffload import _host
from jaxoffload._host import format_bytes
from jaxoffload.kernel.pages import private_zeros

BLOCK = 4096  # Direct I/O takes whole blocks, at aligned addresses.


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def aligned_bytes(size: int) -> np.ndarray:
    """Whole blocks that hold at least `size` bytes."""
    return _aligned(private_zeros(whole_blocks(size) + BLOCK, np.uint8))


def scratch_bytes(size: int) -> np.ndarray:
    """The same for one transfer: from malloc, since fresh pages cost more than the transfer."""
    return _aligned(np.empty(whole_blocks(size) + BLOCK, np.uint8))


def _aligned(memory: np.ndarray) -> np.ndarray:
    return memory[-memory.ctypes.data % BLOCK :][: memory.size - BLOCK]


class BlockFile:
    """Reads and writes whole blocks, from any thread and around the page cache."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with self._explained("create a file"):
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory, prefix="jaxoffload-") as file:
                self.descriptor = os.dup(file.fileno())
        self.close = weakref.finalize(self, _close, self.descriptor, os.getpid())
        self.close.atexit = False  # An update may still be running.
        self._edges = threading.Lock()
        if _host.file_system(directory) in ("tmpfs", "ramfs"):
            warnings.warn(
                f"jaxoffload: state_dir {directory} is in RAM (tmpfs), so it saves no memory.",
                stacklevel=1,
            )
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            self._is_direct = True
        except OSError:  # Then each transfer clears the page cache behind it.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self._is_direct = False

    def require(self, size: int) -> None:
        with self._explained(f"reserve {size} bytes ({format_bytes(size)})"):
            if size > (free := shutil.disk_usage(self._directory).free):
                raise OSError(errno.ENOSPC, f"only {format_bytes(free)} are free")

    def reserve(self, offset: int, size: int) -> None:
        """Until they are written, these bytes read as zeros."""
        with self._explained(f"reserve {size} bytes ({format_bytes(size)})"):
            if not size:
                return
            try:
                os.posix_fallocate(self.descriptor, offset, size)
            except OSError as error:
                if error.errno not in _host.UNSUPPORTED:
                    raise
                # A hole reads as zeros too, though it keeps no space from other programs.
                os.ftruncate(self.descriptor, max(offset + size, os.fstat(self.descriptor).st_size))

    def read(self, blocks: np.ndarray, offset: int) -> None:
        with self._explained("read the state"):
            self._transfer(os.preadv, blocks, offset)

    def write(self, blocks: np.ndarray, offset: int) -> None:
        with self._explained("write the state"):
            self._transfer(os.pwritev, blocks, offset)

    def write_within(self, blocks: np.ndarray, offset: int, begin: int, end: int) -> None:
        """Writes bytes `begin` to `end` of `blocks`. Another thread may share their edges."""
        first, last = whole_blocks(begin), end - end % BLOCK
        if first < last:
            self.write(blocks[first:last], offset + first)
        for start in {x - x % BLOCK for x in (begin, end) if x % BLOCK}:
            edge, own = scratch_bytes(BLOCK), slice(max(begin - start, 0), end - start)
            with self._edges:
                self.read(edge, offset + start)
                edge[own] = blocks[start : start + BLOCK][own]
                self.write(edge, offset + start)

    def _transfer(self, call: Callable[..., int], blocks: np.ndarray, offset: int) -> None:
        done = 0
        while done < blocks.size:
            if (count := call(self.descriptor, [blocks[done:]], offset + done)) == 0:
                raise OSError(errno.EIO, "the file has been cut short")
            done += count
        if not self._is_direct:
            if call is os.pwritev:
                os.fdatasync(self.descriptor)
            os.posix_fadvise(self.descriptor, offset, blocks.size, os.POSIX_FADV_DONTNEED)

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot {action} in state_dir {self._directory}: {error.strerror}"
            raise OSError(error.errno, message) from None


def _close(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # A forked data loader would hold on to the space.
            os.ftruncate(descriptor, 0)
    os.close(descriptor)
