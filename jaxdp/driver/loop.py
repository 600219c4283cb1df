"""The one loop: back up, judge, and step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.criteria.criterion import Criterion, ErrorBound
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.run import Estimate, Run
from jaxdp.driver.stopping import Progress, Standing, StoppingRule, first_look, judge
from jaxdp.methods.adversary import held_until_settled
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.by_state import StateErrors, resolve
from jaxdp.operators.policy import DecisionRule, as_actions, as_probs
from jaxdp.xla.control import batch_max, changed_when, placeholder, select, varying, when
from jaxdp.xla.fusion import together

TIE = 8  # roundoffs of a state's own value, within which its actions tie by default


class Result(NamedTuple):
    """A run's answer, E w[s'] there if that is costly to compute again, and what was recorded."""

    answer: Estimate
    future: Array | None
    monitor: Monitor


class LoopState(NamedTuple):
    """The next iterate, and what was learnt of the last one."""

    v: Values
    memory: Any
    backup: Backup
    rule: DecisionRule
    standing: Standing
    progress: Progress
    monitor: Monitor


@jax.jit
def iterate(
    criterion: Criterion, method: Method, run: Run, monitor: Monitor, is_needed: Array
) -> Result:
    """Run a method to its end."""

    def is_running(state: LoopState) -> Array:
        return batch_max(state.progress.is_running)

    def advance(state: LoopState) -> LoopState:
        # Or XLA would hoist parts of this out of the loop, into arrays that cost more to read.
        operator, stopping, state = lax.optimization_barrier((run.operator, run.stopping, state))
        is_first = state.progress.iterations == 0
        backup = operator.backup(state.v, is_zero=is_first & run.starts_at_zero)
        operator, unsolved, standing = _examine(
            criterion, operator, stopping, backup, state.progress
        )
        improvement = _improve(method, run, unsolved, state.rule, is_first)
        if not operator.expectation.is_linear:
            waits = ~is_first & method.waits(state.memory)
            improvement = held_until_settled(operator, unsolved, state.rule, improvement, waits)
        is_rounding = operator.is_by_state & (unsolved.greedy.residual == 0)
        improvement = improvement._replace(residual=jnp.where(is_rounding, 0, improvement.residual))
        progress = judge(
            stopping, criterion, operator, unsolved, improvement, standing, state.progress
        )
        monitor = state.monitor.observe(
            run, method, backup, improvement.rule, standing.bound, progress
        )

        target = stopping.target_residual(unsolved, standing.bound, progress)
        progress, target = together((progress.with_step_counted(), target), done=backup)

        def step(_: tuple[Values, Any]) -> tuple[Values, Any]:
            v, memory = method.step(operator, unsolved, improvement, state.memory, target)
            # A wrong guess of 0 sets the run back, so it is made only after progress.
            may_guess = (progress.idle == 0) & ~stopping.wants_iterate
            return _tidied(operator, unsolved, improvement.rule, v, may_guess), memory

        v, memory = when(progress.is_running, step, (state.v, state.memory))
        last = backup.replace(v=None)  # a run ends without a step, so this v is the state's
        return LoopState(v, memory, last, improvement.rule, standing, progress, monitor)

    state = lax.while_loop(is_running, advance, _first_state(method, run, monitor, is_needed))
    return Result(_estimate(method, run, state), state.backup.future, state.monitor)


def _examine(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    backup: Backup,
    before: Progress,
) -> tuple[BellmanOperator, Backup, Standing]:
    """The standing, and the operator and the backup as the method is to see them."""
    bound = criterion.bound(operator, backup)
    standing, is_by_state = together(first_look(stopping, backup, bound, before))
    operator = operator.replace(is_by_state=is_by_state)

    def by_state(_: Any) -> tuple[Backup, Standing]:
        bound = criterion.bound(operator, backup)
        unsolved, errors, is_at_floor = resolve(operator, backup.with_gain(bound.gain))
        return unsolved, Standing(bound, errors, is_at_floor)

    unsolved, standing = changed_when(is_by_state, by_state, (backup, standing))
    if criterion.is_one_number:
        standing = standing._replace(errors=jax.tree.map(jnp.zeros_like, standing.errors))
    return operator, unsolved, standing


def _tidied(
    operator: BellmanOperator, last: Backup, rule: DecisionRule, v: Values, may_guess: Array
) -> Values:
    """A step's result, in the form that rounds least."""

    def by_state(_: Values) -> Values:
        return operator.without_level(last, v, may_guess & (operator.rewards(rule) == 0))

    return when(jnp.asarray(operator.is_by_state), by_state, operator.normalize(v, last))


