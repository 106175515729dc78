"""Work on a few threads, so that the disk and the cores are busy at once."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Self, TypeVar

THREADS = 4  # Each holds a few MiB.

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(
    action: Callable[[Item], object], items: Iterable[Item], threads: int = THREADS
) -> None:
    """After an error or Ctrl-C, no action is left running.

    An executor would hold a future for every block of the model. It also takes a global lock, on
    which a save from a signal handler could wait for ever.
    """
    pending, taking, ended = iter(items), threading.Lock(), threading.Event()
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while True:
                with taking:
                    if ended.is_set() or (item := next(pending, None)) is None:
                        return
                action(item)
        except BaseException as error:
            errors.append(error)
            ended.set()

    helpers = [threading.Thread(target=work, name="jaxoffload-io") for _ in range(1, threads)]
    try:
        with contextlib.suppress(RuntimeError):  # At exit, Python starts none.
            for helper in helpers:
                helper.start()
        work()
    finally:
        ended.set()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if errors:
        raise errors[0]


class Pool:
    """An executor that still works at exit, where Python's own refuses. Use it in a `with`."""

    def __init__(self, threads: int, name: str) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = _started(self._serve, threads, name)

    def submit(self, work: Callable[..., Result], *args: object) -> Future[Result]:
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(work(*args))
            except BaseException as error:
                future.set_exception(error)

        if self._threads:
            self._queue.put(run)
        else:
            run()
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Waits for all that was submitted."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        for run in iter(self._queue.get, None):
            run()


def _started(work: Callable[[], None], count: int, name: str) -> list[threading.Thread]:
    """Up to so many threads. At exit, some versions of Python start none."""
    threads = []
    with contextlib.suppress(RuntimeError):
        for _ in range(count):
            thread = threading.Thread(target=work, name=name, daemon=True)
            thread.start()
            threads.append(thread)
    return threads
