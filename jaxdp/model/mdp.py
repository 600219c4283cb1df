"""The MDP that users build."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_floats
from jaxdp.core.status import enforce
from jaxdp.core.tree import Tree, is_concrete
from jaxdp.model.checked import Model
from jaxdp.model.computed import Computed, over_pairs
from jaxdp.model.dense import Dense
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.sparse import Sparse
from jaxdp.model.transitions import Transitions

MAX_BYTES = 16 << 30  # the largest table that is built on request


class MDP(Tree):
    """A finite Markov decision process, as an immutable pytree.

    Args:
        P: `P[s, a, s']`, or a `Sparse` or `Exogenous` in its place. Leading axes are batch axes.
        R: Rewards `R[s, a]`, which are maximised; -inf forbids an action. One model may also
            have `R[s]`, or with a dense P, `R[s, a, s']`.
        mask: Bool `[S, A]`; false forbids an action. It is folded into `.R`.
        terminal: Bool `[S]`, or state numbers. These states are worth 0, whatever their rows say.
        start: A start distribution `[S]`, kept for the caller's use.

    One concrete model is checked here, and a fault raises `ValueError`. A batch or a traced model
    is checked when it is solved, and a fault fails that member alone.
    """

    P: Any
    R: Array
    terminal: Array | None = None
    start: Array | None = None

    def __init__(
        self,
        P: Any,
        R: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        terminal: ArrayLike | Sequence[int] | None = None,
        start: ArrayLike | None = None,
    ) -> None:
        with jax.ensure_compile_time_eval():
            vars(self).update(_fields(P, R, mask, terminal, start))
        if self.R.ndim == 2 and is_concrete(self):
            with jax.core.eval_context():  # now, even inside a caller's jit
                self._check_now()

    def _check_now(self) -> None:
        model = self.model()
        if model.status:
            enforce(model.checks())
        if model.has_nan and not isinstance(self.P, Computed):
            # NaN in an ignored row would spoil the products that derivatives take with P.
            vars(self)["P"] = jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), self.P)
            model = self.model()
        # Not a field: JAX drops it whenever it rebuilds the pytree, perhaps around other arrays.
        vars(self)["_model"] = model

    def model(self) -> Model:
        """The form that solvers take."""
        if "_model" in vars(self):
            return vars(self)["_model"]
        if self.R.ndim != 2:
            raise ValueError(
                f"this MDP is a batch of shape {self.R.shape[:-2]}; map over it, as in "
                "jax.vmap(jaxdp.solve, (0, None))(mdp, gamma)"
            )
        if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(self)):
            raise ValueError(
                "this MDP is sharded over explicit mesh axes; use jaxdp.split_states(mdp, mesh), "
                "or a mesh with axis_types=jax.sharding.AxisType.Auto"
            )
        return Model.audited(_transitions(self.P), self.R, self.terminal)

    @property
    def num_states(self) -> int:
        """S."""
        return self.R.shape[-2]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.R.shape[-1]

    @property
    def mask(self) -> Array:
        """Which actions are allowed, `[S, A]`."""
        return ~jnp.isneginf(self.R)

    def replace(self, **changes: Any) -> "MDP":
        """A new model, with some of the constructor's arguments changed."""
        fields = {"P": self.P, "R": self.R, "terminal": self.terminal, "start": self.start}
        return MDP(**(fields | changes))

    def to_sparse(self, max_bytes: int = MAX_BYTES) -> "MDP":
        """The same model with its transitions tabulated as `Sparse`."""
        if isinstance(self.P, Sparse):
            return self
        P = self.model().stored
        if isinstance(P, Dense) and is_concrete(P):
            return self.replace(P=scipy.sparse.csr_array(np.asarray(P.P).reshape(-1, P.width)))
        shape = self.num_states, self.num_actions, P.width
        refuse_oversize("a sparse P", shape, self.R.dtype.itemsize + 4, max_bytes)
        return self.replace(P=Sparse(*_tabulated(P, shape, dense=False)))

    def to_dense(self, max_bytes: int = MAX_BYTES) -> "MDP":
        """The same model with its transitions as the array `P[s, a, s']`."""
        if not isinstance(self.P, Transitions):
            return self
        shape = self.num_states, self.num_actions, self.num_states
        refuse_oversize("a dense P", shape, self.R.dtype.itemsize, max_bytes)
        return self.replace(P=_tabulated(self.model().stored, shape, dense=True))

    def __repr__(self) -> str:
        if getattr(self.R, "ndim", 0) < 2:  # JAX also fills pytrees with placeholders
            return f"MDP(P={self.P!r}, R={self.R!r})"
        kind = type(_transitions(self.P)).__name__.lower()
        parts = [
            f"{self.num_states:,} states, {self.num_actions:,} actions, {kind}, {self.R.dtype}"
        ]
        parts += [f"batch {self.R.shape[:-2]}"] * (self.R.ndim > 2)
        parts += ["with terminal states"] * (self.terminal is not None)
        return f"MDP({', '.join(parts)})"


