"""Reads and writes at an offset, from any thread, with a bound on the page cache if asked."""

import errno
import os
import threading
import weakref
from pathlib import Path

UNCACHED_BYTES = 16 << 20  # How much may pass through the page cache before it is emptied.


class File:
    """An open file. If `uncached`, little of it stays in the page cache."""

    def __init__(self, path: Path, mode: str, uncached: bool) -> None:
        self.path, self._uncached = path, uncached
        self._file = path.open(mode, buffering=0)
        self._counting, self._cached = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(self._file.fileno(), [buffer[done:]], offset + done)):
                raise OSError("it ends too early")
            done += count
        if self._has_cached_enough(done):
            self.evict()

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], offset + done)
        if self._has_cached_enough(done):
            self.flush()
        elif done:
            # Linux answers by starting to write, so the disk works while we do.
            _advise_unneeded(self._file.fileno(), offset, done)

    def flush(self) -> None:
        os.fsync(self._file.fileno())
        self.evict()

    def evict(self) -> None:
        if self._uncached:
            _advise_unneeded(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _has_cached_enough(self, more: int) -> bool:
        if not self._uncached:
            return False
        with self._counting:
            times, self._cached = divmod(self._cached + more, UNCACHED_BYTES)
        return times > 0


def flush_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have no such operation.
            raise
    finally:
        os.close(descriptor)


def _advise_unneeded(descriptor: int, offset: int = 0, length: int = 0) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)
