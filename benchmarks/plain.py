"""Textbook solvers in plain JAX, which share no code with jaxdp.

From zero they are peers. Continued from an answer to a tighter tolerance they are its reference:
the fixed point is unique, so the start only saves time.
"""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models import batch_axes

TEMPERATURE = 0.1


def on_device(model):
    return jax.tree.map(jnp.asarray, model)


def over_batch(function, model):
    """`function(member, v)` for the whole batch, jitted."""
    if axes := batch_axes(model):
        function = jax.vmap(function, (type(model)(*[axes[0]] * (len(model) - 1), axes[1]), 0))
    return jax.jit(function)


def zeros(model):
    return jnp.zeros(jnp.shape(model.gamma) + model.R.shape[:-1])


def q_values(model, v):
    return model.R + model.gamma * model.expect(v)


def value_iteration(model, v, tol):
    """Sweep until MacQueen's bounds are within `tol` of their middle, which is returned."""
    reach = model.gamma / (1 - model.gamma)

    def sweep(state):
        following = q_values(model, state[0]).max(-1)
        change = following - state[0]
        return following, reach * change.min(), reach * change.max()

    far = jnp.array(jnp.inf, v.dtype)
    v, low, high = lax.while_loop(lambda s: s[2] - s[1] > 2 * tol, sweep, (v, -far, far))
    return v + (low + high) / 2


def policy_iteration(model, v, tol, temperature=None):
    """For a dense model: evaluate the greedy or soft policy exactly, until nothing changes."""

    def improve(state):
        v, q, _, count = state
        reward, system = _chain(model, q, temperature)
        following = jnp.linalg.solve(system, reward)
        q_next = q_values(model, following)
        moving = (abs(following - v).max() > tol) | (count == 0)
        if temperature is None:
            moving &= (q_next.argmax(-1) != q.argmax(-1)).any()
        return following, q_next, moving, count + 1

    return lax.while_loop(lambda s: s[2], improve, (v, q_values(model, v), True, 0))[0]


def value_and_gradient(model, v, tol, temperature=None):
    """The values, and the gradient of their mean in R: the visits from a uniform start."""
    v = policy_iteration(model, v, tol, temperature)
    q = q_values(model, v)
    visits = jnp.linalg.solve(_chain(model, q, temperature)[1].T, jnp.full_like(v, 1 / len(v)))
    hard = jax.nn.one_hot(q.argmax(-1), q.shape[-1], dtype=q.dtype)
    return v, visits[:, None] * (jax.nn.softmax(q / temperature) if temperature else hard)


def _chain(model, q, temperature):
    """The rewards and `I - gamma P` of the policy that is best for q."""
    if temperature is None:
        pairs = jnp.arange(len(q)), q.argmax(-1)
        reward, P = model.R[pairs], model.P[pairs]
    else:
        logs = jax.nn.log_softmax(q / temperature)
        reward = (jnp.exp(logs) * (model.R - temperature * logs)).sum(-1)
        P = jnp.einsum("sa,sat->st", jnp.exp(logs), model.P, precision="highest")
    return reward, jnp.eye(len(q)) - model.gamma * P
