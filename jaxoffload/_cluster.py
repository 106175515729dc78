"""Agreement among the processes of a mesh.

It goes through the coordination service of `jax.distributed`, not through collectives, so the
worker thread can use it while the devices are in the middle of a step.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jaxoffload._compat import internals

# For a process that is alive but stuck. The runtime's heartbeats notice a dead one much sooner.
PATIENCE_MS = 30 * 60 * 1000

Result = TypeVar("Result")
_clusters = itertools.count()


class PeerError(RuntimeError):
    """Another process failed, or can no longer be reached."""


class Cluster:
    """Every process must make the same calls in the same order."""

    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self.processes = sorted({device.process_index for device in mesh.devices.flat})
        self.size = len(self.processes)
        self.rank = self.processes.index(jax.process_index())
        self._name = f"jaxoffload/{next(_clusters)}" if self.size > 1 else ""
        self._rounds = itertools.count()

    def share(self, value: Any) -> list[Any]:
        """Every process's `value`, which must fit in JSON, in order of rank.

        Raises:
            PeerError: Another process has announced a failure in its place.
        """
        outcomes = self._exchange({"result": value})
        for process, outcome in zip(self.processes, outcomes, strict=True):
            if "error" in outcome:
                raise PeerError(f"process {process} failed: {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def together(self, action: Callable[[], Result]) -> list[Result]:
        """Shares the result of `action`. If it raises on any process, it raises on all."""
        with self._announcing(Exception):
            result = action()
        return self.share(result)

    @contextlib.contextmanager
    def agreeing(self, *kinds: type[Exception]) -> Iterator[None]:
        """An error of these kinds on any process raises on all. The body may share values too."""
        with self._announcing(*kinds):
            yield
        self.share(None)

    @contextlib.contextmanager
    def _announcing(self, *kinds: type[Exception]) -> Iterator[None]:
        """The others hear of an error at their next `share`, and only once."""
        try:
            yield
        except kinds as error:
            if not (isinstance(error, PeerError) or vars(error).get("is_announced")):
                vars(error)["is_announced"] = True
                self._exchange({"error": f"{type(error).__name__}: {error}"})
            raise

    def _exchange(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        client, turn = internals.coordination_client(), next(self._rounds)
        with self.watching_peers():
            client.key_value_set(f"{self._name}/{turn}/{self.rank}", json.dumps([self.rank, value]))
            client.wait_at_barrier(self._name, PATIENCE_MS, self.processes)
            entries = client.key_value_dir_get(f"{self._name}/{turn}/")
            client.key_value_delete(f"{self._name}/{turn - 1}/{self.rank}")
        by_rank = dict(json.loads(entry) for _, entry in entries)
        return [by_rank[rank] for rank in range(self.size)]

    def attempt(self, action: Callable[[], object]) -> str | None:
        """Why `action` failed on some process, if it did. For one that has a fallback."""
        failure = None
        try:
            action()
        except Exception as error:  # Whatever a backend raises, another route may still work.
            failure = str(error) or type(error).__name__
        return next(filter(None, self.share(failure)), None)

    @contextlib.contextmanager
    def watching_peers(self) -> Iterator[None]:
        """Says what a broken connection means."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            signs = ("gloo", "nccl", "barrier", "heartbeat", "unavailable", "deadline_exceeded")
            if self.size == 1 or not any(sign in str(error).lower() for sign in signs):
                raise
            raise PeerError(
                "lost contact with another process of the mesh. Start all of them again and "
                f"restore the last checkpoint. The runtime said: {error}"
            ) from error
