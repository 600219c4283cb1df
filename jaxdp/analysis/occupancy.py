"""How often a policy visits each state and action."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.analysis.walk import Walk, reported, state_visits
from jaxdp.core.inputs import count
from jaxdp.core.rounding import Horizon, faint
from jaxdp.core.status import Status, first_failure, raise_for, status_if
from jaxdp.graph.classes import recurrent_states
from jaxdp.graph.episodes import absorbing
from jaxdp.graph.reachability import Graph
from jaxdp.model.checked import Model
from jaxdp.model.folds import normalised
from jaxdp.model.mdp import MDP
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import as_probs
from jaxdp.operators.timed_steps import step_times
from jaxdp.solvers.arguments import given, start_of
from jaxdp.solvers.stages import Stages
from jaxdp.xla.control import varying
from jaxdp.xla.reductions import anywhere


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
    """The expected discounted visits `[S, A]` of a policy.

    Nothing counts in a terminal state or a dead end. Summed over the allowed actions,
    `occupancy * R` is the start value, apart from what those states are worth. So for a model from
    rates, it is the discounted time; lumps are paid apart from that.

    Args:
        mdp, policy: As in `evaluate`.
        gamma: The discount. With a horizon there may be one for each step.
        start: A state or a distribution.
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
    parameters = Parameters.of(gamma, None, horizon)
    if horizon is None:
        parameters = parameters.with_horizon(stages.model, Horizon.MODERATE)
    walk = Walk(stages, parameters, start_of(mdp, start))
    visits, status = _occupancy(walk, bool(normalize), bool(per_step))
    raise_for(status, walk, lambda: stages.checks() + walk.checks(), visits.dtype)
    return visits


@functools.partial(jax.jit, static_argnums=(1, 2))
def _occupancy(walk: Walk, normalize: bool, per_step: bool) -> tuple[Array, Array]:
    if walk.stages.horizon is None:
        visits, status = endless_visits(walk, walk.status())
        visits = _in_time(visits, walk.parameters, walk.stages.model)
    else:
        visits, status = _finite_visits(walk, per_step), walk.status()
    if normalize:
        total = visits.sum()
        visits /= jnp.where(total > 0, total, 1)
    return reported(visits, status)


def endless_visits(
    walk: Walk, status: Array, by_state: Array | bool = False
) -> tuple[Array, Array]:
    """The discounted steps that each pair takes. With `by_state`, rare ones are right too."""
    model, parameters, (chain, probs) = walk.stages.model, walk.parameters, walk.chain()
    fixed, stops = lax.stop_gradient(chain), model.terminal
    if parameters.may_be_one or parameters.may_grow:
        stops, is_endless, is_met = _ends(model, fixed, walk.law() > 0)
        is_unforeseen = fixed.discount.is_unforeseen
    else:
        is_endless, is_unforeseen = jnp.bool_(False), fixed.discount.is_one
    status = first_failure(
        status,
        status_if(is_unforeseen, Status.TRACED_GAMMA_ONE),
        status_if(is_endless, Status.UNBOUNDED),
    )
    visits = state_visits(chain, walk.law(), stops, status == 0, fixed.discount.grows | by_state)
    if parameters.may_grow:
        # If the sum has no limit, the equation that it would solve has no solution of one sign.
        has_diverged = is_met & (fixed.discount.leak[:, 0] < 0) & ~(visits >= 0)
        status = first_failure(status, status_if(has_diverged, Status.UNBOUNDED))
    return visits[:, None] * probs, status


def _ends(model: Model, chain: BellmanOperator, starts: Array) -> tuple[Array, Array, Array]:
    """A state of each undiscounted class, whether one that is no end is met, and who is met."""
    graph, discount = Graph(chain.P, None, chain.R.dtype), chain.discount
    stops = recurrent_states(chain.P.compact(), len(starts), discount.is_one, chain.R.dtype)
    goes_on = jnp.broadcast_to(discount.gamma > faint(chain.R.dtype), chain.R.shape)
    if discount.exits is not None:
        stops &= ~graph.entering(goes_on, discount.exits[:, 0] & discount.is_one)
    endless = stops & ~absorbing(*lax.stop_gradient((model.P, model.R)))
    is_met = graph.reachable(goes_on, starts, endless | discount.grows)
    stops = stops if model.terminal is None else stops | model.terminal
    return stops, anywhere(is_met & endless), is_met


def _in_time(visits: Array, parameters: Parameters, model: Model) -> Array:
    """For a model from rates, the discounted time that the visits take."""
    times = step_times(model.timing, parameters.base(visits.dtype)) if model.timing else None
    return visits if times is None else visits * times


def _finite_visits(walk: Walk, per_step: bool) -> Array:
    stages = walk.stages

    def step(state: tuple[Array, Array], t: Array) -> tuple[tuple[Array, Array], Array | None]:
        model, policy = stages.at(t)
        assert policy is not None
        parameters = walk.parameters.at(t)
        operator = parameters.operator(model)
        flow = model.ended(state[0])[:, None] * normalised(as_probs(policy, operator.R))
        following = operator.P.push(operator.discount(flow))
        flow = _in_time(flow, parameters, model)
        return (following, state[1] + flow), flow if per_step else None

    start = varying((walk.law(), jnp.zeros_like(stages.model.rewards)), walk)
    (_, total), flows = lax.scan(jax.checkpoint(step), start, jnp.arange(stages.steps))
    return total if flows is None else flows