def stack(mdps: Sequence[MDP]) -> MDP:
    """A batch of models of one kind and shape, for `jax.vmap`."""
    mdps = list(mdps)
    if not mdps:
        raise ValueError("stack needs at least one model")
    if len({mdp.P.outcomes for mdp in mdps if isinstance(mdp.P, Computed)}) > 1:
        raise ValueError("to batch models from from_function, vmap the function that builds them")
    if any(mdp.terminal is not None for mdp in mdps):
        never = np.zeros(mdps[0].R.shape[:-1], bool)
        mdps = [m.replace(terminal=never) if m.terminal is None else m for m in mdps]
    layouts = [(jax.tree.structure(m), [x.shape for x in jax.tree.leaves(m)]) for m in mdps]
    for i, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(
                f"model {i} is {mdps[i]!r} with arrays {layout[1]}, but model 0 is {mdps[0]!r} "
                f"with {layouts[0][1]}; give them one kind and shape, padding with forbidden "
                "actions, terminal states and successors of probability 0"
            )
    # On the host: XLA takes minutes to compile a concatenation of thousands of arrays.
    join = (lambda xs: jnp.asarray(np.stack(xs))) if is_concrete(mdps) else jnp.stack
    return jax.tree.map(lambda *leaves: join(leaves), *mdps)


def refuse_oversize(
    what: str, shape: tuple[int, ...], itemsize: int, limit: int = MAX_BYTES
) -> None:
    """Refuse to build a table that won't fit."""
    size = math.prod(shape) * itemsize
    if size > limit:
        amount = f"{size / 1e12:,.1f} TB" if size >= 1e12 else f"{size / 1e9:,.3g} GB"
        raise ValueError(
            f"{what}, of shape {shape}, would take {amount}, over the limit of "
            f"{limit / 1e9:,.3g} GB; solvers take sparse, exogenous and function models as they are"
        )


@functools.partial(jax.jit, static_argnames=("shape", "dense"))
def _tabulated(P: Transitions, shape: tuple[int, int, int], dense: bool) -> Any:
    def dense_row(state: Array, action: Array) -> Array:
        successors, p = P.row(state, action)
        return jnp.zeros(shape[0], p.dtype).at[successors].add(p, mode="drop")

    return over_pairs(dense_row if dense else P.row, shape)


def as_transitions(P: Any, name: str) -> Transitions:
    """Transitions from an array, SciPy matrices, or themselves."""
    if isinstance(P, Transitions):
        return P
    listed = isinstance(P, list | tuple) and len(P) > 0 and scipy.sparse.issparse(P[0])
    if listed or scipy.sparse.issparse(P):
        return Sparse.from_scipy(P)
    P = as_floats(P, name)
    _check_dense_shape(P.shape)
    return Dense(P)


def _transitions(P: Any) -> Transitions:
    return P if isinstance(P, Transitions) else Dense(P)


