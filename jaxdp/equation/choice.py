"""From action values to a state's value: the maximum, the soft maximum, or a policy's mean.

A policy is int [S] or float [S, A]. A forbidden action has q = -inf.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import best, first_true, pick, sums
from jaxdp.core.rounding import mean_error


def choose(
    q: Array, temperature: Array | None, shuffle: Array | None = None
) -> tuple[Array, Array]:
    """Each state's best value, and a policy that attains it."""
    if temperature is None:
        return best(q, shuffle)
    value, log_probs = soften(q, temperature)
    return value, jnp.exp(log_probs)


def best_value(q: Array, temperature: Array | None) -> Array:
    """The value that `choose` gives, with the derivatives of its policy."""
    return pick(q, best(q)[1]) if temperature is None else soften(q, temperature)[0]


def soften(q: Array, temperature: Array) -> tuple[Array, Array]:
    """`t * logsumexp(q / t)` and the log-probabilities, with no NaN in values or derivatives."""
    top = best(q)[0]
    allowed, possible = q > -jnp.inf, top > -jnp.inf
    gaps = jnp.where(allowed, q - jnp.where(possible, top, 0)[:, None], 0)
    logits = gaps * (1 / temperature)
    (weight,) = sums(jnp.where(allowed, jnp.exp(logits), 0))
    spread = jnp.log(jnp.where(possible, weight, 1))
    return top + temperature * spread, jnp.where(allowed, logits - spread[:, None], -jnp.inf)


def choice_error(actions: int, temperature: Array | None) -> Array | float:
    """What the soft maximum adds to a backup's error, in roundoffs."""
    if temperature is None or actions == 1:
        return 0.0
    return temperature * (mean_error(actions) / 2 + 2 + 3 * math.log(actions))


def weigh(q: Array, policy: Array, temperature: Array | None = None) -> Array:
    """Each state's value under a policy; with a temperature, its entropy is a reward."""
    if policy.ndim == 1:
        return pick(q, policy)
    weight = lax.stop_gradient(sums(policy)[0])
    probs = policy / jnp.where(weight > 0, weight, 1)[:, None]
    q = jnp.where(q > -jnp.inf, q, jnp.where(probs > 0, q, 0))
    if temperature is not None:
        q = q - jnp.reshape(temperature, (-1, 1)) * jnp.log(jnp.where(probs > 0, probs, 1))
    return sums(probs * q)[0]


def logarithm(probs: Array) -> Array:
    """Log-probabilities, whose derivative is finite where they are -inf."""
    return jnp.where(probs > 0, jnp.log(jnp.where(probs > 0, probs, 1)), -jnp.inf)


def break_ties(q: Array, good_enough: Array, current: Array | None = None) -> Array:
    """An action whose value is good enough: the current one if it will do, else the first."""
    first = first_true(q >= good_enough[:, None])
    if current is None:
        return first
    return jnp.where(pick(q, current) >= good_enough, current, first)


def as_actions(policy: Array) -> Array:
    """The likeliest action of each state."""
    return policy if policy.ndim == 1 else best(policy)[1]


def as_probs(policy: Array, like: Array) -> Array:
    """The policy as probabilities, in the shape and precision of `like`."""
    if policy.ndim == like.ndim:
        return policy.astype(like.dtype)
    return jax.nn.one_hot(policy, like.shape[-1], dtype=like.dtype)
