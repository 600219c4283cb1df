"""The Bellman operator, applied to one state at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.model.folds import normalised
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.xla.arrays import contract, lookup


def sweep_in_place(operator: BellmanOperator, v: Values) -> Values:
    """v(s) <- (T v)(s) for s = 0, 1, ..., each from the newest values."""
    actions = jnp.arange(operator.R.shape[1], dtype=jnp.int32)

    def update(state: Array, w: Array) -> Array:
        successors, p = jax.vmap(operator.P.row, (None, 0))(state, actions)
        future = contract("ak,ak->a", normalised(p), lookup(w, successors))
        own = operator.replace(R=operator.R[state], discount=operator.discount.rows(state))
        q = own.q_at(v, future)
        return w.at[state].set(operator.selection(q[None])[0][0])

    return v._replace(w=lax.fori_loop(jnp.int32(0), jnp.int32(len(v.w)), update, v.w))
