"""From action values to a state's value: the maximum, the soft maximum, or a policy's mean.

A forbidden action has q = -inf.
"""

import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import Tree
from jaxdp.operators.policy import as_actions, as_probs, policy_mean
from jaxdp.xla.arrays import pick
from jaxdp.xla.reductions import anywhere, best, first_true, fused_reduce, sums


class Choice(NamedTuple):
    """A selection as users see it. `mixed` holds probs and log_probs, if it is stochastic."""

    value: Array
    actions: Array
    mixed: tuple[Array, Array] | None = None


class Selection(Tree):
    """A way to choose among actions. `temperature` is the reward for a unit of entropy."""

    temperature: Array | None = None
    is_stochastic: ClassVar[bool] = False

    @property
    def least_size(self) -> Array | float:
        """Entropy counts as a reward of this size in every state."""
        return self.temperature if self.is_stochastic and self.temperature is not None else 0.0

    def __call__(self, q: Array, shuffle: Array | None = None) -> tuple[Array, Array]:
        """Each state's value, and a policy that attains it; `shuffle[s]` varies which."""
        raise NotImplementedError

    def choose(self, q: Array, otherwise: Array | None = None) -> Choice:
        """The same with derivatives. A state whose every q is -inf takes the action `otherwise`."""
        raise NotImplementedError

    def gradient(self, q: Array, actions: Array) -> Array:
        """The derivative in q, which is a policy. At a tie, it is that of `actions`."""
        raise NotImplementedError

    def locally(self, q: Array, probs: Array) -> Array:
        """The value, as a smooth function of q near where the gradient is `probs`."""
        return self.choose(q).value

    def mean(self, q: Array, policy: Array) -> Array:
        """Each state's value under some other policy."""
        return policy_mean(q, policy, self.temperature)

    def break_ties(self, q: Array, greedy: Array, good_enough: Array, current: Array) -> Array:
        """The policy to use in place of `greedy`, if values from `good_enough` up are tied."""
        return greedy

    def has_ties(self, q: Array, good_enough: Array) -> Array:
        """Whether the policy could jump, if values from `good_enough` up changed places."""
        return jnp.bool_(False)

    def error(self, actions: int) -> Array | float:
        """What the selection adds to the rounding of a backup, in roundoffs."""
        return 0.0

    def regret(self, error: Array) -> Array | float:
        """What a step loses by choosing from a q with this error, if the choice is made anew."""
        return 0.0


class Max(Selection):
    """max_a q[s, a]"""

    def __call__(self, q: Array, shuffle: Array | None = None) -> tuple[Array, Array]:
        return best(q, shuffle)

    def choose(self, q: Array, otherwise: Array | None = None) -> Choice:
        top, actions = best(q)
        if otherwise is not None:
            actions = jnp.where(top == -jnp.inf, otherwise, actions)
        return Choice(pick(q, actions), actions)

    def gradient(self, q: Array, actions: Array) -> Array:
        return actions

    def locally(self, q: Array, probs: Array) -> Array:
        return self.mean(q, probs)

    def break_ties(self, q: Array, greedy: Array, good_enough: Array, current: Array) -> Array:
        """The current action if it will do, else the first that will."""
        # Computed again, q may round differently, and then even the best may not seem to do.
        return first_true(q >= good_enough[:, None], as_actions(current), otherwise=greedy)

    def has_ties(self, q: Array, good_enough: Array) -> Array:
        if q.shape[1] == 1:
            return jnp.bool_(False)
        is_good = (q >= good_enough[:, None]) & (q > -jnp.inf)
        return anywhere(fused_reduce([is_good.astype(jnp.int32)], lax.add, 0)[0] > 1)


class SoftMax(Selection):
    """t log sum_a exp(q[s, a] / t), with no NaN in values or derivatives."""

    temperature: Array
    is_stochastic: ClassVar[bool] = True

    def __call__(self, q: Array, shuffle: Array | None = None) -> tuple[Array, Array]:
        value, _, mixed = self.choose(q)
        assert mixed is not None
        return value, mixed[0]

    def choose(self, q: Array, otherwise: Array | None = None) -> Choice:
        top, actions = best(q)
        allowed, possible = q > -jnp.inf, top > -jnp.inf
        gaps = jnp.where(allowed, q - jnp.where(possible, top, 0)[:, None], 0)
        logits = gaps * (1 / self.temperature)
        (weight,) = sums(jnp.where(allowed, jnp.exp(logits), 0))
        log_weight = jnp.log(jnp.where(possible, weight, 1))
        log_probs = jnp.where(allowed, logits - log_weight[:, None], -jnp.inf)
        if otherwise is not None:
            actions = jnp.where(possible, actions, otherwise)
            log_probs = jnp.where(~possible[:, None] & (as_probs(actions, q) > 0), 0, log_probs)
        return Choice(top + self.temperature * log_weight, actions, (jnp.exp(log_probs), log_probs))

    def gradient(self, q: Array, actions: Array) -> Array:
        return self(q)[1]

    def regret(self, error: Array) -> Array | float:
        """t times the divergence between the two choices, by Hoeffding's lemma."""
        return jnp.minimum(2 * error, error * (error / (2 * self.temperature)))

    def error(self, actions: int) -> Array | float:
        if actions == 1:
            return 0.0
        return self.temperature * (mean_error(actions) / 2 + 2 + 3 * math.log(actions))


class Given(Selection, kw_only=True):
    """sum_a policy[s, a] q[s, a]"""

    policy: Array

    def __call__(self, q: Array, shuffle: Array | None = None) -> tuple[Array, Array]:
        return self.mean(q, self.policy), self.policy

    def choose(self, q: Array, otherwise: Array | None = None) -> Choice:
        policy, mixed = self.policy, None
        if policy.ndim == 2:  # the derivative of the logarithm stays finite where it is -inf
            logarithm = jnp.log(jnp.where(policy > 0, policy, 1))
            mixed = policy, jnp.where(policy > 0, logarithm, -jnp.inf)
        return Choice(self.mean(q, policy), as_actions(lax.stop_gradient(policy)), mixed)


def selection(temperature: Array | None, policy: Array | None = None) -> Selection:
    """The selection that a user's arguments ask for."""
    if policy is not None:
        return Given(temperature, policy=policy)
    return Max() if temperature is None else SoftMax(temperature)
