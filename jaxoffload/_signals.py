"""Stretches of code that a signal must not tear."""

import contextlib
import itertools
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
            handlers = list(map(signal.getsignal, _SIGNALS))
            pairs = zip(_SIGNALS, handlers, strict=True)
            for number, handler in itertools.compress(pairs, map(callable, handlers)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield
