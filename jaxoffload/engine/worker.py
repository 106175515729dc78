"""The thread that runs host updates: the one place where a pending update is waited for."""

from concurrent.futures import Future, ThreadPoolExecutor

from jaxoffload.engine.host import Job
from jaxoffload.engine.results import Phase, timed


class Worker:
    """A job runs to its end whatever happens to the caller, so Ctrl-C never tears an update."""

    def __init__(self, inline: bool = False) -> None:
        self.phases: list[Phase] = []  # Of the jobs that have been waited for.
        self._threads = None if inline else ThreadPoolExecutor(1, "jaxoffload-update")
        self._pending: Future[list[Phase]] | None = None
        self._is_delayed = False

    def start(self, job: Job) -> None:
        self._is_delayed = job.is_delayed
        if self._threads:
            self._pending = self._threads.submit(_run, job)
        else:
            self.phases += _run(job)

    def wait(self) -> None:
        """Raises the job's error, once. If interrupted, the job is still pending."""
        if (pending := self._pending) is not None:
            pending.exception()
            self._pending = None
            self.phases += pending.result()

    def catch_up(self) -> None:
        """Waits only for a job that the device must not overtake, or one that has ended."""
        if self._pending is not None and (self._pending.done() or not self._is_delayed):
            self.wait()

    def stop(self) -> None:
        if self._threads:
            self._threads.shutdown()


def _run(job: Job) -> list[Phase]:
    phases: list[Phase] = []
    try:
        with timed("update", phases):
            job.run()
    finally:
        job.release()
    return phases
