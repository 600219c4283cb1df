"""Arrays whose axes are in another order, as in pymdptoolbox."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxdp.core.tree import is_concrete
from jaxdp.io.outcomes import Outcomes
from jaxdp.model.arguments import by_action, in_order_of
from jaxdp.model.mdp import MDP

AXES = re.compile(
    r"(?P<n>next[_ ]?state|next|(state|s)('|_?next|_?prime|p)|n|t)"
    r"|(?P<s>state|s)|(?P<a>action|a)|(?P<unknown>[^\W_x])"
)


def from_arrays(P: Any, R: Any, layout: str, **options: Any) -> MDP:
    """A model from arrays whose axes are in the order that `layout` names.

    Args:
        P: An array, or a list, dict or object array of matrices, which may be SciPy's.
        R: `R[s]`, `R[s, a]`, or a reward for each transition, laid out as `P` is.
        layout: "ass" for `P[a, s, s']`, as in pymdptoolbox; "sas"; or "ssa". The second s is the
            next state, unless that is written as n or s', as in "a,s',s".
        options: These go to `MDP`, as in `terminal=`.
    """
    order = _order(layout)
    if isinstance(R, Mapping):
        R = in_order_of(P, R)
        R = R.transpose(np.argsort(np.array(order) + 3)) if R.ndim == 3 else R
    P, R = _stacked(P, "P"), _stacked(R, "R")
    given = _shape(P)
    if len(given) < 3 or given[order[0]] != given[order[2]]:
        raise ValueError(f"P has shape {given}, which doesn't fit layout={layout!r}")
    S, A = given[order[0]], given[order[1]]
    allowed = [(*given[:-3], S, A)] + [(S,), given] * (len(given) == 3)
    if _shape(R) not in allowed:
        hint = "; in every layout it is R[s, a]: pass R.T" if _shape(R) == (A, S) else ""
        raise ValueError(
            f"R must have shape {' or '.join(map(str, allowed))}, not {_shape(R)}{hint}"
        )
    per_transition = _shape(R) == given

    if isinstance(P, list):
        outcomes = _outcomes(P, order)
        if per_transition:
            listed = _outcomes(R, order).matrix()[outcomes.pairs, outcomes.successors]
            P, kept = outcomes.with_rewards(listed)
            # An empty row is a fault, as it is in a dense P.
            R = np.where(outcomes.listed, outcomes.expected(listed), 0)
            return MDP(P, R, outcome_rewards=kept, **options)
        return MDP(outcomes.transitions(), R, **options)
    if isinstance(R, list):
        R = np.stack([block.toarray() for block in R])
    axes = *range(P.ndim - 3), *order
    return MDP(P.transpose(axes), R.transpose(axes) if per_transition else R, **options)


def _order(layout: str) -> tuple[int, ...]:
    """Where the state, the action and the next state stand, counted from the last axis."""
    letters = "".join(str(axis.lastgroup) for axis in AXES.finditer(layout.lower()))
    if "n" not in letters:
        letters = "n".join(letters.rsplit("s", 1))
    if sorted(letters) != sorted("san"):
        raise ValueError(
            f"layout must name the three axes of P, as in 'ass' for P[a, s, s'], 'sas' or 'ssa', "
            f"not {layout!r}"
        )
    return tuple(letters.index(letter) - 3 for letter in "san")


def _stacked(values: Any, name: str) -> Any:
    """One array; or, where any of its matrices is sparse, a list of sparse matrices."""
    values = by_action(values, name) if isinstance(values, Mapping) else values
    if scipy.sparse.issparse(values):
        if name == "P" and values.ndim == 2:
            raise ValueError("for one sparse matrix use jaxdp.MDP(P, R) or jaxdp.from_pairs")
        return list(values) if values.ndim == 3 else values.toarray()
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        values = list(values)
        shapes = [np.shape(block) for block in values]
        for i, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise ValueError(f"{name}[{i}] has shape {shape}, but {name}[0] has {shapes[0]}")
        if any(map(scipy.sparse.issparse, values)):
            return [scipy.sparse.coo_array(block) for block in values]
    return np.asarray(values) if is_concrete(values) else jnp.asarray(values)


def _shape(stacked: Any) -> tuple[int, ...]:
    return (len(stacked), *stacked[0].shape) if isinstance(stacked, list) else stacked.shape


def _outcomes(stacked: Any, order: tuple[int, ...]) -> Outcomes:
    """The entries that are not zero."""
    shape = _shape(stacked)
    entries = scipy.sparse.vstack([scipy.sparse.coo_array(block) for block in stacked], "coo")
    places = *np.divmod(entries.row.astype(np.int64), shape[1]), entries.col
    states, actions, successors = (places[axis] for axis in order)
    S, A = shape[order[0]], shape[order[1]]
    return Outcomes((S, A), states * np.int64(A) + actions, successors, entries.data)
