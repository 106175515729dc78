"""What the operating system lets this process use."""

import ctypes
import errno
import math
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path("/")
# How a file system says that it lacks an operation, as network and FUSE mounts often do.
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*:/")  # One slash, as `Path` drops the second.
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?b?)|b?)\s*", re.IGNORECASE)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

# A cgroup's limits, and what counts against each. The rest of its usage is file cache, which
# makes way. Past memory.high a process is not killed, but slowed almost to a halt.
_MEMORY_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory.high": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),  # Version 1.
}


def switch(name: str) -> bool:
    if (value := os.environ.get(name) or "0") not in ("0", "1"):
        raise ValueError(f"{name}={value!r}: expected 0 or 1")
    return value == "1"


def cpu_quota() -> int | None:
    """Whole cores' worth of time that the tightest enclosing cgroup grants, if any is limited."""
    quotas = []
    for group in _cgroups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def numa_nodes() -> list[list[int]]:
    """The cores of each NUMA node, by its number. Empty if the system does not say."""
    cores: dict[int, list[int]] = {}
    for node in (ROOT / "sys/devices/system/node").glob("node[0-9]*"):
        spans = [span.split("-") for span in _read(node / "cpulist").strip().split(",") if span]
        cores[int(node.name[4:])] = [c for s in spans for c in range(int(s[0]), int(s[-1]) + 1)]
    return [cores.get(number, []) for number in range(max(cores, default=-1) + 1)]


def memory_limit() -> tuple[int, str]:
    """Bytes that this process can still allocate, and what sets that limit."""
    available = _table(ROOT / "proc/meminfo").get("MemAvailable:")
    if available is None:
        limits = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "the host's memory")]
    else:
        limits = [(available * 1024 + _spare_zfs_cache(), "the host's available memory")]
    for group in _cgroups("memory"):
        usage = _table(group / "memory.stat")
        for file, counters in _MEMORY_LIMITS.items():
            if (limit := _read(group / file).strip()).isdigit():
                left = int(limit) - sum(usage.get(counter, 0) for counter in counters)
                limits.append((max(left, 0), f"the memory limit of cgroup {group} ({file})"))
    return min(limits)


def _spare_zfs_cache() -> int:
    """It makes way like any file cache, down to its minimum, but Linux counts it as used."""
    rows = map(str.split, _read(ROOT / "proc/spl/kstat/zfs/arcstats").splitlines())
    sizes = {row[0]: int(row[-1]) for row in rows if row[:1] in (["size"], ["c_min"])}
    return max(sizes.get("size", 0) - sizes.get("c_min", 0), 0)


def how_to_free(missing: int) -> str:
    """What to tell the user of a host that is short of so many bytes."""
    text = f"Free {format_bytes(missing, round_up=True)} more"
    if "microsoft" in _read(ROOT / "proc/sys/kernel/osrelease").lower():
        text += (
            ", or give WSL2 more than its default of half the machine's memory: set `memory` under "
            r"[wsl2] in %UserProfile%\.wslconfig, and run `wsl --shutdown`"
        )
    return text + "."


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The absolute path of a directory that is no URL. `what` says what it is for."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"the directory for {what} must be a path, not {path!r}")
    if _URL.match(text := os.fsdecode(path)):
        raise ValueError(
            f"{text}: the directory for {what} must be on a local or mounted file system, not a "
            "URL. If this is a local folder, give its absolute path."
        )
    # `Path.expanduser` raises for a name like "~draft".
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def file_system(path: Path) -> str | None:
    """The type of the file system that `path` is on, such as "ext4"."""
    device = path.stat().st_dev
    for mount in map(str.split, _read(ROOT / "proc/self/mountinfo").splitlines()):
        if mount[2] == f"{os.major(device)}:{os.minor(device)}":
            return mount[mount.index("-") + 1]
    return None


def resident_bytes() -> int:
    pages = _words(ROOT / "proc/self/statm") or ["0", "0"]
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE")


def return_freed_memory() -> None:
    """glibc keeps freed buffers of up to 32 MiB for each thread, which adds up to whole models."""
    if _malloc_trim:
        _malloc_trim(0)


def parse_bytes(size: int | str, name: str) -> int:
    """In text, GiB and a bare G stand for 2**30 bytes, and GB for 10**9."""
    value: Any = size
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        base = 1000 if (found[3] or "").lower() == "b" else 1024
        value = float(found[1]) * base ** " kmgt".index((found[2] or " ").lower())
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 1 <= float(value) < 2**70):
        raise ValueError(f'{name} must be a number of bytes or a size like "64GiB", not {size!r}')
    return int(value)


def format_bytes(count: float, round_up: bool = False) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    count = math.ceil(10 * count) / 10 if round_up else count
    return f"{count:,.0f} {unit}" if unit == "bytes" else f"{count:,.1f} {unit}"


def _cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroup and its ancestors, in version 1 or 2."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # Not Linux, or a file of the other cgroup version.
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, _read(path).splitlines()) if row[1:]}
