"""Sampled paths of a policy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.core.inputs import count
from jaxdp.core.status import first_failure, raise_for, status_of
from jaxdp.model.checks import as_start, start_checks
from jaxdp.model.mdp import MDP
from jaxdp.solvers.arguments import given
from jaxdp.solvers.stages import Stages
from jaxdp.xla.arrays import contract
from jaxdp.xla.calculus import spoiled
from jaxdp.xla.control import select, varying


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
        dtype = self.rewards.dtype
        steps = jnp.arange(self.rewards.shape[-1], dtype=dtype)
        discounts = jnp.power(*jnp.broadcast_arrays(jnp.asarray(gamma, dtype), steps))
        return jnp.multiply(*jnp.broadcast_arrays(self.rewards, discounts)).sum(-1)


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
    model = stages.model
    status = first_failure(stages.status(), status_of(start_checks(start, len(model.rewards))))
    draws = 1 - jax.random.uniform(key, (stages.steps + 1, 2), model.rewards.dtype)
    first = _draw(start, draws[0, 0]) if start.ndim else start
    following, actions = _walk(stages, first, draws[1:])

    states, ok = jnp.append(first, following), status == 0
    alive = ok & (actions >= 0)
    rewards = jnp.where(alive, model.rewards[states[:-1], actions], 0)
    states, actions = jnp.where(ok, states, -1), jnp.where(ok, actions, -1)
    return Trajectory(states, actions, spoiled(rewards, ok), alive), status


def _walk(stages: Stages, first: Array, draws: Array) -> tuple[Array, Array]:
    P, terminal, policy = lax.stop_gradient(
        (stages.model.stored, stages.model.terminal, stages.policy)
    )
    assert policy is not None

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        t, (for_action, for_state) = now
        choice = policy[t, state] if stages.policy_varies else policy[state]
        action = _draw(choice, for_action) if choice.ndim else choice
        successors, p = P.row(state, action)
        following = successors[_draw(p, for_state)]
        if terminal is not None:
            following, action = select(terminal[state], (state, jnp.int32(-1)), (following, action))
        return following, (following, action)

    return lax.scan(step, varying(first, (P, policy, draws)), (jnp.arange(len(draws)), draws))[1]


def _draw(p: Array, uniform: Array) -> Array:
    """An index with probabilities p, from a number in (0, 1]; never one of probability 0."""
    if len(p) <= 32:
        return _locate(p, uniform)[0]
    # First a block, then a place in it: a running sum over a long row takes thirty times as long.
    size = 1 << (len(p).bit_length() // 2)
    blocks = jnp.pad(p, (0, -len(p) % size)).reshape(-1, size)
    block, within = _locate(contract("bk,k->b", blocks, jnp.ones(size, p.dtype)), uniform)
    return block * size + _draw(blocks[block], within)


def _locate(p: Array, uniform: Array) -> tuple[Array, Array]:
    """The entry in which a share of the total falls, and how far into the entry it does."""
    running = (
        jnp.cumsum(p) if len(p) <= 8 else contract("jk,k->j", jnp.tri(len(p), dtype=p.dtype), p)
    )
    reached = jnp.where(p > 0, running, -1)
    goal = uniform.astype(p.dtype) * reached.max()
    index = jnp.argmax(reached >= goal).astype(jnp.int32)
    return index, jnp.clip(1 - (reached[index] - goal) / p[index], 0, 1)
