"""Several devices, on one host or many."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdp.core.tree import Tree
from jaxdp.model.arguments import wrapped
from jaxdp.model.computed import Computed
from jaxdp.model.dense import Dense
from jaxdp.model.mdp import MDP
from jaxdp.model.ragged import Ragged
from jaxdp.model.sparse import Sparse
from jaxdp.model.split import Split

SPLIT, WHOLE = PartitionSpec("devices"), PartitionSpec()


def split_batch(
    function: Callable[..., Any], in_axes: int | Sequence[int | None] = 0, mesh: Mesh | None = None
) -> Callable[..., Any]:
    """Like `jax.jit(jax.vmap(function, in_axes))`, with a part of the batch on each device.

    Each of `in_axes` is 0 or None. The batch may have any size. `mesh` defaults to all devices.
    """
    line = _line(mesh)

    @jax.jit
    def mapped(*args: Any) -> Any:
        axes = (in_axes,) * len(args) if isinstance(in_axes, int) else tuple(in_axes)
        if len(axes) != len(args) or 0 not in axes or set(axes) - {0, None}:
            raise ValueError(
                f"in_axes must be 0 or None for each of {len(args)} arguments, not all None"
            )
        members = len(jax.tree.leaves(args[axes.index(0)])[0])

        def filled(x: jax.Array) -> jax.Array:
            return jnp.concatenate([x, jnp.repeat(x[-1:], -members % line.size, axis=0)])

        padded = [
            x if axis is None else jax.tree.map(filled, x)
            for x, axis in zip(args, axes, strict=True)
        ]
        specs = tuple(WHOLE if axis is None else SPLIT for axis in axes)
        # With the check on, an inner gradient in a shared array would be summed over devices.
        local = jax.shard_map(
            jax.vmap(function, axes), mesh=line, in_specs=specs, out_specs=SPLIT, check_vma=False
        )
        return jax.tree.map(lambda x: x[:members], local(*padded))

    return mapped


def split_states(mdp: MDP, mesh: Mesh | None = None) -> MDP:
    """The same model, with a part of its states on each device. Every solver takes it as it is.

    `mesh` defaults to all devices. On several hosts, each passes the same model.
    """
    line, S = _line(mesh), mdp.num_states
    split, whole = NamedSharding(line, SPLIT), NamedSharding(line, WHOLE)
    P = mdp.P.padded() if isinstance(mdp.P, Ragged) else wrapped(mdp.P)
    if isinstance(P, Split) or mdp.R.ndim != 2:
        raise ValueError("split_states takes one model that isn't split yet; see split_batch")
    padding = -S % line.size if isinstance(P, Dense | Sparse) else 0

    def rows(table: Any, columns: int = 0) -> jax.Array:
        pad = [(0, padding), (0, 0), (0, columns)]
        return jax.device_put(np.pad(table, pad) if padding else table, split)

    def table(x: Any) -> Any:
        return jax.device_put(x, whole if S % line.size else split)

    if isinstance(P, Dense):
        P = Dense(rows(P.P, padding))
    elif isinstance(P, Sparse):
        P = Sparse(rows(P.successors), rows(P.probabilities), jax.device_put(P.spill, whole))
        P = P.replace(order=None)  # a sweep would leave all devices but one idle
    else:
        P = jax.device_put(P.replace(sharding=split) if isinstance(P, Computed) else P, whole)
    # What has a row for each state goes with it.
    placed = jax.tree.map(
        lambda x: table(x) if x.ndim > 1 and len(x) == S else jax.device_put(x, whole),
        Tree.replace(mdp, P=None),
    )
    return placed.stored_as(Split(P, S, padding, split), placed.outcome_rewards)


def _line(mesh: Mesh | None) -> Mesh:
    """The mesh's devices along one axis, on which XLA places the work by itself."""
    return Mesh(np.ravel(jax.devices() if mesh is None else mesh.devices), ("devices",))
