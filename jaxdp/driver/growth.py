"""Discounts above 1: showing that the values are finite, in the first of three ways that works.

1. The *lifetime* of a state is the most discounted steps that any policy takes from it. If all are
   finite, the longest stands for 1 / (1 - gamma).
2. If no policy can make the discounts multiply up without end, the problem is one of total reward.
3. Otherwise the Bellman equation may have solutions that no policy earns. Value iteration from 0,
   which defines the answer, runs until it shows which actions are never optimal. The lifetimes
   without those must be finite.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import in_units, roundoff
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.driver.problem import Settings
from jaxdp.graph.episodes import absorbing
from jaxdp.linear.refinement import Goal, refine
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.policy import DecisionRule, within
from jaxdp.operators.selection import Max
from jaxdp.xla.control import until_stable, varying, when
from jaxdp.xla.reductions import anywhere, best, extremes, magnitude, magnitudes

MOST_POLICIES = 256  # that are tried in the search for the longest lifetime
ROUGHLY = 1 / 16  # of a step: the residual that a lifetime may have
FIRST_SWEEPS, MORE_SWEEPS, MOST_SWEEPS = 64, 4, 1 << 16  # in a round: at first, times, at last
DOUBTS = 8  # an action that is dropped must trail by twice the doubt in v, with room to spare
MOST_READS = 10**10  # entries of P that those sweeps may read


def with_ends_at_rest(operator: BellmanOperator) -> BellmanOperator:
    """The operator in which a state that stays put for nothing is an end, however it would grow."""
    discount = operator.discount
    if not discount.may_grow or operator.selection.is_stochastic:
        return operator
    P, R = lax.stop_gradient((operator.P, operator.R))
    rests = when(discount.grows, lambda _: absorbing(P, R), jnp.zeros(len(R), bool))
    ends = rests[:, None] & (discount.leak <= 0)
    gamma, leaks = jnp.where(ends, 0, discount.gamma), jnp.where(ends, 1, discount.leak)
    return operator.replace(discount=discount.replace(gamma=gamma, leaks=leaks))


class Search(NamedTuple):
    """What is known after some rounds.

    Attributes:
        v: The iterate of value iteration.
        growth: The most by which the product of the discounts so far may exceed 1, on average.
        horizon: That of the `kept` pairs, once they are shown to suffice; until then, inf.
        is_passing: Whether `growth` has stopped rising.
    """

    v: Array
    growth: Array
    kept: Array
    sweeps: Array
    horizon: Array
    is_passing: Array


@functools.partial(jax.jit, static_argnums=2)
def with_growth_bounded(
    operator: BellmanOperator, status: Array, has_total: bool
) -> tuple[BellmanOperator, Array, Array]:
    """The operator with its horizon, the pairs for which that holds, and the status."""
    R, needed = operator.R, operator.discount.grows & (status == 0)
    most_sweeps = min(MOST_SWEEPS, max(MOST_READS // (R.size * operator.P.width), FIRST_SWEEPS))

    def one_round(state: Search) -> tuple[Search, Array]:
        lifetimes = _lifetimes(operator, state.kept)
        horizon = magnitude(lifetimes)
        is_shown = horizon < jnp.inf
        is_shown &= ~when(
            is_shown & (state.sweeps > FIRST_SWEEPS),
            lambda _: _has_rival(operator, state, lifetimes),
            jnp.bool_(False),
        )
        state, is_hopeful = when(
            ~is_shown,
            lambda _: _swept(operator, state, horizon),
            (state._replace(horizon=horizon), jnp.bool_(False)),
        )
        return state, is_hopeful & (state.sweeps <= MORE_SWEEPS * most_sweeps)

    zeros, no = jnp.zeros(len(R), R.dtype), jnp.bool_(False)
    first = Search(zeros, zeros, R > -jnp.inf, jnp.int32(FIRST_SWEEPS), zeros[0] + jnp.inf, no)
    found = until_stable(one_round, varying(first, operator), needed)
    is_bounded = found.horizon < jnp.inf
    status = first_failure(
        status,
        status_if(needed & ~is_bounded & ~found.is_passing, Status.UNBOUNDED),
        # With no undiscounted step the lifetimes are then finite, and only rounding has hid them.
        status_if(needed & ~is_bounded & (not has_total), Status.PRECISION),
    )
    delta = jnp.where(is_bounded, 1 / found.horizon, operator.discount.delta)
    operator = operator.replace(discount=operator.discount.replace(delta=delta))
    return operator, found.kept | ~is_bounded, status


def narrowed(
    operator: BellmanOperator, settings: Settings, kept: Array
) -> tuple[BellmanOperator, Settings, Array]:
    """With only the `kept` pairs. An iterate that is asked for needs all, and then has no bound."""
    is_unproven = settings.wants_iterate & anywhere(~kept & (operator.R > -jnp.inf))
    operator = operator.replace(R=jnp.where(kept | is_unproven, operator.R, -jnp.inf))
    if settings.policy0 is not None:
        settings = settings.replace(policy0=within(settings.policy0, operator.R))
    return operator, settings, is_unproven


def _q(operator: BellmanOperator, v: Array) -> Array:
    return operator.q(operator.expect(v))


def _residual(operator: BellmanOperator, v: Array) -> tuple[Array, Array]:
    """A bound on max|T v - v|, and max|v|."""
    change, size = magnitudes(operator.selection(_q(operator, v))[0] - v, v)
    return change + operator.arithmetic_error(size, change), size


def _negligible(operator: BellmanOperator) -> Array | float:
    """An action that trails by this much gets no weight from a soft maximum."""
    return operator.selection.least_size * -2 * math.log(roundoff(operator.R.dtype))


def _has_rival(operator: BellmanOperator, state: Search, lifetimes: Array) -> Array:
    """Whether value iteration might yet take an action that isn't kept."""
    # So long as it doesn't, all its later iterates lie within this of v.
    doubt = _residual(operator, state.v)[0] * lifetimes
    trails = _q(operator, state.v + doubt) + _negligible(operator) < (state.v - doubt)[:, None]
    return anywhere(~trails & ~state.kept & (operator.R > -jnp.inf))


