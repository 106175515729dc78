"""Reads and writes from any thread, with a bound on the page cache if asked."""

import contextlib
import fcntl
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxoffload import _host
from jaxoffload.state.block_file import BLOCK, scratch_bytes

log = logging.getLogger("jaxoffload")

UNCACHED_BYTES = 16 << 20  # How much may pass through the page cache before it is emptied.
HASHED_BYTES = 1 << 20


class File:
    """An open file. If `uncached`, little of it stays in the page cache."""

    def __init__(self, path: Path, mode: str, uncached: bool) -> None:
        self.path, self._uncached = path, uncached
        self._file = path.open(mode, buffering=0)
        self._counting, self._cached = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
                raise OSError("it ends too early")
            done += count
        if self._has_cached_enough(done):
            self.evict()

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:], offset + done)
        if self._has_cached_enough(done):
            self.flush()
        elif done:
            # Linux answers by starting to write, so the disk works while we do.
            _advise_unneeded(self.descriptor, offset, done)

    def flush(self) -> None:
        os.fsync(self.descriptor)
        self.evict()

    def evict(self) -> None:
        if self._uncached:
            _advise_unneeded(self.descriptor)

    def close(self) -> None:
        self._file.close()

    def _has_cached_enough(self, more: int) -> bool:
        if not self._uncached:
            return False
        with self._counting:
            times, self._cached = divmod(self._cached + more, UNCACHED_BYTES)
        return times > 0


def flush(path: Path) -> None:
    """Puts a file's contents, or a directory's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _host.UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, refusal: Exception) -> Iterator[None]:
    """Holds a lock file, and then deletes it. Raises `refusal` if another process has it."""
    # A lock that falls back to a file's existence would outlive a run that is killed.
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise refusal from None
    except OSError as error:
        if error.errno not in _host.UNSUPPORTED:
            raise
        _warn_of_no_locks(path.parent)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # No lock is granted on a file that is unlinked.
            path.unlink()
        lock.release()


@functools.cache
def _warn_of_no_locks(folder: Path) -> None:
    log.warning(
        "jaxoffload: %s is on a file system without locks; let only one run save there", folder
    )


def as_bytes(values: np.ndarray) -> memoryview:
    """A view of a contiguous array. Python's buffers do not know most of JAX's dtypes."""
    return values.reshape(-1).view(np.uint8).data


def digest(path: Path, new: Callable[[], Any]) -> Any:
    """The file's hash, as `hashlib.file_digest` gives it. The file leaves the page cache."""
    with contextlib.closing(File(path, "rb", uncached=True)) as file:
        total, size, buffer = new(), file.size(), memoryview(bytearray(HASHED_BYTES))
        for offset in range(0, size, HASHED_BYTES):
            file.read_into(part := buffer[: size - offset], offset)
            total.update(part)
        file.evict()
    return total


def read_once(path: Path, offset: int, size: int) -> np.ndarray:
    """These bytes, none of which stay in the page cache. Direct I/O also spares the cores."""
    skipped = offset % BLOCK
    blocks = scratch_bytes(skipped + size)
    with contextlib.closing(File(path, "rb", uncached=True)) as file:
        try:
            fcntl.fcntl(file.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            done = os.preadv(file.descriptor, [blocks.data], offset - skipped)
        except (OSError, AttributeError):  # Some systems have none. Any other error comes again.
            done = 0
        if done < skipped + size:
            fcntl.fcntl(file.descriptor, fcntl.F_SETFL, 0)
            file.read_into(blocks[skipped : skipped + size].data, offset)
            file.evict()
    return blocks[skipped : skipped + size]


def _advise_unneeded(descriptor: int, offset: int = 0, length: int = 0) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)
