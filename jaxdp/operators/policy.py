"""Policies: an action for each state, int [S], or probabilities, float [S, A]."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import roundoff
from jaxdp.core.tree import Tree
from jaxdp.model.checked import Model
from jaxdp.model.folds import normalised
from jaxdp.xla.arrays import pick
from jaxdp.xla.reductions import best, sums

NEGLIGIBLE = 64  # roundoffs of probability


class DecisionRule(Tree):
    """A policy, and where there is such a choice, whether to stop.

    Attributes:
        stops: The states that stop, and so have a fixed value.
        source: State s acts as `source[s]` does, to which it can move for free.
    """

    policy: Array
    stops: Array | None = None
    source: Array | None = None


def policy_mean(q: Array, policy: Array, temperature: Array | None = None) -> Array:
    """Each state's value under a policy; with a temperature, its entropy is a reward."""
    if policy.ndim == 1:
        return pick(q, policy)
    weight = lax.stop_gradient(sums(policy)[0])
    probs = policy / jnp.where(weight > 0, weight, 1)[:, None]
    q = jnp.where(q > -jnp.inf, q, jnp.where(probs > 0, q, 0))
    if temperature is not None:
        q = q - jnp.reshape(temperature, (-1, 1)) * jnp.log(jnp.where(probs > 0, probs, 1))
    return sums(probs * q)[0]


def as_actions(policy: Array) -> Array:
    """The likeliest action of each state."""
    return policy if policy.ndim == 1 else best(policy)[1]


def as_probs(policy: Array, like: Array) -> Array:
    """The policy as probabilities, in the shape and precision of `like`."""
    if policy.ndim == like.ndim:
        return policy.astype(like.dtype)
    return jax.nn.one_hot(policy, like.shape[-1], dtype=like.dtype)


def effective(policy: Array, model: Model) -> Array:
    """The policy, in the model's precision, and with the one action that terminal states have."""
    if policy.ndim == 2:
        policy = policy.astype(model.rewards.dtype)
    idle = model.idle
    return policy if idle is None else resting(policy, model.R, idle)


def resting(policy: Array, R: Array, ends: Array) -> Array:
    """The policy, with the first of the best actions in the states that are `ends`."""
    idle = jnp.argmax(R, axis=1).astype(jnp.int32)
    if policy.ndim == 1:
        return jnp.where(ends, idle, policy)
    return jnp.where(ends[:, None], as_probs(idle, policy), policy)


def within(policy: Array, R: Array) -> Array:
    """The policy, without the actions that R forbids."""
    kept = jnp.where(R == -jnp.inf, 0, as_probs(policy, R))
    return resting(policy if policy.ndim == 1 else normalised(kept), R, ~(kept > 0).any(1))


def likely(policy: Array) -> Array:
    """The policy without actions so rare that rounding hides them, as a soft maximum has."""
    if policy.ndim == 1:
        return policy
    return jnp.where(policy > NEGLIGIBLE * roundoff(policy.dtype), policy, 0)
