"""Models in continuous time, as the chain of their jumps and the rate of each."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.rounding import faint
from jaxdp.core.status import Check, Status, enforce
from jaxdp.core.tree import is_concrete
from jaxdp.model.arguments import as_transitions, in_order_of
from jaxdp.model.checks import off_one, used_pairs
from jaxdp.model.dense import Dense
from jaxdp.model.mdp import MDP
from jaxdp.model.moves import is_at_hand
from jaxdp.model.ragged import Ragged
from jaxdp.model.sparse import Sparse
from jaxdp.model.timing import Timing
from jaxdp.xla.batching import for_members

Rates = Dense | Sparse


def from_rates(Q: Any, R: ArrayLike, *, lump: ArrayLike | None = None, **options: Any) -> MDP:
    """A model in continuous time. A step lasts until the state changes; then one decides again.

    A solver's gamma is the discount over a unit of time, so a rate of interest r is exp(-r). A
    gain, `stationary` and `occupancy` count time, and `.P` is the chain of the jumps.

    >>> machine = jaxdp.from_rates([[[0, 1]], [[4, 0]]], [10, 0])  # it fails, and is repaired
    >>> round(float(jaxdp.solve_average(machine).gain), 3)
    8.0

    Args:
        Q: The rates `Q[s, a, s']`, in any form that `MDP` takes a dense or sparse P in. The
            diagonal is 0 or minus the rest of its row; in a `Sparse` it may be anything.
        R: What is earned per unit of time, `[S]` or `[S, A]`.
        lump: What each decision earns at once, `[S]` or `[S, A]`.
        options: These go to `MDP`, as in `mask=`.
    """
    R = in_order_of(Q, R) if isinstance(R, Mapping) else R
    lump = in_order_of(Q, lump) if isinstance(lump, Mapping) else lump
    with jax.ensure_compile_time_eval():
        rates = as_transitions(Q.padded() if isinstance(Q, Ragged) else Q, "Q")
        if not isinstance(rates, Rates):
            raise ValueError(f"Q must be an array, SciPy matrices or a Sparse, not {Q!r}")
        batch = rates.layout()[0]
        jumps = for_members(lambda rates: _entries(rates, _usable), len(batch))(rates)
        total, is_negative, is_off = for_members(_examined, len(batch))(rates)
        is_off &= not isinstance(Q, Sparse)
        is_explained = is_concrete(rates, R, lump, options) and not batch
        stay = jnp.where(total == 0, faint(total.dtype), 0).astype(total.dtype)
        rate = jnp.where((is_negative | is_off) & (not is_explained), jnp.nan, total + stay)
        P = for_members(lambda P: P.normalized(), len(batch))(_with_stays(jumps, stay))
    mdp = MDP(P, R, _timing=Timing(rate=rate, lump=lump), **options)  # type: ignore[arg-type]
    if is_explained:
        with jax.core.eval_context():
            used = used_pairs(mdp.R, mdp.terminal)
            enforce(_checks(rates, used & is_negative, used & is_off))
    return mdp


def _entries(rates: Rates, change: Callable[[Array, Array], Array]) -> Rates:
    """One model's rates, each changed given whether it is on the diagonal."""
    states = jnp.arange(rates.layout()[1], dtype=jnp.int32)
    if isinstance(rates, Dense):
        return Dense(change(rates.P, states[:, None, None] == states[None, None]))
    if spill := rates.spill:
        is_own = spill.successors == spill.states[:, None]
        spill = spill.replace(probabilities=change(spill.probabilities, is_own))
    is_own = rates.successors == states[:, None, None]
    return rates.replace(probabilities=change(rates.probabilities, is_own), spill=spill)


def _usable(q: Array, is_own: Array) -> Array:
    return jnp.where((q >= 0) & (q < jnp.inf) & ~is_own, q, 0)


@jax.jit
def _examined(rates: Rates) -> tuple[Array, Array, Array]:
    """Each pair's total rate, whether it has a bad one, and whether its diagonal is off."""

    def totals(change: Callable[[Array, Array], Array]) -> Array:
        return _entries(rates, change).audit(rates.layout()[1])[0]

    total, diagonal = totals(_usable), totals(lambda q, is_own: jnp.where(is_own, q, 0))
    bad = totals(lambda q, is_own: ((q != _usable(q, is_own)) & ~is_own).astype(q.dtype))
    return total, bad > 0, (diagonal != 0) & off_one(-diagonal / total, rates.width)


def _with_stays(jumps: Rates, stay: Array) -> Rates:
    """The jumps, and this rate of staying for each pair. Only those with no jump have one."""
    states = np.arange(stay.shape[-2], dtype=np.int32)[:, None, None]
    if isinstance(jumps, Dense):
        return Dense(jumps.P + jnp.where(states == states.T, stay[..., None], 0))
    own = np.broadcast_to(states, (*stay.shape, 1))
    if not is_at_hand(jumps):  # any row may need it
        successors = jnp.concatenate([jumps.successors, own], -1)
        return Sparse(successors, jnp.append(jumps.probabilities, stay[..., None], -1), jumps.spill)
    onward, q, stays = np.array(jumps.successors), np.array(jumps.probabilities), np.array(stay)
    onward[stays > 0, :1], q[stays > 0, 0] = own[stays > 0], stays[stays > 0]
    return Sparse(onward, q, jumps.spill)


def _checks(rates: Rates, is_negative: Array, is_off: Array) -> list[Check]:
    def row(s: int, a: int) -> tuple[np.ndarray, np.ndarray]:
        successors, q = rates.row(jnp.int32(s), jnp.int32(a))
        return np.asarray(successors), np.asarray(q)

    def negative(s: int, a: int) -> str:
        successors, q = row(s, a)
        k = (~((q >= 0) & (q < np.inf)) & (successors != s)).argmax()
        return (
            f"state {s}, action {a}: the rate to next state {successors[k]} is {q[k]:.7g}; "
            "a rate must be finite, and off the diagonal 0 or more"
        )

    def off(s: int, a: int) -> str:
        successors, q = row(s, a)
        return (
            f"state {s}, action {a}: the diagonal Q[{s}, {a}, {s}] is "
            f"{q[successors == s].sum():.7g}; it must be 0, or minus the other rates, which sum to "
            f"{q[successors != s].sum():.7g}"
        )

    return [Check(Status.BAD_TIMING, is_negative, negative), Check(Status.BAD_TIMING, is_off, off)]
