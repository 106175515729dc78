"""Stretches of code that a signal must not tear."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers, which run on the main thread, run only when this ends."""
    arrived: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: list(map(signal.raise_signal, arrived)))
        if threading.current_thread() is threading.main_thread():
            handlers = zip(_SIGNALS, map(signal.getsignal, _SIGNALS), strict=True)
            for number, handler in filter(lambda pair: callable(pair[1]), handlers):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield
