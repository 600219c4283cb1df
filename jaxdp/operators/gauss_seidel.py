"""The Bellman operator, applied to one state at a time."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.operators.bellman import BellmanOperator, Values


def sweep_in_place(operator: BellmanOperator, v: Values) -> Values:
    """v(s) <- (T v)(s) for s = 0, 1, ..., each from the newest values."""
    actions = jnp.arange(operator.R.shape[1], dtype=jnp.int32)

    def update(state: Array, w: Array) -> Array:
        future = operator.expectation.of_state(operator.P, state, actions, w)
        own = operator.replace(R=operator.R[state], discount=operator.discount.rows(state))
        q = own.q_at(v, future)
        return w.at[state].set(operator.selection(q[None])[0][0])

    return v._replace(w=lax.fori_loop(jnp.int32(0), jnp.int32(len(v.w)), update, v.w))
