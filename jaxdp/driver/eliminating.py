"""Policy iteration by elimination alone, for horizons at which no residual proves anything.

Beyond about 1 / eps steps, the rounding of a value outweighs the reward of a step. Elimination
without subtraction still finds a policy's values, since it never looks at a residual. If every
other action is then clearly worse, they are optimal. If not, the equation of the error is solved
the same way: it finds the better policy, and bounds what any could add. Each of its steps pays a
margin, and it proves nothing unless that covers the gains that its own rounding may hide.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import (
    LENIENCY,
    USUAL_ROUNDING,
    default_tolerance,
    least_size,
    roundoff,
    underflow,
)
from jaxdp.core.status import Status
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.run import Estimate
from jaxdp.driver.stopping import StoppingRule
from jaxdp.linear.choice import Eliminator
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.policy import DecisionRule, as_probs
from jaxdp.operators.varying import Durations
from jaxdp.xla.arrays import noise, pick
from jaxdp.xla.control import select, until_stable, varying, when
from jaxdp.xla.reductions import any_of, anywhere

MOST_POLICIES = 1000
OPTIMISE, BOUND, EVALUATE = range(3)  # the stages: on the model, on its error, and on the model


class Evaluation(NamedTuple):
    """A policy's values, and those of the size of its rewards."""

    v: Values
    size: Values
    rule: DecisionRule


class Search(NamedTuple):
    """`rule` is evaluated next. Once solved, `upper` bounds the optimal values."""

    stage: Array
    rule: DecisionRule
    last: Evaluation
    upper: Values
    policies: Array
    is_solved: Array


def eliminate(
    eliminator: Eliminator,
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    old: Estimate,
) -> Estimate:
    """The answer, from the old one's policy."""
    search = _search(criterion, operator, eliminator, old)
    return _estimate(criterion, operator, stopping, eliminator, old, search)


def _search(
    criterion: Criterion, operator: BellmanOperator, eliminator: Eliminator, old: Estimate
) -> Search:
    """One policy at a time, through all the stages."""
    error, zero = eliminator.error(operator.discount.delta), jnp.zeros_like(old.v.gain)
    u, tolerance = roundoff(zero.dtype), default_tolerance(zero.dtype)

    def error_equation(last: Evaluation, margin: Array) -> BellmanOperator:
        advantage, rounding = operator.advantages(last.v)
        rounding += margin[:, None] + jnp.where(advantage > -jnp.inf, error * abs(advantage), 0)
        equation = operator.replace(R=advantage + rounding, P=None)
        return criterion.with_margin(equation, last.v, zero, zero, zero)[0]

    def step(state: Search) -> tuple[Search, Array]:
        is_error, last = state.stage == BOUND, state.last
        margin = tolerance * last.size.gain
        if not criterion.is_one_number:
            margin = USUAL_ROUNDING * u * LENIENCY * tolerance * last.size.w
        margin = jnp.broadcast_to(margin, last.size.w.shape)
        equation = when(is_error, lambda _: error_equation(last, margin), operator.replace(P=None))
        equation = equation.replace(P=operator.P)

        found = _evaluate(equation, eliminator, state.rule)
        backup = equation.backup(found.v, jnp.bool_(False))
        rounding = equation.own_rounding(backup)
        improved = equation.greedy(backup, state.rule, jnp.where(is_error, margin, rounding / 2))
        changes = any_of(*jax.tree.leaves(jax.tree.map(jnp.not_equal, improved, state.rule)))

        is_hidden = is_error & (
            USUAL_ROUNDING * u * abs(found.v.w) > margin + underflow(zero.dtype)
        )
        is_sound = ~anywhere(is_hidden | ~jnp.isfinite(found.size.w + found.size.gain))
        is_stable = is_sound & (~jnp.any(jnp.stack(changes)) | (state.stage == EVALUATE))
        rivals = _without_twins(equation, state.rule.policy, found.v.w)
        is_clear = (state.stage == OPTIMISE) & ~rivals.has_ties(backup, 2 * rounding)
        is_solved = is_stable & (is_clear | (state.stage == EVALUATE))

        # The answer's own policy comes first, but it may never end.
        is_retried = ~is_sound & (state.policies == 0)
        rule = select(is_stable, state.rule, improved)
        rule = select(is_retried, criterion.safe_rule(operator) or state.rule, rule)
        upper = select(is_error, Values(*map(jnp.add, last.v, found.v)), found.v)
        state = Search(
            stage=state.stage + is_stable.astype(jnp.int32),
            rule=rule,
            last=select(is_error, last, found),
            upper=select(state.stage == EVALUATE, state.upper, upper),
            policies=state.policies + 1,
            is_solved=is_solved,
        )
        return state, ~is_solved & (is_sound | is_retried) & (state.policies < MOST_POLICIES)

    last, first = Evaluation(old.v, old.v, old.rule), jnp.int32(OPTIMISE)
    start = Search(first, old.rule, last, old.v, jnp.int32(0), jnp.bool_(False))
    return until_stable(step, varying(start, old), jnp.bool_(True))


