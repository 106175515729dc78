"""The checkpoints of `OptaxLoop`: one safetensors file each, in a folder that others may share."""

import os
import re
import tempfile
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxoffload import CheckpointError

NAME = re.compile(r"optax-(\d+)\.safetensors")
SIGNATURE = {"saved_by": "jaxoffload"}
KEEP = 2


def find(directory: Path) -> dict[int, Path]:
    """The checkpoints in `directory`, by step. They may be damaged."""
    paths = list(directory.iterdir()) if directory.is_dir() else []
    found = {int(path.name): path for path in paths if is_orbax_folder(path)}
    return found | {int(match[1]): path for path in paths if (match := NAME.fullmatch(path.name))}


def is_orbax_folder(path: Path) -> bool:
    """Whether this is a checkpoint in the example's first format, which is read but not written."""
    names = path / "default/_METADATA"
    is_candidate = path.name.isdecimal() and os.access(names, os.R_OK)
    return is_candidate and b"('2', '--seq-len')" in names.read_bytes()


def write(directory: Path, step: int, arrays: dict[str, np.ndarray]) -> None:
    """Adds a checkpoint, whole or not at all, and then removes our own older ones."""
    path = directory / f"optax-{step:06d}.safetensors"
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists: is another run saving there?")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=directory) as staging:
        try:
            safetensors.numpy.save_file(arrays, partial := Path(staging, path.name), SIGNATURE)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save {path}: {error}") from None
        partial.chmod(directory.stat().st_mode & 0o666)  # safetensors keeps its files private.
        _flush(partial)
        partial.rename(path)
    _flush(directory)
    ours = [old for at, old in sorted(find(directory).items()) if at <= step and _is_ours(old)]
    for old in ours[:-KEEP]:
        old.unlink()


def read(path: Path) -> dict[str, np.ndarray]:
    try:
        return _read_orbax(path) if path.is_dir() else safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {str(error).partition(' [')[0]}") from None


def _read_orbax(path: Path) -> dict[str, np.ndarray]:
    """Orbax itself cannot read what it saved under a path with brackets."""
    import tensorstore

    files = {"driver": "file", "path": f"{path.absolute()}/default/ocdbt.process_0/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()
    names = {key.decode().rpartition("/")[0] for key in store.list().result()}
    opened = {n: tensorstore.open({"driver": "zarr"}, kvstore=store / f"{n}/") for n in names}
    return {name: array.result().read().result() for name, array in opened.items()}


def _is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() == SIGNATURE and not path.is_symlink()
    except (OSError, safetensors.SafetensorError):
        return False


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
