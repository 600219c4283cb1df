"""A solve in the order of the model's components, with a bound for each state.

Sweeps propose values x. More sweeps propose an e that outweighs, step by step, whatever any action
could gain on x, and whatever the policy falls short of it. One pass over the whole model checks
that. Then no policy earns more than x + e, this one earns x - e, and at gamma 1 every loop costs.
If e is too large, the next round solves the equation of x's error in the same way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import NEAR_ENOUGH, default_tolerance, least_size, roundoff
from jaxdp.core.status import Status, status_if
from jaxdp.driver.loop import TIE
from jaxdp.driver.run import Estimate
from jaxdp.driver.stopping import StoppingRule
from jaxdp.methods.topological import SETTLED, solve_by_components
from jaxdp.model.listing import Listing
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.by_state import StateErrors
from jaxdp.operators.optimal_stopping import StoppingOperator, exits
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.control import until_stable, varying, when
from jaxdp.xla.reductions import anywhere, best, first_true, magnitude, magnitudes

SLACK = {"float32": 1, "float64": 32}  # roundoffs of a value for each step; more saves sweeps
MOST_ROUNDS = 3  # a million steps in float32 take them all


class Round(NamedTuple):
    """Values within `errors` of the solution, if that `is_proven`."""

    w: Array
    errors: Array
    rule: DecisionRule
    is_proven: Array
    is_within: Array
    number: Array


@jax.jit
def solve_in_order(
    listing: Listing, given: BellmanOperator, stopping: StoppingRule, needed: Array
) -> Estimate:
    """The answer; or the status STALLED, which leaves the model to the main loop."""
    operator = StoppingOperator.of(given)
    zeros, no = jnp.zeros_like(operator.stop), jnp.bool_(False)

    def solved(equation: StoppingOperator, last: Round, needed: Array) -> Round:
        x, errors, rule, is_proven = _solve_with_bound(listing, equation, needed)
        w = last.w + x
        errors += roundoff(w.dtype) * abs(w)
        is_within = is_proven & _is_within(operator, stopping, w, errors, rule)
        return Round(w, errors, rule, is_proven, is_within, last.number + 1)

    def refine(last: Round) -> tuple[Round, Array]:
        equation = when(last.number > 0, lambda _: _of_error(operator, last.w), _bare(operator))
        new = solved(equation.replace(P=operator.P), last, jnp.bool_(True))
        return new, new.is_proven & ~new.is_within & (new.number < MOST_ROUNDS)

    needed &= stopping.max_iterations > 0
    first = Round(zeros, zeros, operator.decide(zeros, operator.component)[1], no, no, jnp.int32(0))
    if zeros.dtype == jnp.float64:  # one round serves for millions of steps
        last = solved(operator, first, needed)
    else:
        last = until_stable(refine, varying(first, (operator, listing)), needed)

    rule = last.rule if isinstance(given, StoppingOperator) else DecisionRule(last.rule.policy)
    (size, bound), zero = magnitudes(last.w, last.errors), zeros[0]
    status = status_if(~last.is_within, Status.STALLED)
    return Estimate(
        v=Values(last.w, zero),
        rule=rule,
        error_bound=bound,
        loss_bound=2 * bound,
        size=size,
        errors=StateErrors(zero, zero),
        horizon=zero + jnp.inf,
        tie_slack=zeros,
        iterations=last.number,
        status=status,
    )


def _bare(operator: StoppingOperator) -> StoppingOperator:
    """In the form that a branch returns: with an error for each reward, and no P to copy."""
    error = 0.0 if operator.reward_error is None else operator.reward_error
    return operator.replace(P=None, reward_error=jnp.zeros_like(operator.R) + error)


def _of_error(operator: StoppingOperator, w: Array) -> StoppingOperator:
    """The equation of v* - w."""
    advantage, error = operator.advantages(_values(w))
    error = error / roundoff(w.dtype)
    return operator.replace(P=None, R=advantage, reward_error=error, stop=operator.stop - w)


def _values(w: Array) -> Values:
    return Values(w, jnp.zeros((), w.dtype))


def _solve_with_bound(
    listing: Listing, equation: StoppingOperator, needed: Array
) -> tuple[Array, Array, DecisionRule, Array]:
    """x, e, the rule, and whether the check holds."""
    R, dtype, is_one = equation.R, equation.R.dtype, equation.discount.is_one
    u, one = roundoff(dtype), jnp.ones((), dtype)
    # A free loop would keep any guess. Where terms cancel, the reward's rounding counts too.
    start = jnp.where((R == 0).any(1), 0, jnp.nan).astype(dtype)
    x, has_x = solve_by_components(listing, equation, start, u * abs(_best_reward(R)), one, needed)

    advantage, error = equation.advantages(_values(x))
    gains = equation.replace(R=advantage, stop=equation.stop - x, reward_error=None)
    top, greedy = best(advantage)
    is_tied = advantage + error >= (top - TIE * u * abs(x))[:, None]
    _, rule = gains.decide(top, first_true(is_tied & (advantage > -jnp.inf), otherwise=greedy))

    # With twice its shortfall added, the rule's own advantage counts by its size.
    shortfall = 2 * jnp.maximum(-gains.rewards(rule), 0)
    bound = gains.replace(R=advantage + error + shortfall[:, None], stop=gains.stop + shortfall)
    # The sweeps aim higher, by more than they round, or leave unsolved.
    least = jnp.where(is_one, one * u * least_size(dtype), 0)  # so that even a loop of zeros costs
    slack = SLACK[dtype.name] * u * abs(x) + least
    aim = bound.replace(R=bound.R + error + 2 * slack[:, None])
    e, has_e = solve_by_components(
        listing, aim, jnp.zeros_like(x), slack / 2, _inflation(equation), has_x
    )

    excess = jnp.add(*bound.advantages(_values(e)))
    holds = ~anywhere(~((excess < 0) | ((excess == 0) & ~is_one))) & ~anywhere(~(e >= bound.stop))
    return x, e, rule, has_e & holds


def _inflation(operator: BellmanOperator, steps: int = 1) -> Array:
    """What e grows by in a step, to outweigh its own rounding and what its sweeps leave."""
    u = roundoff(operator.R.dtype)
    roundoffs = 2 * SETTLED + operator.P.error + 8 + 2 * operator.discount.roundoffs
    return jnp.asarray(1 + steps * u * roundoffs, operator.R.dtype)


def _best_reward(R: Array) -> Array:
    top = best(R)[0]
    return jnp.where(top > -jnp.inf, top, 0)


def _is_within(
    operator: StoppingOperator, stopping: StoppingRule, w: Array, errors: Array, rule: DecisionRule
) -> Array:
    """By default each error must be small beside its state's size: its value of |R|."""
    tolerance = NEAR_ENOUGH * default_tolerance(w.dtype)
    needs = errors / tolerance - least_size(w.dtype)

    def by_induction(_: Array) -> Array:
        """Where rewards cancel, a state is still as large as its reward and its successors."""
        ahead = operator.chain(rule, w).expect(jnp.maximum(abs(w), needs))[:, 0]
        ahead = operator.discount_of(rule)(ahead)
        sizes = abs(operator.rewards(rule)) + jnp.where(exits(rule)[0], 0, ahead)
        sizes *= jnp.where(w == 0, _inflation(operator, 2), 1)  # where e is only handed on
        return anywhere(~(needs <= jnp.maximum(abs(w), sizes)))

    is_wide = anywhere(~(needs <= abs(w)))
    is_wide = when(is_wide & ~stopping.has_tol, by_induction, is_wide)
    return jnp.where(stopping.has_tol, magnitude(errors) <= stopping.tol, ~is_wide)
