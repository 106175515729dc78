"""The thread that works on the host's state: the one place where pending work is waited for.

A signal handler may run, and raise, between any two calls on the main thread. So a job is handed
over by a single assignment, and waited for on a `SimpleQueue`, which holds no lock in Python.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from jaxoffload._signals import signals_deferred
from jaxoffload.engine.progress import Progress
from jaxoffload.engine.results import Phase, timed

Work = Callable[[Progress], Progress]


@dataclass
class _Job:
    """The thread replaces `progress` with what `work` makes of it, and then drops `work`."""

    progress: Progress
    work: Work | None = None
    is_delayed: bool = False
    error: Exception | None = None
    ended: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Worker:
    """Keeps the run's progress. A job runs to its end whatever happens to the caller."""

    def __init__(self, progress: Progress, inline: bool = False) -> None:
        self._job = _Job(progress)
        self._phases: list[Phase] = []
        self._inline = inline
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        thread = threading.Thread(
            target=_serve, args=(self._queue, self._phases), name="jaxoffload-update", daemon=True
        )
        thread.start()
        self.stop = weakref.finalize(self, _stop, self._queue, thread)  # At exit too.

    @property
    def progress(self) -> Progress:
        return self._job.progress

    def commit(self, progress: Progress, work: Work | None = None, delayed: bool = False) -> None:
        """While idle: adopts `progress`, and starts `work` on it. Both happen, or neither."""
        self._job = _Job(progress, work, delayed)
        self._start(self._job)

    def wait(self) -> None:
        """Raises the job's error, once. If interrupted, the job is still pending."""
        job = self._job
        self._start(job)  # In case `commit` was interrupted. No job runs twice.
        while job.work is not None:
            job.ended.put(job.ended.get())  # A signal handler's wait may have interrupted another.
        if (error := job.error) is not None:
            job.error = None
            raise error

    def catch_up(self) -> None:
        """Waits only for a job that the device must not overtake, or one that has ended."""
        if self._job.work is None or not self._job.is_delayed:
            self.wait()

    def take_phases(self) -> list[Phase]:
        """Those of the jobs that have ended since the last time."""
        return [self._phases.pop(0) for _ in range(len(self._phases))]

    def _start(self, job: _Job) -> None:
        if job.work is None:
            return
        if self._inline:
            with signals_deferred():
                _run(job, self._phases)
        else:
            self._queue.put(job)


def _serve(queue: SimpleQueue[_Job | None], phases: list[Phase]) -> None:
    while (job := queue.get()) is not None:
        _run(job, phases)
        del job  # Its snapshots would keep buffers alive.


def _run(job: _Job, phases: list[Phase]) -> None:
    if job.work is None:
        return
    try:
        with timed("update", phases):
            job.progress = job.work(job.progress)
    except Exception as error:
        job.error = error
    job.work = None  # Frees the gradients.
    job.ended.put(None)


def _stop(queue: SimpleQueue[_Job | None], thread: threading.Thread) -> None:
    queue.put(None)
    if thread is not threading.current_thread():
        thread.join()