def _without_twins(operator: BellmanOperator, policy: Array, w: Array) -> BellmanOperator:
    """Forbid the actions that move as the policy's does, and pay no more: they hide no gain.

    Rows count as alike if they are to within rounding both on noise and on the values.
    """
    change, size = jax.vmap(lambda x: operator.expectation.of_change(operator.P, x))(
        jnp.stack([noise(w), w])
    )
    own = jax.vmap(pick, (0, None))(change, policy)[..., None]
    is_alike = (abs(change - own) <= 2 * USUAL_ROUNDING * roundoff(w.dtype) * size).all(0)
    R = operator.R
    is_twin = is_alike & (R <= pick(R, policy)[:, None]) & (as_probs(policy, R) == 0)
    return operator.replace(R=jnp.where(is_twin, -jnp.inf, R))


def _evaluate(operator: BellmanOperator, eliminator: Eliminator, rule: DecisionRule) -> Evaluation:
    rewards = operator.rewards(rule)
    sizes = abs(rewards)
    if operator.reward_error is not None:
        errors = jnp.broadcast_to(operator.reward_error, operator.R.shape)
        sizes += abs(operator.replace(R=errors).rewards(rule))
    system = operator.linear_system(rule, jnp.zeros_like(rewards))

    def values(b: Array) -> Values:
        if not system.is_relative:
            w = eliminator.solve(system.undeflated(), b)
            return Values(operator.project(w), jnp.zeros_like(w[0]))
        # Measured from a state that is often visited, the bias has its digits where they count.
        w = eliminator.solve(system.replace(is_from_base=True), b)
        return Values(w, (b + system.chain.expect(w)[:, 0] - w)[jnp.argmin(abs(w))])

    step, sides = operator.discount_of(rule), [rewards, sizes]
    if system.is_relative and isinstance(step, Durations):
        *found, time = map(Values, *jax.vmap(values)(jnp.stack([*sides, step.durations])))
        v, size = (Values(w - gain / time.gain * time.w, gain / time.gain) for w, gain in found)
    else:
        v, size = map(Values, *jax.vmap(values)(jnp.stack(sides)))
    return Evaluation(v, size, rule)


def _estimate(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    eliminator: Eliminator,
    old: Estimate,
    search: Search,
) -> Estimate:
    """The bound allows for the worst that rounding the model could do, which is seldom near."""
    (v, sizes, rule), discount = search.last, operator.discount
    gap = Values(*map(jnp.subtract, search.upper, v))
    least = least_size(v.w.dtype)
    shares = Values(*(x / jnp.maximum(size, least) for x, size in zip(gap, sizes, strict=True)))
    size, excess, relative_excess = criterion.norms(operator, sizes, gap, shares)
    steps = jnp.minimum(len(v.w), 2 * discount.longest_horizon)
    usual = eliminator.error(discount.delta)
    worst = usual + 2 * roundoff(size.dtype) * steps + discount.level(discount.error)
    bound = excess + worst * size

    is_within = relative_excess + usual <= LENIENCY * default_tolerance(size.dtype)
    is_within = jnp.where(stopping.has_tol, bound <= stopping.tol, is_within)
    status = jnp.where(search.is_solved & is_within, jnp.int32(Status.CONVERGED), old.status)
    return old._replace(v=v, rule=rule, error_bound=bound, loss_bound=2 * bound, status=status)