def _first_state(method: Method, run: Run, monitor: Monitor, is_needed: Array) -> LoopState:
    """The first iterate, and zeros for what has not been learnt yet."""
    operator, zero = run.operator, jnp.zeros((), run.operator.R.dtype)
    v = Values(jnp.zeros(len(operator.R), zero.dtype) if run.w is None else run.w, zero)
    blank = placeholder(BellmanOperator.backup, operator, v, is_zero=run.starts_at_zero)
    bound = ErrorBound(*(zero for _ in ErrorBound._fields))
    state = LoopState(
        v=v,
        memory=method.first_memory(blank),
        backup=blank.replace(v=None),
        rule=_in_form_of(run.first_rule, blank.greedy.rule, operator),
        standing=Standing(bound, StateErrors(zero, zero), jnp.bool_(False)),
        progress=Progress.start(run.status, is_needed, zero),
        monitor=monitor,
    )
    return varying(state, run.status)


def _improve(
    method: Method, run: Run, backup: Backup, current: DecisionRule, is_first: Array
) -> Improvement:
    """The method's next rule, unless the first one was given."""
    operator, first = run.operator, run.first_rule
    incumbent = _in_form_of(current, backup.greedy.rule.replace(policy=run.incumbent), operator)
    rule, residual = method.improve(operator, backup, select(is_first, incumbent, current))
    improvement = Improvement(_in_form_of(current, rule, operator), residual)
    if first is None:
        return improvement
    first = _in_form_of(current, first, operator)
    return when(is_first & run.is_main, lambda _: operator.improvement(backup, first), improvement)


def _in_form_of(
    other: DecisionRule | None, rule: DecisionRule, operator: BellmanOperator
) -> DecisionRule:
    """The rule, with probabilities if the other has them, so that a loop can carry either."""
    if other is None or other.policy.ndim == 1:
        return rule
    return rule.replace(policy=as_probs(rule.policy, operator.R))


def _estimate(method: Method, run: Run, state: LoopState) -> Estimate:
    """What the last backup proves."""
    # Or XLA would store what this shares with the final q, which is slower than repeating it.
    operator = lax.optimization_barrier(run.operator)
    (bound, errors, _), progress = state.standing, state.progress
    backup, dtype = state.backup.replace(v=state.v), state.v.w.dtype

    # Near the solution, true ties differ by about the residual that is left.
    is_near = bound.expected <= default_tolerance(dtype) * bound.size
    slack = backup.rounding_error + jnp.where(is_near, bound.residual, 0)
    size = abs(state.v.w + operator.discount.level(bound.gain)) + abs(bound.gain)
    size = jnp.where(bound.is_wide, size, jnp.maximum(size, backup.w_norm))
    slack = jnp.where(run.stopping.has_tol, slack, jnp.minimum(slack, TIE * roundoff(dtype) * size))
    slack = jnp.maximum(slack, run.tie_slack)
    rule = operator.greedy(backup, method.incumbent(DecisionRule(run.incumbent), state.rule), slack)
    rule = rule.replace(policy=as_actions(rule.policy))

    # A greedy policy loses twice the bound at most, and the slack of its ties as much again.
    v, loss = Values(state.v.w, bound.gain), 4 * bound.proven
    count, status = progress.iterations, progress.status
    estimate = Estimate(
        v, rule, bound.proven, loss, bound.size, errors, bound.horizon, slack, count, status
    )
    if not method.is_textbook:
        return estimate
    # An iterate lags the estimate that is made from it by a level.
    lag = abs(operator.discount.level(bound.gain - state.v.gain)) * (1 + 4 * roundoff(dtype))
    as_it_is = estimate._replace(v=state.v, error_bound=bound.proven + lag)
    return select(run.stopping.wants_iterate | ~estimate.has_finished, as_it_is, estimate)
