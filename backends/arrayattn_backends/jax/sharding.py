"""Calls whose arrays lie on a mesh of devices.

JAX types an array by the explicit mesh axes that it is split over, and inside `shard_map` by those
that it varies along. The engines know neither, so their arrays get the right types here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec, reshard

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays


def _arrays(tree: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def _meshes(tree: Any) -> set[Any]:
    return {jax.typeof(x).sharding.mesh for x in _arrays(tree)}


def is_spread(tree: Any) -> bool:
    """Whether any of the arrays lies on several devices, as none does inside a full `shard_map`."""
    return jax.device_count() > 1 and any(
        mesh.shape[axis] > 1
        for mesh in _meshes(tree)
        for axis in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_like(tree: Any, models: Any) -> Any:
    """The same arrays, typed to vary along each axis of a `shard_map` that any model does."""
    if not is_in_shard_map():
        return tree
    # A constant has its model's type, and a choice by it passes that on. XLA drops both.
    always = jnp.stack([jnp.ones_like(x, shape=(), dtype=bool) for x in _arrays(models)]).all()
    return jax.tree.map(lambda x: jnp.where(always, x, x), tree)


def _split_like(sharding: Any, data: Array, result: Array) -> PartitionSpec:
    """A result is split as the data is, on those of the batch, heads and tokens that it has."""
    axes = zip(sharding.spec[:3], data.shape, result.shape, strict=False)
    return PartitionSpec(*(axis if size == own else None for axis, size, own in axes))


def placed_like(result: Array, data: Array) -> Array:
    """A result from the host, on the devices of the data. Neither may be traced."""
    sharding = data.sharding if data.committed else None
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=_split_like(sharding, data, result))
    return jax.device_put(result, sharding)


def without_explicit_axes(
    compute: Callable[[Arrays], Sequence[Array]], arrays: Arrays, likes: Sequence[Array] = ()
) -> Sequence[Array]:
    """`compute(arrays)`, with XLA left to choose how each step is split.

    Each result is split as its one of the `likes` is, or else as the data.
    """
    mesh = next((mesh for mesh in _meshes(arrays) if mesh.explicit_axes), None)
    if mesh is None:
        return compute(arrays)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        results = compute({name: reshard(x, PartitionSpec()) for name, x in arrays.items()})
    data = next(iter(arrays.values()))
    specs = [jax.typeof(x).sharding.spec for x in likes]
    specs = specs or [_split_like(jax.typeof(data).sharding, data, x) for x in results]
    return [reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(results, specs, strict=True)]