def _swept(operator: BellmanOperator, state: Search, horizon: Array) -> tuple[Search, Array]:
    """The search after a round's sweeps, and whether another round may help."""
    allowed = operator.R > -jnp.inf
    excess = operator.replace(R=jnp.where(allowed, -operator.discount.leak, -jnp.inf))

    def sweep(_: Any, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, growth, _ = last
        more = jnp.maximum(best(_q(excess, growth))[0], growth)
        return operator.selection(_q(operator, v))[0], more, growth

    v, growth, before = lax.fori_loop(0, state.sweeps, sweep, (state.v, state.growth, state.growth))
    is_passing = ~anywhere(~(growth - before <= in_units(operator.P.error * before)))

    # Which to keep is only a guess. It narrows as the sweeps settle, but not below the last doubt.
    residual, size = _residual(operator, v)
    guess = jnp.sqrt(residual * FIRST_SWEEPS / state.sweeps.astype(v.dtype)) * jnp.sqrt(size)
    doubt = jnp.where(horizon < jnp.inf, DOUBTS * residual * horizon, 0)
    slack = jnp.maximum(guess, doubt) + residual + 2 * _negligible(operator)
    kept = (_q(operator, v) >= (v - slack)[:, None]) & allowed

    has_run_off = ~(roundoff(v.dtype) * size <= _residual(operator, jnp.zeros_like(v))[0])
    is_hopeful = ~is_passing & (~has_run_off | (magnitude(growth) < jnp.inf))
    unknown = jnp.full_like(horizon, jnp.inf)
    return Search(v, growth, kept, MORE_SWEEPS * state.sweeps, unknown, is_passing), is_hopeful


def _lifetimes(operator: BellmanOperator, kept: Array) -> Array:
    """A bound on each state's, by policy iteration; inf unless all are finite."""
    counter = operator.replace(R=jnp.where(kept, 0, -jnp.inf).astype(operator.R.dtype))
    counter, ones = counter.replace(selection=Max()), jnp.ones(len(kept), operator.R.dtype)

    def improve(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        _, policy, count = state
        system = counter.linear_system(DecisionRule(policy), ones).compact()
        found = refine(system, ones, Goal(share=ROUGHLY))
        ahead, better = best(counter.q(counter.expect(found.x)))
        shortest, longest, least_fall, _ = extremes(found.x, found.x - ahead)
        # If h > 0 falls by c in every step, no policy lives longer than h / c.
        fall = least_fall - counter.arithmetic_error(longest, ones[0])
        is_finite = (found.residual_norm <= 2 * ROUGHLY) & (shortest > 0)
        is_bound = is_finite & (fall >= 0.5)
        goes_on = is_finite & ~is_bound & anywhere(better != policy) & (count < MOST_POLICIES)
        return (jnp.where(is_bound, found.x / fall, jnp.inf), better, count + 1), goes_on

    first = ones, best(counter.q(jnp.ones_like(counter.R)))[1], jnp.int32(1)
    return until_stable(improve, varying(first, operator), jnp.bool_(True))[0]
