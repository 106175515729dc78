"""Host bytes and update time of each process, with one and with two, on a core each. Linux only."""

import argparse
import multiprocessing
import os
import socket
import statistics
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from benchmarks import memory, timing

STEPS = 12


def measure(address: str, processes: int, rank: int, leaves: int) -> tuple[float, float]:
    """Resident bytes between steps, less the device's weights, and seconds of update."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    with memory.build(leaves, (8, 8), mesh=mesh) as small:
        small.step()  # Loads the compiler.
    before = memory.resident()
    with memory.build(leaves, memory.LEAF, mesh=mesh) as trainer:
        seconds = [trainer.step().update_time for _ in range(STEPS)]
        held = memory.resident() - before - 2 * leaves * int(np.prod(memory.LEAF))
    jax.distributed.shutdown()
    return held, statistics.median(seconds[2:])


def launch(processes: int, leaves: int) -> np.ndarray:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(measure, address, processes, i, leaves) for i in range(processes)]
        return np.max([job.result() for job in jobs], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=200, help="of parameters, in tens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    runs = np.array([[launch(n, args.millions // 10) for n in (1, 2)] for _ in range(args.rounds)])
    print(f"{timing.hardware()}; {args.millions}M parameters\n")
    print("| Each process | Alone | One of two | Ratio |\n|---|---|---|---|")
    for column, (name, unit) in enumerate([("Host MiB", 2**-20), ("Update, ms", 1e3)]):
        one, two = runs[:, :, column].T * unit
        cells = f"{np.median(one):,.0f} | {np.median(two):,.0f} | {np.median(two / one):.2f}"
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
