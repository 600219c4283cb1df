"""Arguments that many public functions share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.tree import is_concrete
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_start
from jaxdp.model.computed import Computed
from jaxdp.model.function import Grid
from jaxdp.model.mdp import MDP


def model_of(mdp: Any) -> Model:
    """The checked form of a user's MDP."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; build one: jaxdp.MDP(P, R)")
    return mdp.model()


def start_of(mdp: MDP, start: Any) -> Array:
    """A state's number, or a probability for each. A function model takes a point of its grid."""
    grid = mdp.P.grids[0] if isinstance(mdp.P, Computed) else None
    if isinstance(grid, tuple) and isinstance(start, tuple | list) and len(start) == len(grid):
        point = np.asarray(start) if is_concrete(start) else jnp.asarray(start)
        if point.dtype.kind in "iu" and (isinstance(start, tuple) or len(grid) != mdp.num_states):
            if is_concrete(point) and not ((point >= 0) & (point < np.array(grid))).all():
                raise ValueError(f"start is {start}, which is not a point of the grid {grid}")
            return Grid(grid).index(point)
    return as_start(start, mdp.num_states)


def given(policy: Any) -> Any:
    """A policy that the caller must supply."""
    if policy is None:
        raise ValueError("policy must be an action or probabilities for each state, not None")
    return policy
