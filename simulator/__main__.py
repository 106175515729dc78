"""Runs Python on the simulated card: `python -m simulator -m jaxoffload doctor`.

It needs the `plan` extra and a C++20 compiler, and builds the card when its source has changed.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import filelock

SOURCE = Path(__file__).resolve().parent
# The card has no tuning and no CUDA graphs, and runs no kernel that NVIDIA has compiled.
XLA_FLAGS = [
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_command_buffer=",
    "--xla_gpu_enable_cub_radix_sort=false",
    "--xla_gpu_enable_libnvjitlink=false",
    "--xla_gpu_enable_triton_gemm=false",
]


def find_toolkit() -> Path:
    """The headers and tools that the `plan` extra brings."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        if Path(folder, "cu13/include/cuda.h").exists():
            return Path(folder, "cu13")
    sys.exit('The simulated card needs the "plan" extra: pip install ".[plan]"')


def build(toolkit: Path) -> Path:
    """Returns the folder of its libraries."""
    name = hashlib.sha256(bytes(toolkit)).hexdigest()[:12]
    folder = SOURCE.parent / "build" / f"simulator-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    places = [f"BUILD={os.path.relpath(folder, SOURCE)}", f"CUDA={toolkit}"]
    with filelock.FileLock(folder / "lock"):
        if subprocess.call(["make", "-s", f"-j{os.cpu_count()}", *places], cwd=SOURCE):
            sys.exit("The simulated card could not be built.")
    return folder


def environment(folder: Path) -> dict[str, str]:
    def before(name: str, separator: str, *values: object) -> dict[str, str]:
        parts = [*map(str, values), os.environ.get(name, "")]
        return {name: separator.join(filter(None, parts))}

    # Preloaded by name, they also take the place of real libraries that JAX would load by path.
    libraries = sorted(path.name for path in folder.glob("lib*.so.*"))
    return {
        **os.environ,
        **before("LD_LIBRARY_PATH", ":", folder),
        **before("LD_PRELOAD", ":", *libraries),
        **before("PYTHONPATH", ":", SOURCE / "site"),
        **before("XLA_FLAGS", " ", *XLA_FLAGS),
        "CUDA_ROOT": str(folder),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment(build(find_toolkit())))
