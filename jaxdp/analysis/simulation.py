"""Sampled paths of a policy."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.analysis.paths import Process
from jaxdp.analysis.sampling import draw
from jaxdp.analysis.trajectory import Trajectory
from jaxdp.core.inputs import count
from jaxdp.core.rounding import faint
from jaxdp.core.status import first_failure, raise_for, status_of
from jaxdp.core.tree import is_concrete
from jaxdp.model.checks import start_checks
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.timing import Timing
from jaxdp.solvers.arguments import given, start_of
from jaxdp.solvers.stages import Stages
from jaxdp.xla.calculus import spoiled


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
    """One trajectory of a policy.

    Args:
        key: From `jax.random.key`. `vmap` over keys gives many trajectories.
        policy: Int `[S]` or float `[S, A]`, with or without a leading axis of `steps`.
        start: A state or a distribution; for a model from a step function, also a point as a tuple.
        steps: How many to take.
        mdp, rewards, transitions: As in `backward_induction`.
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
    trajectory, status = _simulate(key, stages, outcomes, first, is_concrete(stages, outcomes))
    raise_for(
        status, (stages, first), lambda: stages.checks() + start_checks(first, mdp.num_states)
    )
    return trajectory


@partial(jax.jit, static_argnums=4)
def _simulate(
    key: Array, stages: Stages, outcomes: OutcomeRewards | None, start: Array, is_shared: bool
) -> tuple[Trajectory, Array]:
    model = stages.model
    status = first_failure(stages.status(), status_of(start_checks(start, len(model.rewards))))
    draws = 1 - jax.random.uniform(key, (stages.steps + 1, 2), model.rewards.dtype)
    first = draw(start, draws[0, 0]) if start.ndim else start
    source = outcomes.source if outcomes else None
    process = lax.stop_gradient(Process(stages, source, is_shared))
    actions, places, following = process.path(first, draws[1:])
    states, actions = _until_the_end(stages, jnp.append(first, following), actions)

    ok, here = status == 0, states[:-1]
    alive = ok & (actions >= 0)
    if outcomes is not None:
        # The first step stands in for those past the end, whose rewards may have no derivative.
        taken = (jnp.where(alive, x, jnp.maximum(x[:1], 0)) for x in (here, actions, places))
        paid = outcomes.along(model.stored, *taken).astype(draws.dtype)
    elif stages.rewards is not None:
        paid = stages.rewards[jnp.arange(stages.steps), here, actions]
    else:
        paid = model.rewards[here, actions]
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


def _until_the_end(stages: Stages, states: Array, actions: Array) -> tuple[Array, Array]:
    """The path that stays where it first ends, and takes the action -1 from then on."""
    model, here, times = stages.model, states[:-1], jnp.arange(len(states), dtype=jnp.int32)

    def is_dead_end(t: Array, state: Array) -> Array:
        return (stages.at(t)[0].rewards == -jnp.inf).all(1)[state]

    has_ended = []
    if model.terminal is not None:
        has_ended.append(model.terminal[here])
    if model.dead_ends:
        has_ended.append(jax.vmap(is_dead_end)(times[:-1], here))
    if model.timing and (rate := model.timing.rate) is not None:  # after a step that takes for ever
        has_ended.append(jnp.append(False, _entry(rate, here, actions) == faint(rate.dtype))[:-1])
    if not has_ended:
        return states, actions
    end = jnp.argmax(jnp.append(reduce(jnp.logical_or, has_ended), True)).astype(jnp.int32)
    return jnp.where(times > end, states[end], states), jnp.where(times[:-1] < end, actions, -1)
