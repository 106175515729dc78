"""Keeps two runs from saving into one directory at the same time."""

import contextlib
import errno
import fcntl
import logging
import os
from pathlib import Path
from typing import BinaryIO

log = logging.getLogger("jaxoffload")

FILE_NAME = ".jaxoffload.lock"
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class DirectoryLock:
    """A `flock` on a file that exists only during a save. The system frees a dead run's lock.

    Locking the directory itself would need no file, but NFS keeps such a lock to one machine.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._file: BinaryIO | None = None
        self.is_held = False

    def acquire(self) -> None:
        while not self.is_held:
            self._close()
            self._file = file = self._path.open("ab")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError("another run is saving there; give each run a directory") from None
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                log.warning(
                    "jaxoffload: %s is on a file system without locks; let only one run save there",
                    self._path.parent,
                )
            # The last holder may have deleted the file after we opened it.
            with contextlib.suppress(FileNotFoundError):
                self.is_held = os.path.samestat(os.fstat(file.fileno()), self._path.stat())

    def release(self) -> None:
        """Safe to call at any time, and again."""
        if self.is_held:
            self.is_held = False
            with contextlib.suppress(OSError):  # A file that nobody has locked stops nobody.
                self._path.unlink()
        self._close()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
