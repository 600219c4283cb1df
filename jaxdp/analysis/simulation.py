"""Sampled paths of a policy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.analysis.trajectory import Trajectory
from jaxdp.core.inputs import count
from jaxdp.core.rounding import faint
from jaxdp.core.status import first_failure, raise_for, status_of
from jaxdp.model.checks import start_checks
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.timing import Timing
from jaxdp.solvers.arguments import given, start_of
from jaxdp.solvers.stages import Stages
from jaxdp.xla.arrays import contract
from jaxdp.xla.calculus import spoiled
from jaxdp.xla.control import select, varying


def simulate(
    key: Array,
    mdp: MDP,
    policy: ArrayLike,
    start: ArrayLike,
    steps: int,
    *,
    rewards: ArrayLike | None = None,
    transitions: Any = None,
) -> Trajectory:
    """One trajectory from `start`, a state or a distribution; `vmap` over keys gives many.

    The policy is int `[S]` or float `[S, A]`, with or without a leading axis of `steps`.
    `rewards` and `transitions` vary with time, as in `backward_induction`. For a model from a step
    function, `start` may be a tuple that is a point of its grid.
    """
    stages = Stages.of(mdp, count(steps, "steps", 0), given(policy), rewards, transitions)
    first = start_of(mdp, start)
    outcomes = mdp.outcome_rewards if rewards is None else None
    if (
        outcomes
        and stages.transitions
        and not outcomes.fit(stages.model.stored, stages.transitions)
    ):
        outcomes = None
    trajectory, status = _simulate(key, stages, outcomes, first)
    raise_for(
        status, (stages, first), lambda: stages.checks() + start_checks(first, mdp.num_states)
    )
    return trajectory


@jax.jit
def _simulate(
    key: Array, stages: Stages, outcomes: OutcomeRewards | None, start: Array
) -> tuple[Trajectory, Array]:
    model = stages.model
    status = first_failure(stages.status(), status_of(start_checks(start, len(model.rewards))))
    draws = 1 - jax.random.uniform(key, (stages.steps + 1, 2), model.rewards.dtype)
    first = _draw(start, draws[0, 0]) if start.ndim else start
    following, actions, paid = _walk(stages, outcomes, first, draws[1:])

    states, ok = jnp.append(first, following), status == 0
    alive, here = ok & (actions >= 0), states[:-1]
    if paid is None and stages.rewards is not None:
        paid = stages.rewards[jnp.arange(stages.steps), here, actions]
    paid = model.rewards[here, actions] if paid is None else paid.astype(draws.dtype)
    rewards, final = jnp.where(alive, paid, 0), None
    path = Trajectory(states, actions, rewards, alive)
    if model.timing:
        path = _timed(jax.random.fold_in(key, 1), model.timing, path)
        rewards = path.rewards

    # In each state, as against staying where it has ended.
    arrives = jnp.append(
        True, alive if path.durations is None else alive & (path.durations < jnp.inf)
    )
    if model.terminal_value is not None:
        worth = jnp.where(arrives, model.terminal_value[states], 0)
        rewards, final = rewards + worth[:-1], worth[-1]
    if model.dead_ends:
        ruin = arrives[:-1] & ~alive & (model.terminal is None or ~model.terminal[here])
        rewards = jnp.where(ruin, -jnp.inf, rewards)

    states, actions = jnp.where(ok, states, -1), jnp.where(ok, actions, -1)
    rewards, final = spoiled((rewards, final), ok)
    return path.replace(states=states, actions=actions, rewards=rewards, final_reward=final), status


def _timed(key: Array, timing: Timing, path: Trajectory) -> Trajectory:
    """The path with the time and the discount of each step."""

    def along(table: Array | None, otherwise: float) -> Any:
        if table is None:
            return None
        return jnp.where(path.alive, _entry(table, path.states[:-1], path.actions), otherwise)

    path = path.replace(
        discounts=along(timing.discount, 1), durations=along(timing.mean_duration, 0)
    )
    if timing.rate is None:
        return path
    assert path.durations is not None
    is_last = path.durations == jnp.inf
    draws = jax.random.exponential(key, is_last.shape, path.rewards.dtype)
    times, rates = jnp.where(is_last, 1, path.durations) * draws, path.rewards
    lumps = jnp.zeros_like(rates) if timing.lump is None else along(timing.lump, 0)
    times = jnp.where(is_last, jnp.inf, times)
    rewards = lumps + rates * jnp.where(rates == 0, 0, times)
    return path.replace(rewards=rewards, durations=times, parts=(lumps, rates))


def _entry(table: Array, state: Array, action: Array) -> Array:
    return table[state] if table.ndim == 1 else table[state, action]


def _walk(
    stages: Stages, outcomes: OutcomeRewards | None, first: Array, draws: Array
) -> tuple[Array, Array, Array | None]:
    """The next state, the action and the reward of the outcome, for each step."""
    fixed, source = lax.stop_gradient((stages, outcomes and outcomes.source))
    policy = fixed.policy
    assert policy is not None

    def step(last: tuple[Array, Array], now: tuple[Array, Array]) -> Any:
        (state, ended), (t, (for_action, for_state)) = last, now
        model, _ = fixed.at(t)
        choice = policy[t, state] if stages.policy_varies else policy[state]
        action = _draw(choice, for_action) if choice.ndim else choice
        successors, p = (source or model.stored).row(state, action)
        outcome = _draw(p, for_state)
        following = successors[outcome]
        paid = outcomes and outcomes.row(stages.model.stored, state, action)[outcome]
        if model.terminal is not None:
            ended |= model.terminal[state]
        if model.dead_ends:
            ended |= (model.rewards[state] == -jnp.inf).all()
        following, action = select(ended, (state, jnp.int32(-1)), (following, action))
        if model.timing and model.timing.rate is not None:  # a step that takes for ever is the last
            ended |= _entry(model.timing.rate, state, action) == faint(p.dtype)
        return (following, ended), (following, action, paid)

    start = varying((first, jnp.bool_(False)), (fixed, source, draws))
    return lax.scan(step, start, (jnp.arange(len(draws)), draws))[1]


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
