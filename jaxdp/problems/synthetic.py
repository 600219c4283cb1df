"""Random models."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.inputs import count
from jaxdp.model.mdp import MDP
from jaxdp.model.sparse import Sparse
from jaxdp.problems.parameters import must_fit


def garnet(key: Array, states: int, actions: int, branching: int = 3) -> MDP:
    """A random sparse model; `vmap` over keys makes a batch.

    Each pair has `branching` different successors, drawn uniformly, with probabilities uniform on
    the simplex and a reward uniform on [0, 1).
    """
    shape = count(states, "states", 1), count(actions, "actions", 1)
    if count(branching, "branching", 1) > states:
        raise ValueError(f"branching must be at most the {states} states, not {branching}")
    must_fit(*shape, branching)
    successors, p, R = _draw(key, *shape, int(branching))
    return MDP(Sparse(successors, p), R)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw(key: Array, S: int, A: int, K: int) -> tuple[Array, Array, Array]:
    for_successors, for_p, for_R = jax.random.split(key, 3)

    # Floyd's sampling without replacement: `jax.random.choice` would shuffle all S for each pair.
    def add_successor(k: Array, chosen: Array) -> Array:
        top = jnp.int32(S - K + k)
        drawn = jax.random.randint(jax.random.fold_in(for_successors, k), (S, A), 0, top + 1, "i4")
        taken = (chosen == drawn[..., None]).any(-1)
        return chosen.at[..., k].set(jnp.where(taken, top, drawn))

    successors = lax.fori_loop(0, K, add_successor, jnp.full((S, A, K), -1, jnp.int32))
    weights = jax.random.exponential(for_p, (S, A, K)) + jnp.finfo(float).eps  # never all 0
    return successors, weights / weights.sum(-1, keepdims=True), jax.random.uniform(for_R, (S, A))
