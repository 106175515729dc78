"""A few threads, so that checksums and copies overlap with the disk."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

THREADS = 4  # Each holds a block or two, so they bound the memory too.

Item = TypeVar("Item")


def for_each(action: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    """Takes `items` lazily, in order. After an error or Ctrl-C, no action is left running."""
    pending, taking = iter(items), threading.Lock()
    errors: list[BaseException] = []
    is_stopped = False

    def work() -> None:
        while not (errors or is_stopped):
            with taking:
                try:
                    item = next(pending)
                except StopIteration:
                    return
            action(item)

    def help_out(busy: threading.Lock) -> None:
        with busy:
            try:
                work()
            except BaseException as error:
                errors.append(error)

    # Locks rather than `join`, which cannot wait for a thread whose `start` was interrupted.
    helpers = [threading.Lock() for _ in range(threads - 1)]

    def wait() -> None:
        for busy in helpers:
            with busy:
                pass

    try:
        for busy in helpers:
            threading.Thread(target=help_out, args=[busy], name="jaxoffload-checkpoint").start()
        work()
        wait()
    except BaseException:
        is_stopped = True
        wait()
        raise
    if errors:
        raise errors[0]
