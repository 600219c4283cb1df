"""Policy iteration by elimination alone, for horizons at which no residual proves anything.

Beyond about 1 / eps steps, the rounding of a value outweighs the reward of a step. Elimination
without subtraction still finds a policy's values, since it never looks at a residual. If every
other action is then clearly worse, they are optimal. If not, the equation of the error is solved
the same way: it finds the better policy, and bounds what any could add.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import LENIENCY, default_tolerance, least_size, roundoff
from jaxdp.core.status import Status, is_among
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.run import Estimate
from jaxdp.driver.stopping import StoppingRule
from jaxdp.linear.choice import Eliminator
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.batching import when_seldom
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


def or_else_eliminate(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    answer: Estimate,
    future: Array | None,
) -> tuple[Estimate, Array | None]:
    """The answer and its E w[s']; or, if rounding has defeated it, one found by elimination."""
    eliminator = Eliminator(operator.linear_system(answer.rule, answer.v.w))
    if not eliminator or operator.selection.is_stochastic:
        return answer, future

    def attempt(
        old: tuple[Estimate, Array | None],
        criterion: Criterion,
        operator: BellmanOperator,
        stopping: StoppingRule,
    ) -> tuple[Estimate, Array | None]:
        search = _search(criterion, operator, eliminator, old[0])
        new = _estimate(criterion, operator, stopping, eliminator, old[0], search)
        future = None if old[1] is None else operator.expect(new.v.w)
        return select(new.status == 0, (new, future), old)

    has_failed = is_among(answer.status, Status.PRECISION, Status.STALLED)
    arguments = criterion, operator, stopping
    return when_seldom(
        has_failed, attempt, (answer, future), *arguments, workspace=eliminator.workspace
    )


def _search(
    criterion: Criterion, operator: BellmanOperator, eliminator: Eliminator, old: Estimate
) -> Search:
    """One policy at a time, through all the stages."""
    error, zero = eliminator.error(operator.discount.delta), jnp.zeros_like(old.v.gain)
    anchor = jnp.argmin(abs(old.v.w)).astype(
        jnp.int32
    )  # a bias is best measured from a usual state

    def error_equation(v: Values) -> BellmanOperator:
        advantage, rounding = operator.advantages(v)
        R = advantage + rounding + jnp.where(advantage > -jnp.inf, error * abs(advantage), 0)
        return criterion.with_margin(operator.replace(R=R), v, zero, zero, zero)[0].replace(P=None)

    def step(state: Search) -> tuple[Search, Array]:
        is_error, base = state.stage == BOUND, state.last.v
        equation = when(is_error, lambda _: error_equation(base), operator.replace(P=None))
        equation = equation.replace(P=operator.P)
        found = _evaluate(equation, eliminator, state.rule, anchor)
        backup = equation.backup(found.v, jnp.bool_(False))
        improved = equation.greedy(backup, state.rule)

        is_finite = ~anywhere(~jnp.isfinite(found.size.w + found.size.gain))
        changes = any_of(*jax.tree.leaves(jax.tree.map(jnp.not_equal, improved, state.rule)))
        is_stable = is_finite & (~jnp.any(jnp.stack(changes)) | (state.stage == EVALUATE))
        is_clear = ~equation.has_ties(backup, 2 * equation.own_rounding(backup))
        is_solved = is_stable & ((state.stage == EVALUATE) | (is_clear & (state.stage == OPTIMISE)))

        # The answer's own policy comes first, but it may never end.
        is_retried = ~is_finite & (state.policies == 0)
        rule = select(is_stable, state.rule, improved)
        rule = select(is_retried, criterion.safe_rule(operator) or state.rule, rule)
        upper = select(is_error, Values(*map(jnp.add, base, found.v)), found.v)
        state = Search(
            stage=state.stage + is_stable.astype(jnp.int32),
            rule=rule,
            last=select(is_error, state.last, found),
            upper=select(state.stage == EVALUATE, state.upper, upper),
            policies=state.policies + 1,
            is_solved=is_solved,
        )
        return state, ~is_solved & (is_finite | is_retried) & (state.policies < MOST_POLICIES)

    last, first = Evaluation(old.v, old.v, old.rule), jnp.int32(OPTIMISE)
    start = Search(first, old.rule, last, old.v, jnp.int32(0), jnp.bool_(False))
    return until_stable(step, varying(start, old), jnp.bool_(True))


def _evaluate(
    operator: BellmanOperator, eliminator: Eliminator, rule: DecisionRule, anchor: Array
) -> Evaluation:
    rewards = operator.rewards(rule)
    sizes = abs(rewards)
    if operator.reward_error is not None:
        errors = jnp.broadcast_to(operator.reward_error, operator.R.shape)
        sizes += abs(operator.replace(R=errors).rewards(rule))
    system = operator.linear_system(rule, jnp.zeros_like(rewards))
    system = system.replace(anchor=anchor) if system.is_relative else system.undeflated()
    x = jax.vmap(lambda b: eliminator.solve(system, b))(jnp.stack([rewards, sizes]))
    v, size = (Values(operator.project(w), system.gain(w)) for w in x)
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
