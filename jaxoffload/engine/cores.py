"""Which cores, and so which memory, serve each of this process's pieces."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from jaxoffload import _host, _threads
from jaxoffload._cluster import Cluster
from jaxoffload._types import Device
from jaxoffload.state.arrays import HostArray, pieces_of

Result = TypeVar("Result")


class Team(NamedTuple):
    """Cores of one NUMA node, and the pieces that they work on."""

    slots: list[int]  # Indices into a HostArray's pieces.
    cores: list[int]


def divide(
    nodes: Sequence[Sequence[int]], devices: Sequence[Sequence[int | None]], quota: int | None
) -> list[list[Team]]:
    """The teams of processes that may all use the same cores.

    `nodes` lists those cores by NUMA node, and `devices` each process's devices by the node that
    they hang on, where that is known.
    """
    shards = [(p, slot, node) for p, own in enumerate(devices) for slot, node in enumerate(own)]
    if len(shards) < sum(map(bool, nodes)):  # Binding would leave whole sockets idle.
        nodes = [[core for node in nodes for core in node]]
    usable = [i for i, cores in enumerate(nodes) if cores]
    members: dict[int, dict[int, list[int]]] = {}
    for i, (process, slot, node) in enumerate(shards):
        home = (
            node if node is not None and node in usable else usable[i * len(usable) // len(shards)]
        )
        members.setdefault(home, {}).setdefault(process, []).append(slot)

    teams: list[list[Team]] = [[] for _ in devices]
    most = max(quota // sum(map(len, members.values())), 1) if quota else None
    for home, processes in members.items():
        cores, ways = nodes[home], len(processes)
        for i, (process, slots) in enumerate(processes.items()):
            start, stop = i * len(cores) // ways, (i + 1) * len(cores) // ways
            teams[process].append(Team(slots, list(cores[start : max(stop, start + 1)][:most])))
    return teams


class CoreTeams:
    """Runs work on the pieces, each team on its own cores."""

    def __init__(self, cluster: Cluster, devices: Sequence[Device]) -> None:
        cores = _host.allowed_cores()
        own = [socket.gethostname(), cores, [getattr(d, "numa_node", None) for d in devices]]
        everyone = cluster.share(own)
        self.processes_on_host = sum(host == own[0] for host, _, _ in everyone)
        neighbors = [rank for rank, other in enumerate(everyone) if other[:2] == own[:2]]
        self.teams = [Team([0], [])]  # A lone piece leaves the choice to the kernel.
        if len(neighbors) * len(devices) > 1:
            nodes = [[core for core in node if core in cores] for node in _host.numa_nodes()]
            homes = [everyone[rank][2] for rank in neighbors]
            teams = divide(nodes or [cores], homes, _host.cpu_quota())
            self.teams = teams[neighbors.index(cluster.rank)]

    def run(self, work: Callable[[list[int]], Result]) -> list[Result]:
        """Calls `work(slots)` for all teams at once."""
        if not self.teams[0].cores:
            return [work(self.teams[0].slots)]

        def on_own_cores(team: Team) -> Result:
            with contextlib.suppress(AttributeError, OSError):  # Unbound, it is only slower.
                os.sched_setaffinity(0, team.cores)
            return work(team.slots)

        with _threads.Pool(len(self.teams), "jaxoffload-team") as threads:
            futures = [threads.submit(on_own_cores, team) for team in self.teams]
        return [future.result() for future in futures]

    def touch(self, planes: Iterable[HostArray]) -> None:
        """Claims the pages of fresh planes in RAM, each on its own team's NUMA node."""
        arrays = list(planes)

        def zero(slots: list[int]) -> None:
            for piece in pieces_of(arrays, slots):
                piece.fill(0)

        self.run(zero)
