"""Output that can neither fail nor block, since it must not stand between a run and its save."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TextIO, TypeAlias

from tqdm import tqdm

Pending: TypeAlias = SimpleQueue[tuple[TextIO, str] | None]


def say(text: str) -> None:
    print(text, flush=True)


def is_terminal() -> bool:
    """Whether a person watches, and no log is kept."""
    return all(stream and stream.isatty() for stream in (sys.stdout, sys.stderr))


def bar(items: Sequence[Any] | None = None, **options: Any) -> tqdm:
    seconds = 0.1 if is_terminal() else 10  # A log file keeps every redrawing.
    return tqdm(items, dynamic_ncols=True, mininterval=seconds, **options)


class _Deferred:
    """A stream whose text another thread writes. A signal handler may use it too."""

    def __init__(self, stream: TextIO, pending: Pending) -> None:
        self._stream, self._pending = stream, pending
        self.is_open = True

    def write(self, text: str) -> int:
        if not self.is_open:  # A logger may have kept it.
            return self._stream.write(text)
        self._pending.put((self._stream, text))
        return len(text)

    def flush(self) -> None:
        """Every write is flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Meanwhile a pipe or a terminal may close, or its reader may stall. Ends once all is out."""
    pending: Pending = SimpleQueue()
    writer = threading.Thread(target=_write, args=[pending], name="jaxoffload-console", daemon=True)
    writer.start()
    out, err = _Deferred(sys.stdout, pending), _Deferred(sys.stderr, pending)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        out.is_open = err.is_open = False
        pending.put(None)
        writer.join()


def _write(pending: Pending) -> None:
    for stream, text in iter(pending.get, None):
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            _discard_all(stream)
        except (ValueError, AttributeError):  # It is closed or absent, or cannot encode this.
            continue


def _discard_all(stream: TextIO) -> None:
    """Else Python's own flush at exit would fail too, and change the exit status."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
