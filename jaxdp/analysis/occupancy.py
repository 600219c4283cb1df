"""How often a policy visits each state and action."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.analysis.walk import Walk, reported, state_visits
from jaxdp.core.inputs import count
from jaxdp.core.rounding import Horizon
from jaxdp.core.status import Status, first_failure, raise_for, status_if
from jaxdp.graph.classes import recurrent_states
from jaxdp.graph.episodes import absorbing
from jaxdp.graph.reachability import Graph
from jaxdp.model.checks import as_start
from jaxdp.model.folds import normalised
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import as_probs
from jaxdp.solvers.arguments import given
from jaxdp.solvers.stages import Stages
from jaxdp.xla.control import varying


def occupancy(
    mdp: MDP,
    policy: ArrayLike,
    gamma: ArrayLike,
    start: ArrayLike,
    *,
    normalize: bool = False,
    horizon: int | None = None,
    per_step: bool = False,
    rewards: ArrayLike | None = None,
    transitions: Any = None,
) -> Array:
    """The expected discounted visits `[S, A]` from `start`, a state or a distribution.

    Nothing counts in a terminal state or a dead end. Summed over the allowed actions,
    `occupancy * R` is the start value, apart from what those states are worth.

    Args:
        normalize: Scale the visits to sum to 1.
        horizon: Count only this many steps. The policy may then have a leading axis of time.
        per_step: With a horizon, return each step's visits, `[T, S, A]`.
        rewards: With a horizon, those given to `backward_induction`, for what they allow.
        transitions: With a horizon, in place of the model's P, with a leading axis of time.
    """
    if horizon is None and (per_step or rewards is not None or transitions is not None):
        raise ValueError("per_step, rewards and transitions need a horizon")
    horizon = None if horizon is None else count(horizon, "horizon", 0)
    stages = Stages.of_walk(mdp, horizon, given(policy), rewards, transitions)
    parameters = Parameters.of(gamma, None)
    if horizon is None:
        parameters = parameters.with_horizon(stages.model, Horizon.MODERATE)
    walk = Walk(stages, parameters, as_start(start, mdp.num_states))
    visits, status = _occupancy(walk, bool(normalize), bool(per_step))
    raise_for(status, walk, lambda: stages.checks() + walk.checks(), visits.dtype)
    return visits


@functools.partial(jax.jit, static_argnums=(1, 2))
def _occupancy(walk: Walk, normalize: bool, per_step: bool) -> tuple[Array, Array]:
    model, status = walk.stages.model, walk.status()
    if walk.stages.horizon is not None:
        visits = _finite_visits(walk, per_step)
    else:
        chain, probs = walk.chain()
        undiscounted, stops = chain.discount.is_one, model.terminal
        if walk.parameters.may_be_one(model):
            fixed = lax.stop_gradient(chain)
            stops = recurrent_states(fixed.P.compact(), len(probs), undiscounted, probs.dtype)
            endless = stops & ~absorbing(*lax.stop_gradient((model.P, model.R)))
            everywhere = jnp.ones(chain.R.shape, bool)
            seen = Graph(fixed.P, None, probs.dtype).reachable(everywhere, walk.law() > 0, endless)
            status = first_failure(status, status_if(seen & endless, Status.UNBOUNDED))
            stops |= False if model.terminal is None else model.terminal
        else:
            status = first_failure(status, status_if(undiscounted, Status.TRACED_GAMMA_ONE))
        visits = state_visits(chain, walk.law(), stops, status == 0)[:, None] * probs
    if normalize:
        total = visits.sum()
        visits /= jnp.where(total > 0, total, 1)
    return reported(visits, status)


def _finite_visits(walk: Walk, per_step: bool) -> Array:
    stages = walk.stages

    def step(state: tuple[Array, Array], t: Array) -> tuple[tuple[Array, Array], Array | None]:
        model, policy = stages.at(t)
        assert policy is not None
        operator = walk.parameters.operator(model)
        flow = model.ended(state[0])[:, None] * normalised(as_probs(policy, operator.R))
        following = operator.discount(operator.P.push(flow))
        return (following, state[1] + flow), flow if per_step else None

    start = varying((walk.law(), jnp.zeros_like(stages.model.rewards)), walk)
    (_, total), flows = lax.scan(jax.checkpoint(step), start, jnp.arange(stages.steps))
    return total if flows is None else flows
