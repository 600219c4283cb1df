"""Sampled paths of a policy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.core.calculus import spoiled
from jaxdp.core.control import varying
from jaxdp.core.status import first_failure, raise_for, status_of
from jaxdp.model.checks import as_start, start_checks
from jaxdp.model.mdp import MDP
from jaxdp.solvers.request import count, given
from jaxdp.solvers.stages import Stages


class Trajectory(NamedTuple):
    """One path. After a terminal state the state repeats, the action is -1 and the reward is 0.

    Attributes:
        states: `[T + 1]`, the start included.
        actions: `[T]`.
        rewards: `[T]`, each the expected reward `R[s, a]` of its step.
        alive: Bool `[T]`: whether the step was taken.
    """

    states: Array
    actions: Array
    rewards: Array
    alive: Array

    def total(self, gamma: ArrayLike = 1.0) -> Array:
        """The discounted return; batch axes are kept."""
        return (self.rewards * gamma ** jnp.arange(self.rewards.shape[-1])).sum(-1)


def simulate(key: Array, mdp: MDP, policy: ArrayLike, start: ArrayLike, steps: int) -> Trajectory:
    """One trajectory from `start`, a state or a distribution; `vmap` over keys gives many.

    The policy is int `[S]` or float `[S, A]`, with or without a leading axis of `steps`.
    """
    stages = Stages.of(mdp, count(steps, "steps", 0), given(policy))
    first = as_start(start, mdp.num_states)
    trajectory, status = _simulate(key, stages, first)
    raise_for(
        status, (stages, first), lambda: stages.checks() + start_checks(first, mdp.num_states)
    )
    return trajectory


@jax.jit
def _simulate(key: Array, stages: Stages, start: Array) -> tuple[Trajectory, Array]:
    model, policy = stages.model, stages.policy
    assert policy is not None
    status = first_failure(stages.status(), status_of(start_checks(start, len(model.rewards))))
    draws = 1 - jax.random.uniform(key, (stages.steps + 1, 2), model.rewards.dtype)

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
        t, (for_action, for_state) = now
        choice = policy[t, state] if stages.policy_varies else policy[state]
        action = _draw(choice, for_action) if choice.ndim else choice
        successors, p = model.stored.row(state, action)
        alive = jnp.bool_(True) if model.terminal is None else ~model.terminal[state]
        following = jnp.where(alive, successors[_draw(p, for_state)], state)
        reward = jnp.where(alive, model.rewards[state, action], 0)
        return following, (following, jnp.where(alive, action, -1), reward, alive)

    first = _draw(start, draws[0, 0]) if start.ndim else start
    times = jnp.arange(stages.steps)
    _, (states, actions, rewards, alive) = lax.scan(
        step, varying(first, (draws, stages)), (times, draws[1:])
    )
    ok = status == 0
    states, actions = (jnp.where(ok, x, -1) for x in (jnp.append(first, states), actions))
    return Trajectory(states, actions, spoiled(rewards, ok), alive & ok), status


def _draw(p: Array, uniform: Array) -> Array:
    """An index with probabilities p, from a number in (0, 1]; never one of probability 0."""
    reached = jnp.where(p > 0, jnp.cumsum(p), -1)
    return jnp.argmax(reached >= uniform * reached.max()).astype(jnp.int32)
