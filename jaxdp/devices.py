"""Several devices, on one host or many."""

import functools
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
from jaxdp.model.moves import is_at_hand
from jaxdp.model.ragged import Ragged
from jaxdp.model.sparse import Sparse
from jaxdp.model.split import Split
from jaxdp.xla.thresholds import on_cpu

SPLIT, WHOLE = PartitionSpec("devices"), PartitionSpec()


def split_batch(
    function: Callable[..., Any], in_axes: int | Sequence[int | None] = 0, mesh: Mesh | None = None
) -> Callable[..., Any]:
    """Like `jax.vmap(function, in_axes)`, compiled, with a part of the batch on each device.

    Args:
        function: That of one member. The batch may have any size.
        in_axes: 0 to map all arguments; or for each, 0 or None.
        mesh: The devices; by default, all.
    """
    line = _line(mesh)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def on_devices(axes: tuple[int | None, ...], members: int, *args: Any) -> Any:
        specs = tuple(WHOLE if axis is None else SPLIT for axis in axes)
        # With the check on, an inner gradient in a shared array would be summed over devices.
        local = jax.shard_map(
            jax.vmap(function, axes), mesh=line, in_specs=specs, out_specs=SPLIT, check_vma=False
        )
        kept = np.unique(_dealt(members, line.size), return_index=True)[1].astype(np.int32)
        return jax.tree.map(lambda x: x if len(x) == members else x[kept], local(*args))

    def mapped(*args: Any) -> Any:
        axes = (in_axes,) * len(args) if isinstance(in_axes, int) else tuple(in_axes)
        if len(axes) != len(args) or 0 not in axes or set(axes) - {0, None}:
            raise ValueError(
                f"in_axes must be 0 or None for each of {len(args)} arguments, not all None"
            )
        own = {i: args[i] for i, axis in enumerate(axes) if axis == 0}
        sizes = {np.shape(x)[:1] for x in jax.tree.leaves(own)}
        if len(sizes) != 1 or () in sizes:
            raise ValueError(f"the mapped arrays must have one leading size, not {sorted(sizes)}")
        own = jax.tree.map(lambda x: _in_parts(x, line), own)
        return on_devices(axes, *sizes.pop(), *(own.get(i, x) for i, x in enumerate(args)))

    return mapped


def _dealt(members: int, devices: int) -> np.ndarray:
    """The members of each device in turn. The last parts overlap, so that all have one size."""
    size = -(-members // devices)
    firsts = np.minimum(np.arange(devices) * size, members - size)
    return (firsts[:, None] + np.arange(size)).ravel().astype(np.int32)


def _in_parts(x: Any, line: Mesh) -> Any:
    """An array of members, dealt out. CPU devices share it, where `jit` would make copies."""
    dealt = _dealt(len(x), line.size)
    is_on_host = isinstance(x, np.ndarray) or (is_at_hand(x) and on_cpu() and len(x.devices()) == 1)
    is_plain = not (jax.typeof(x).weak_type or jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    if not (is_on_host and is_plain and len(x)):
        return x if len(dealt) == len(x) else x[dealt]

    def part(index: Any) -> np.ndarray:
        own = dealt[index[0]]
        view = np.asarray(x)[own[0] : own[-1] + 1]
        return view if isinstance(x, jax.Array) else view.copy()  # the caller may reuse its own

    shape = len(dealt), *x.shape[1:]
    with jax.transfer_guard("allow"):
        return jax.make_array_from_callback(shape, NamedSharding(line, SPLIT), part)


def split_states(mdp: MDP, mesh: Mesh | None = None) -> MDP:
    """The same model, with a part of its states on each device. Every solver takes it as it is.

    Args:
        mdp: One model. On several hosts, each passes the same one.
        mesh: The devices; by default, all.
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
