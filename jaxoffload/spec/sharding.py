"""The mesh, and how weights and arguments lie on it."""

import math
import sys
import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxoffload import _trees
from jaxoffload._types import PyTree
from jaxoffload.state.partition import axes_by_dimension
from jaxoffload.transform.placement import default_device

DATA_AXIS = "data"


def working_mesh(mesh: Mesh | AbstractMesh | None) -> Any:
    """With automatic axes, whatever the user's were: models need no sharding annotations then."""
    if mesh is None:
        return Mesh(np.array([default_device()]), (DATA_AXIS,))
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if DATA_AXIS not in mesh.axis_names:
        raise ValueError(f"mesh needs an axis named {DATA_AXIS!r}, but has {mesh.axis_names}")
    automatic = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(mesh.axis_sizes, mesh.axis_names, automatic)
    return Mesh(mesh.devices, mesh.axis_names, automatic)


def leaf_specs(params: PyTree, param_specs: PyTree, mesh: Mesh) -> list[PartitionSpec]:
    """For each leaf: from `param_specs`, else Flax's metadata, else the way that it is placed."""
    if param_specs is None:
        return _own_specs(params, mesh)
    is_spec = lambda x: x is None or isinstance(x, PartitionSpec | NamedSharding)
    specs, prefix = jax.tree.flatten(param_specs, is_leaf=is_spec)
    try:
        subtrees = prefix.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(f"param_specs does not match params: {error}") from None
    if not all(map(is_spec, specs)):
        raise TypeError("the leaves of param_specs must be PartitionSpecs")
    return [
        getattr(spec, "spec", spec) or PartitionSpec()
        for spec, subtree in zip(specs, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def _own_specs(params: PyTree, mesh: Mesh) -> list[PartitionSpec]:
    """What the leaves say of themselves, by Flax's metadata or by their placement."""
    # Only a program that has imported Flax can have its boxes.
    nn: Any = sys.modules.get("flax.linen")
    nnx: Any = sys.modules.get("flax.nnx")
    is_variable = lambda x: nnx is not None and isinstance(x, nnx.Variable)
    is_box = lambda x: (nn is not None and isinstance(x, nn.meta.AxisMetadata)) or is_variable(x)
    specs = []
    for node in jax.tree.leaves(params, is_leaf=is_box):
        declared: Any = None
        if is_variable(node):
            declared = jax.tree.leaves(nnx.get_partition_spec(node))
        elif nn and isinstance(node, nn.LogicallyPartitioned):
            declared = [nn.logical_to_mesh_axes(node.names, node.rules)]
        elif nn and isinstance(node, nn.Partitioned):
            declared = [node.get_partition_spec()]
        for leaf in jax.tree.leaves(node):
            if declared and any(declared[0] or ()):
                specs.append(declared[0])
            else:
                specs.append(leaf.sharding.spec if _is_on(mesh, leaf) else PartitionSpec())
    return specs


def fit_spec(name: str, spec: PartitionSpec, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """The spec, checked. A dimension that it does not divide stays whole, with a warning."""
    if any(spec[len(shape) :]):
        raise ValueError(f"params{name} has shape {shape}, too few dimensions for {spec}")
    axes = axes_by_dimension(PartitionSpec(*spec[: len(shape)]), len(shape))
    used = [axis for names in axes for axis in names]
    if not set(used) <= set(mesh.axis_names) or len(set(used)) < len(used):
        raise ValueError(f"params{name} has {spec}, which does not fit axes {mesh.axis_names}")
    for dimension, names in enumerate(axes):
        if shape[dimension] % math.prod(mesh.shape[axis] for axis in names):
            warnings.warn(
                f"jaxoffload: {spec} does not divide params{name} of shape {shape}, so on the "
                f"devices its dimension {dimension} is not split.",
                stacklevel=1,
            )
            axes[dimension] = ()
    return PartitionSpec(*(names or None for names in axes))


def argument_sharding(leaf: Any, mesh: Mesh) -> jax.sharding.Sharding:
    """The array's own if it lies on the mesh. Else its rows are split, if the data axis can."""
    if _is_on(mesh, leaf):
        return NamedSharding(mesh, leaf.sharding.spec)
    divides = len(leaf.shape) > 0 and leaf.shape[0] % mesh.shape[DATA_AXIS] == 0
    return NamedSharding(mesh, PartitionSpec(DATA_AXIS) if divides else PartitionSpec())


def argument_type(leaf: Any, mesh: Mesh) -> Any:
    """What `place_argument` would make of it, without values."""
    if not isinstance(leaf, _trees.ARRAYS):
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    placement, is_weak = argument_sharding(leaf, mesh), getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=placement, weak_type=is_weak)


def place_argument(leaf: Any, mesh: Mesh) -> Any:
    """Puts an array on the mesh, unless `jit` can take it as it is. Numbers pass through."""
    if not isinstance(leaf, _trees.ARRAYS) or (mesh.size == 1 and not isinstance(leaf, jax.Array)):
        return leaf
    if isinstance(leaf, jax.Array) and leaf.sharding.device_set == set(mesh.devices.flat):
        if not _is_on(mesh, leaf):
            return leaf  # Placed by way of another mesh over the same devices.
        return jax.device_put(leaf, argument_sharding(leaf, mesh))
    sharding = argument_sharding(leaf, mesh)
    if sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    # Each process has the whole value. `device_put` would spend a collective on checking that.
    stored = _trees.to_numpy(leaf)
    placed = jax.make_array_from_callback(stored.shape, sharding, lambda index: stored[index])
    return _trees.from_numpy(placed, leaf)


def _is_on(mesh: Mesh, leaf: object) -> bool:
    """Whether the leaf is placed on a mesh with the same axes."""
    sharding = getattr(leaf, "sharding", None)
    return isinstance(sharding, NamedSharding) and dict(sharding.mesh.shape) == dict(mesh.shape)