def _fields(P: Any, R: Any, mask: Any, terminal: Any, start: Any) -> dict[str, Any]:
    """The constructor's arguments as arrays of one precision, with their shapes checked."""
    given, P = P, as_transitions(P, "P")
    batch, S, A = P.layout()
    if not batch and isinstance(P, Dense) and np.shape(R) == P.P.shape:
        R = _expected_reward(given, R)
    R = as_floats(R, "R")
    if not batch and A is not None and R.shape == (S,):
        R = jnp.broadcast_to(R[:, None], (len(R), A))
    if S is None or A is None:
        S, A = R.shape[-2:] if R.ndim >= 2 else (len(R), len(R) // P.width)
    if R.shape != (*batch, S, A):
        hint = "if P is laid out as [a, s, s'], use jaxdp.from_arrays(P, R, layout='ass')"
        if R.shape == (*batch, A, S):
            hint = "it looks transposed, or " + hint
        if R.shape[-2:] == (S, A):
            hint = "to share one array, build the model inside vmap: vmap(lambda R: ... MDP(P, R))"
        raise ValueError(f"R must have shape {(*batch, S, A)} to match P, not {R.shape}; {hint}")
    if isinstance(P, Exogenous):
        P.check_size(S, A)

    floats = [x for x in jax.tree.leaves((P, R)) if jnp.issubdtype(x.dtype, jnp.floating)]
    dtype = jnp.result_type(*floats)
    P, R = P.astype(dtype), R.astype(dtype)
    if mask is not None:
        R = jnp.where(_broadcast(mask, R.shape, 2, "mask").astype(bool), R, -jnp.inf)
    if terminal is not None:
        terminal = _broadcast(_terminal_flags(terminal, S), R.shape[:-1], 1, "terminal").astype(
            bool
        )
    if start is not None:
        start = _broadcast(as_floats(start, "start"), R.shape[:-1], 1, "start")
    return {"P": P.P if isinstance(P, Dense) else P, "R": R, "terminal": terminal, "start": start}


def _check_dense_shape(shape: tuple[int, ...]) -> None:
    if len(shape) >= 3 and shape[-3] == shape[-1] and 0 not in shape[-3:]:
        return
    hint = ""
    if len(shape) >= 3 and shape[-2] == shape[-1]:
        hint = "; it looks like [a, s, s']: use jaxdp.from_arrays(P, R, layout='ass')"
    elif len(shape) >= 3 and shape[-3] == shape[-2]:
        hint = "; it looks like [s, s', a]: use jaxdp.from_arrays(P, R, layout='ssa')"
    elif len(shape) == 2:
        hint = "; for a Markov chain use P[:, None, :], and for a list of pairs, jaxdp.from_pairs"
    raise ValueError(f"P must have shape [S, A, S], not {shape}{hint}")


def _expected_reward(P: Any, R: Any) -> Any:
    """R[s, a] from R[s, a, s']: on the host if it can be, where large terms cancel in float64."""
    xp: Any = np if is_concrete(P, R) else jnp
    P, R = (np.asarray(x, float) if xp is np else as_floats(x, "R") for x in (P, R))
    forbidden = ((-np.inf == R) & (P > 0)).any(-1) | (-np.inf == R).all(-1)
    possible = xp.isfinite(R) | ((P > 0) & (-np.inf != R))
    weight = jax.lax.stop_gradient(P.sum(-1)) if xp is jnp else P.sum(-1)
    usable = weight > 0
    mean = (P * xp.where(possible, R, 0)).sum(-1) / xp.where(usable, weight, 1)
    return xp.where(forbidden, -np.inf, xp.where(usable, mean, 0))


def _terminal_flags(terminal: Any, S: int) -> Any:
    """Bool flags, from flags or from state numbers."""
    flags = np.asarray(terminal) if is_concrete(terminal) else jnp.asarray(terminal)
    if flags.dtype == bool:
        return flags
    if not is_concrete(flags):
        raise ValueError("a traced terminal must be a bool array with one entry for each state")
    if flags.shape[-1:] == (S,) and np.isin(flags, (0, 1)).all():
        if S <= 2 and sorted(flags.ravel()) == list(range(S)):
            raise ValueError(f"terminal={flags.tolist()} could be flags or states; pass bools")
        return flags
    if flags.ndim > 1 or not np.isin(flags, np.arange(S)).all():
        raise ValueError(f"terminal must be {S} bools, or states from 0 to {S - 1}, not {terminal}")
    return np.isin(np.arange(S), flags)


def _broadcast(values: Any, shape: tuple[int, ...], rank: int, name: str) -> Array:
    """`values` for every member of a batch."""
    values = jnp.asarray(values)
    if values.shape not in (shape, shape[-rank:]):
        raise ValueError(f"{name} must have shape {shape[-rank:]}, not {values.shape}")
    return jnp.broadcast_to(values, shape)
