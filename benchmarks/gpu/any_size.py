"""Offloaded activations, tiles and the disk: each against a run without it, and against `plan`."""

import contextlib
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import optax

import jaxoffload
from benchmarks.budget import fingerprint
from benchmarks.gpu.workload import require_route
from jaxoffload import llm
from jaxoffload.device import direct
from jaxoffload.engine import memory
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fit import compiler, gpus, machine
from jaxoffload.llm.network import tiles as tiling
from jaxoffload.llm.network.layer import Implementations
from jaxoffload.state.stores import Tier, total_bytes

Findings = dict[str, Any]

STEPS, VOCABULARY, ROW = 2, 8192, 4096
MOST_OVER_PLAN = 1.1
# Of a leaf's gradient, by its norm. A GPU rounds two programs differently, in bfloat16.
MOST_DIFFERENCE = 0.05
STREAMED = {"transfer": "direct", "stream_params": True, "clip_norm": 1.0}
STILL = 1e-9  # A rate at which the first moment stays a sum of the first weights' gradients.


class Case(NamedTuple):
    """A Llama, a batch, and how they are trained."""

    layers: int
    width: int
    rows: int
    length: int
    options: dict[str, Any]
    rate: float = STILL
    tile_elements: int = tiling.ELEMENTS

    @property
    def model(self) -> llm.Model:
        heads = max(self.width // 128, 4)
        document = {"model_type": "llama", "num_hidden_layers": self.layers}
        document |= {"hidden_size": self.width, "intermediate_size": 7 * self.width // 2}
        document |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
        document |= {"vocab_size": VOCABULARY, "max_position_embeddings": self.length}
        return llm.describe(document).with_implementations(Implementations())  # As `plan` has them.

    def batch(self, seed: int) -> dict[str, np.ndarray]:
        """No token comes twice unless it must: a GPU adds up a token's gradients in any order."""
        shape, rng = (self.rows, self.length), np.random.default_rng(seed)
        draw = lambda: np.resize(rng.permutation(VOCABULARY).astype(np.int32), shape)
        batch = {"tokens": draw(), "targets": draw(), "segments": np.ones(shape, np.int32)}
        positions = np.tile(np.arange(self.length, dtype=np.int32), (self.rows, 1))
        return batch | {"positions": positions, "weights": np.ones(shape, np.float32)}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """With its tiles. Under `state_dir`, RAM keeps only half of the 16-bit weights."""

        def room(blueprint: Blueprint, _: int) -> dict[Tier, int]:
            half = total_bytes(blueprint.weight_types) // 2
            return {tier: half * (tier == Tier.WEIGHTS) for tier in blueprint.spillable}

        jax.clear_caches()
        with (
            mock.patch.object(tiling, "ELEMENTS", self.tile_elements),
            mock.patch.object(memory, "room", room),
            # As at any real size. A tiny model's ring would cut chunks, and read some bytes twice.
            mock.patch.object(direct, "LEAST_RING_BYTES", 4 << 20),
        ):
            yield

    @contextlib.contextmanager
    def trainer(self) -> Iterator[jaxoffload.Trainer]:
        model, adam = self.model, jaxoffload.cpu_adam(self.rate)
        with (
            self.scope(),
            jaxoffload.Trainer(model.loss, model.random_params(), adam, **self.options) as trainer,
        ):
            require_route(trainer, "direct")
            yield trainer


def activations(is_tiny: bool) -> Findings:
    """Each row of 4,096 tokens sends 192 MiB to the host."""
    options = STREAMED | {"state_dtype": "bfloat16"}
    without = Case(3, 64, 4, 64, options) if is_tiny else Case(24, 1024, 4 * _scale(), ROW, options)
    findings = _compare(without._replace(options=options | {"offload_activations": True}), without)
    if findings.get("planned_activation_bytes") == 0:
        findings["error"] = "nothing was offloaded"
    return findings


def tiles(is_tiny: bool, kind: str) -> Findings:
    """Two of Llama-3-8B's layers, on a large "batch" or on one long "row"."""
    options = STREAMED | {"state_dtype": "bfloat16"}
    case = Case(2, 4096, 2 * _scale(), ROW, options)
    if is_tiny:
        case = Case(2, 64, 8, 16, options, tile_elements=32 * 64)
    if kind == "row":
        case = case._replace(rows=1, length=case.rows * case.length)
    return _compare(case, case._replace(tile_elements=1 << 40))


def disk(is_tiny: bool) -> Findings:
    """0.9B parameters, which take 12 GB of the disk with their checkpoint."""
    options = STREAMED | {"state_dtype": "int8"}
    in_ram = (
        Case(4, 256, 1, 32, options, 1e-4) if is_tiny else Case(16, 2048, 1, ROW, options, 1e-4)
    )
    with tempfile.TemporaryDirectory() as folder:
        case = in_ram._replace(options=options | {"state_dir": folder, "host_memory": "64GiB"})
        findings = _planned(case)
        with case.trainer() as trainer:
            findings |= _train(case, trainer)
            trainer.save(folder)
            before = _traffic()
            _step(case, trainer, STEPS)
            findings |= {key: count - before[key] for key, count in _traffic().items()}
            trainer.restore(folder)
            _step(case, trainer, STEPS)
            findings |= _peaks(findings)
            got = fingerprint(trainer)
    with in_ram.trainer() as trainer:
        findings["step_seconds_without"] = _train(in_ram, trainer)["step_seconds"]
        _step(in_ram, trainer, STEPS)
        findings["same_bits"] = fingerprint(trainer) == got
    if not findings["same_bits"]:
        findings["error"] = "the state differs from that of a run in RAM"
    return _judged(findings)


def _scale() -> int:
    """From 3 to 8, so that the run without the feature takes at most half of JAX's pool."""
    pool = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return int(np.clip(pool >> 32, 3, 8))


def _compare(case: Case, without: Case) -> Findings:
    """The smaller run goes first, since a peak never falls."""
    findings = _planned(case)
    moments = lambda trainer: jax.tree.leaves(optax.tree.get(trainer.opt_state, "mu"))
    with case.trainer() as trainer:
        findings |= _train(case, trainer)
        findings |= _peaks(findings)
        got = moments(trainer)
    with without.trainer() as trainer:
        theirs = _train(without, trainer) | _peaks(findings)
        want = moments(trainer)
    findings |= {f"{x}_without": theirs.get(x) for x in ("step_seconds", "peak_device_bytes")}
    norm = lambda x: np.sqrt(np.sum(np.square(x, dtype=np.float32), dtype=np.float64))
    differences = [norm(np.float32(a) - b) / norm(b) for a, b in zip(got, want, strict=True)]
    findings["gradient_difference"] = float(np.max(differences))
    if not findings["gradient_difference"] <= MOST_DIFFERENCE:
        findings["error"] = "the gradients differ from those of a run without it"
    return _judged(findings)


def _step(case: Case, trainer: jaxoffload.Trainer, number: int) -> float:
    """Its seconds, up to the end of its update."""
    began = time.perf_counter()
    trainer.step(case.batch(number))
    if trainer.skipped_updates:
        raise RuntimeError("a gradient was not finite")
    return time.perf_counter() - began


def _train(case: Case, trainer: jaxoffload.Trainer) -> Findings:
    seconds = [_step(case, trainer, number) for number in range(STEPS)]
    return {"rows": case.rows, "length": case.length, "step_seconds": seconds[-1]}


def _peaks(planned: Findings) -> Findings:
    """None on the CPU backend, whose memory `plan` does not describe."""
    if not (stats := jax.devices()[0].memory_stats()):
        return {}
    return {
        "peak_device_bytes": stats["peak_bytes_in_use"] + planned.get("planned_ring_bytes", 0),
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def _traffic() -> dict[str, int]:
    """Of this process, if the system counts it."""
    if not (path := Path("/proc/self/io")).exists():
        return {}
    counts = dict(map(str.split, path.read_text().splitlines()))
    return {"disk_read_bytes": int(counts["rchar:"]), "disk_written_bytes": int(counts["wchar:"])}


def _planned(case: Case) -> Findings:
    """In another process, so that the compiler adds nothing to this one's peak."""
    if problem := compiler.missing():
        return {"skipped": f"the comparison with plan: {problem}"}
    gpu, spawn = nearest_gpu(), multiprocessing.get_context("spawn")
    with machine.environment({"JAX_PLATFORMS": "cpu"}), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(_plan, case, gpu).result()


def nearest_gpu() -> str:
    """What `plan` calls this one, or else an H100."""
    gpu = gpus.identify(jax.devices()[0].device_kind)
    return gpu.name if gpu else "h100"


def _plan(case: Case, gpu: str) -> Findings:
    job = case.model.loss, case.model.shapes(), jaxoffload.cpu_adam(case.rate), case.batch(0)
    with case.scope():
        plan = jaxoffload.plan(*job, gpu=gpu, quiet=True, **case.options)
    sizes = "device", "ring", "host", "activation", "disk_read", "disk_written"
    return {f"planned_{size}_bytes": getattr(plan, f"{size}_bytes") for size in sizes}


def _judged(findings: Findings) -> Findings:
    for size in ("peak_device", "peak_host", "disk_read", "disk_written"):
        planned = findings.get(f"planned_{size.removeprefix('peak_')}_bytes")
        if planned and (measured := findings.get(f"{size}_bytes")):
            findings[f"{size}_over_plan"] = ratio = measured / planned
            if ratio > MOST_OVER_PLAN:
                findings.setdefault("error", f"{size}_bytes is {ratio:.2f} times the plan's")
    return findings
