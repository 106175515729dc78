"""Threads whose jobs run to their end, whatever a signal does to the caller.

A signal handler may run, and raise, between any two calls on the main thread, but never while that
thread is inside XLA or the kernel. So it only hands jobs over, by a single assignment, and waits
for them on a `SimpleQueue`, which holds no lock in Python.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TypeVar

import jax

Result = TypeVar("Result")

GRACE_SECONDS = 0.25  # What a job still gets after a second Ctrl-C.
WAKE_SECONDS = 0.1

_workers: weakref.WeakKeyDictionary["Worker", None] = weakref.WeakKeyDictionary()  # Oldest first.
_interrupts = 0  # How often Ctrl-C has been pressed since the last `Worker.call` began.


@dataclass
class _Job:
    """The thread drops `work` when it has ended."""

    work: Callable[[], object] | None = None
    error: BaseException | None = None
    ended: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Worker:
    """One thread. Give it a job only while it is idle."""

    def __init__(self, name: str) -> None:
        self._job = _Job()
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        thread = threading.Thread(target=_serve, args=[self._queue], name=name, daemon=True)
        thread.start()
        self.stop = weakref.finalize(self, _stop, self._queue, thread)
        self.stop.atexit = False
        _workers[self] = None

    @property
    def is_idle(self) -> bool:
        return self._job.work is None

    @property
    def has_failed(self) -> bool:
        """Whether `wait` has an error to raise."""
        return self._job.error is not None

    def start(self, work: Callable[[], object]) -> None:
        self._job = _Job(work)
        self._queue.put(self._job)

    def join(self, timeout: float | None = None) -> bool:
        """Whether the job has ended. If interrupted, it goes on."""
        job = self._job
        try:
            while job.work is not None:
                self._queue.put(job)  # In case `start` was interrupted. No job runs twice.
                _take(job.ended, timeout)
                job.ended.put(None)  # For a wait that this interrupted.
        except Empty:
            return False
        except KeyboardInterrupt as interrupt:
            _count(interrupt)
            raise
        return True

    def wait(self) -> None:
        """Joins the job, and raises its error, once."""
        self.join()
        if (error := self._job.error) is not None:
            self._job.error = None
            raise error

    def call(self, work: Callable[[], Result]) -> Result:
        """Returns `work()`, which nothing but the caller's own wait for it can interrupt."""
        global _interrupts
        # A program with a handler of its own, like `finetune`, keeps the first Ctrl-C to itself.
        _interrupts = int(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        results: list[Result] = []
        x64 = jax.enable_x64(jax.config.read("jax_enable_x64"))  # Each thread has its own.
        self.start(x64(lambda: results.append(work())))
        self.wait()
        return results.pop()


def finish(workers: Iterable[Worker], error: BaseException | None) -> bool:
    """Joins the workers while `error` ends the run. After a second Ctrl-C it may give up."""
    _count(error)
    return all(worker.join(GRACE_SECONDS if _interrupts > 1 else None) for worker in workers)


def _take(queue: SimpleQueue[None], timeout: float | None) -> None:
    """A signal that comes just before a wait, or to another thread, does not wake it."""
    while timeout is None:
        with contextlib.suppress(Empty):
            return queue.get(timeout=WAKE_SECONDS)
    return queue.get(timeout=timeout)


def _count(error: BaseException | None) -> None:
    global _interrupts
    while error is not None:
        if isinstance(error, KeyboardInterrupt) and "is_counted" not in vars(error):
            vars(error)["is_counted"] = True
            _interrupts += 1
        error = error.__context__


@atexit.register  # After JAX has, so that this runs before JAX waits for the device.
def _finish_at_exit() -> None:
    """Python cannot shut down under a running job, so giving one up ends the process here."""
    with contextlib.suppress(KeyboardInterrupt):
        if finish(reversed(list(_workers)), getattr(sys, "last_value", None)):
            return
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(128 + signal.SIGINT)


os.register_at_fork(after_in_child=_workers.clear)


def _serve(queue: SimpleQueue[_Job | None]) -> None:
    while (job := queue.get()) is not None:
        if job.work is not None:
            try:
                job.work()
            except BaseException as error:
                job.error = error
            job.work = None  # Frees the gradients.
            job.ended.put(None)
        del job  # Its error would keep the Trainer alive.


def _stop(queue: SimpleQueue[_Job | None], thread: threading.Thread) -> None:
    queue.put(None)
    if thread is not threading.current_thread():
        thread.join()
