"""The GPUs that can be planned for, and how much of a GPU a job may take.

The H100, H200 and A100 are as XLA's own specs describe them (xla/backends/gpu/target_config/specs).
The memory of the others is what CUDA reports on them, with ECC on for the A10 and the L4. That
of the 12 and 16 GB cards is their nominal size, less the share that the larger ones lack.
"""

import math
import re
from typing import NamedTuple

FRACTION_SETTING = "XLA_CLIENT_MEM_FRACTION"  # The size of JAX's pool, as a share of the total.
DEFAULT_FRACTION = 0.75  # From jax 0.12.1 the pool may then grow, unless the setting is made.
CONTEXT_BYTES = 512 << 20  # What CUDA's context is taken to hold of a card that is only named.
# Left free for kernels and libraries, which load outside the pool, and for a display.
LEAST_MARGIN_BYTES, MARGIN_SHARE = 1 << 30, 0.04
# Asked for beyond the step's need, as the pool fragments and the autotuner works in it.
HEADROOM_BYTES, HEADROOM_SHARE = 1 << 30, 0.1


class GpuMemory(NamedTuple):
    """One card's bytes. A job takes some in JAX's pool, and the direct route's rings outside it.

    Attributes:
        free: Once CUDA has started, and before the pool is allocated.
        fraction: Of `total`, if the user's environment sets the pool's size.
    """

    total: int
    free: int
    fraction: float | None = None

    def largest_pool(self, rings: int) -> int:
        """The most that a step can take in the pool, beside rings of so many bytes."""
        if self.fraction is None:
            return self.free - rings - max(LEAST_MARGIN_BYTES, int(MARGIN_SHARE * self.total))
        pool = int(self.fraction * self.total)
        is_crowded_out = rings and pool + rings + LEAST_MARGIN_BYTES // 2 > self.free
        return 0 if is_crowded_out else min(pool, self.free)

    def fraction_for(self, step: int, rings: int) -> str:
        """The value of `FRACTION_SETTING` for a step that takes so many bytes of the pool."""
        pool = min(step * (1 + HEADROOM_SHARE) + HEADROOM_BYTES, self.largest_pool(rings))
        return f"{math.ceil(1e4 * max(pool, 1) / self.total) / 1e4:.4f}"


class Gpu(NamedTuple):
    """What the compiler and the model of a step's time need to know of a card."""

    name: str
    memory_gib: float  # That CUDA can allocate.
    capability: tuple[int, int]
    cores: int  # Streaming multiprocessors.
    clock_ghz: float
    bandwidth_gb: int
    l2_mib: int
    shared_kib: int  # For each core.
    peak_tflops: float  # Of dense bfloat16 products, summed in float32.
    link_gb: int  # What its PCIe link carries each way in a second, of pinned memory.

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 1024) << 20

    @property
    def memory(self) -> GpuMemory:
        """With no display and no other program on the card."""
        return GpuMemory(self.memory_bytes, self.memory_bytes - CONTEXT_BYTES)

    @property
    def flops(self) -> float:
        """What large products sustain. The data centre's cards are held back by their power."""
        return self.peak_tflops * 1e12 * (0.94 if self.name.startswith("rtx") else 0.7)

    def with_memory(self, size: int) -> "Gpu":
        """A card that has no name here, and is like this one in all else."""
        return self._replace(name=f"{self.name}-like", memory_gib=round(size / 2**30, 2))

    def target_config(self) -> str:
        """XLA's description of the device, as a text protocol buffer."""
        major, minor = self.capability
        device = {
            "core_count": self.cores,
            "fpus_per_core": 64 if self.capability == (8, 0) else 128,
            "clock_rate_ghz": self.clock_ghz,
            "device_memory_size": self.memory_bytes,
            "memory_bandwidth": self.bandwidth_gb * 10**9,
            "l2_cache_size": self.l2_mib << 20,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048 if self.shared_kib > 100 else 1536,
            "thread_dim_limit_x": 1024,
            "thread_dim_limit_y": 1024,
            "thread_dim_limit_z": 64,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65535,
            "block_dim_limit_z": 65535,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": (self.shared_kib - 1) << 10,
            "shared_memory_per_core": self.shared_kib << 10,
            "registers_per_core_limit": 65536,
            "registers_per_block_limit": 65536,
        }
        fields = " ".join(f"{key}: {value}" for key, value in device.items())
        return (
            f"gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} }} "
            f'{fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} '
            f'device_description_str: "{self.name}"'
        )


GPUS = {
    gpu.name: gpu
    for gpu in [
        Gpu("h100", 79.11, (9, 0), 132, 1.98, 3352, 50, 228, 989, 50),
        Gpu("h200", 141.0, (9, 0), 132, 1.98, 4800, 50, 228, 989, 50),
        Gpu("a100", 79.26, (8, 0), 108, 1.41, 2039, 40, 164, 312, 25),
        Gpu("a100-40gb", 39.42, (8, 0), 108, 1.41, 1555, 40, 164, 312, 25),
        Gpu("a10", 21.98, (8, 6), 72, 1.695, 600, 6, 100, 125, 25),
        Gpu("l4", 21.99, (8, 9), 58, 2.04, 300, 48, 100, 121, 25),
        Gpu("rtx3060", 11.7, (8, 6), 28, 1.777, 360, 3, 100, 25.5, 25),
        Gpu("rtx3090", 23.69, (8, 6), 82, 1.695, 936, 6, 100, 71, 25),
        Gpu("rtx4060ti-16gb", 15.6, (8, 9), 34, 2.535, 288, 32, 100, 44, 12),
        Gpu("rtx4070", 11.7, (8, 9), 46, 2.475, 504, 36, 100, 58, 25),
        Gpu("rtx4070tisuper", 15.6, (8, 9), 66, 2.61, 672, 48, 100, 88, 25),
        Gpu("rtx4080", 15.6, (8, 9), 76, 2.505, 717, 64, 100, 97, 25),
        Gpu("rtx4090", 23.64, (8, 9), 128, 2.52, 1008, 72, 100, 165, 25),
        Gpu("rtx5060ti-16gb", 15.6, (12, 0), 36, 2.572, 448, 32, 100, 47, 25),
        Gpu("rtx5070", 11.7, (12, 0), 48, 2.512, 672, 48, 100, 62, 50),
        Gpu("rtx5070ti", 15.6, (12, 0), 70, 2.452, 896, 48, 100, 88, 50),
        Gpu("rtx5080", 15.6, (12, 0), 84, 2.617, 960, 64, 100, 113, 50),
        Gpu("rtx5090", 31.37, (12, 0), 170, 2.41, 1792, 96, 100, 210, 50),
    ]
}


def find(name: str) -> Gpu:
    if (gpu := GPUS.get(str(name).lower())) is None:
        raise ValueError(f"gpu must be one of {', '.join(GPUS)}, not {name!r}")
    return gpu


def identify(kind: str) -> Gpu | None:
    """By the name that its driver gives it, such as "NVIDIA GeForce RTX 4090", or by ours."""
    found = re.search(r"rtx ?\d.*|\b[ahl]\d+\b", kind.lower().removesuffix("-like"))
    short = found[0].replace(" ", "") if found else None
    return next((gpu for name, gpu in GPUS.items() if short in (name, name.split("-")[0])), None)
