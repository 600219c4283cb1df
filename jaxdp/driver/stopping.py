"""When a run of the loop ends, and why.

With a `tol`, it ends when the bound is within that. By default it goes on until the bound is small
beside the smallest value and leaves no action in doubt, or else until only rounding is left.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import default_tolerance, least_size
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.core.tree import Tree, static
from jaxdp.criteria.criterion import GUESSED_HORIZON, Criterion, ErrorBound
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement
from jaxdp.operators.by_state import StateErrors
from jaxdp.xla.control import select, true_unless_batched, when

LEAST_TARGET = 1 / 4  # of the bound on rounding, which is about what rounding really leaves
USUAL_LEAD = 1e-3  # of the values; over the number of states, about the least lead of an action
PROGRESS = 0.999  # an iteration is idle unless it brings the least residual down to this share
PATIENCE = 64  # idle iterations, beyond the 2 S that news may need to cross a model and return
EARLY = 8  # up to this iteration, every slow one is diagnosed; then only the powers of two
RUNAWAY = 4  # so is any in which the values grow by this factor, before rounding hides why
FIRST_PASSES, PASSES_PER_ITERATION = 256, 8  # of a diagnosis, which must not outweigh the solve


class Progress(NamedTuple):
    """How a run is doing. One that ends with status 0 has done what it can; it may yet fail.

    Attributes:
        idle: The iterations since `least_residual` last fell.
        is_at_floor: Whether the residual is down to the `rounding_error`.
        has_ties: Whether the bound, once small, was found to leave an action in doubt.
        is_by_state: Whether the run has turned to the small values; see `by_state.py`.
    """

    iterations: Array
    least_residual: Array
    idle: Array
    rounding_error: Array
    is_at_floor: Array
    has_ties: Array
    is_by_state: Array
    is_running: Array
    status: Array

    @classmethod
    def start(cls, status: Array, is_running: Array, like: Array) -> "Progress":
        """Before the first backup."""
        unknown, zero, no = jnp.full_like(like, jnp.inf), jnp.int32(0), jnp.bool_(False)
        return cls(zero, unknown, zero, unknown, no, no, no, is_running, status)

    def with_step_counted(self) -> "Progress":
        """After the step that a running method takes."""
        return self._replace(iterations=self.iterations + self.is_running.astype(jnp.int32))


class Standing(NamedTuple):
    """What one backup shows: a bound for all states, and their errors one by one."""

    bound: ErrorBound
    errors: StateErrors
    is_at_floor: Array


class StoppingRule(Tree):
    """What the caller asked of a run.

    Attributes:
        tol: The bound to reach, if it `has_tol`.
        wants_iterate: Whether the answer is the iterate itself, not an estimate made from it.
        watched_iterations: For this many, too, only the iterate itself can end the run.
        most_rounding: With more rounding error than this, a run is in vain, once it has had the
            time to prove that there is no answer. If it is finite there is another resort, so the
            run is also in vain once news could have crossed a square grid.
        aim: The part of the default tolerance to go for.
    """

    tol: Array
    has_tol: Array
    max_iterations: Array
    wants_iterate: Array
    watched_iterations: Array
    most_rounding: Array
    aim: float = static()

    def tolerance(self, size: Array) -> Array:
        """The bound to reach, for an answer of this size."""
        default = default_tolerance(size.dtype) * jnp.maximum(size, least_size(size.dtype))
        return jnp.where(self.has_tol, self.tol, default)

    def target(self, bound: ErrorBound, progress: Progress, states: int) -> Array:
        """The bound at which to stop short of rounding."""
        aim = min(self.aim * default_tolerance(bound.size.dtype), USUAL_LEAD / states)
        goes_on = self.wants_iterate | progress.has_ties | (bound.horizon == jnp.inf)
        return jnp.where(self.has_tol, self.tol, jnp.where(goes_on, 0, aim * bound.least_size))

    def target_residual(self, backup: Backup, bound: ErrorBound, progress: Progress) -> Array:
        """The residual that would end the run, unless rounding does first; inf if it has ended."""
        error, target = backup.rounding_error, self.target(bound, progress, len(backup.best))
        with_rounding = (bound.residual + error) * (target / bound.expected)
        target = jnp.fmax(with_rounding - error, LEAST_TARGET * error)
        target = jnp.where(progress.is_by_state, LEAST_TARGET * error, target)
        return jnp.where(progress.is_running, target, jnp.inf)

    def lag(self, backup: Backup, bound: ErrorBound, progress: Progress) -> Array:
        """The gain by which the iterate lags the estimate, for as long as the iterate counts."""
        return jnp.where(self.is_watched(progress), abs(bound.gain - backup.v.gain), 0)

    def is_watched(self, progress: Progress) -> Array:
        """Whether the iterate itself counts."""
        return self.wants_iterate | (progress.iterations < self.watched_iterations)


def first_look(
    rule: StoppingRule, backup: Backup, bound: ErrorBound, before: Progress
) -> tuple[Standing, Array]:
    """The standing in the maximum norm, and whether to look at the states one by one."""
    is_at_floor = bound.residual + rule.lag(backup, bound, before) <= backup.rounding_error
    is_enough = rule.has_tol | (
        bound.expected <= default_tolerance(bound.size.dtype) * bound.least_size
    )
    unknown = jnp.where(bound.is_wide & ~is_enough, jnp.inf, 0).astype(bound.size.dtype)
    # Sweeps of a periodic chain may circle just above the floor.
    is_circling = (before.idle > EARLY) & (bound.expected <= rule.tolerance(bound.size))
    is_last = is_at_floor | is_circling | (before.iterations >= rule.max_iterations)
    is_by_state = before.is_by_state | (is_last & bound.is_wide & ~rule.has_tol)
    return Standing(bound, StateErrors(unknown, unknown), is_at_floor), is_by_state


def judge(
    rule: StoppingRule,
    criterion: Criterion,
    operator: BellmanOperator,
    backup: Backup,
    improvement: Improvement,
    standing: Standing,
    before: Progress,
) -> Progress:
    """The progress after one more backup."""
    (bound, errors, is_at_floor), is_by_state = standing, jnp.asarray(operator.is_by_state)
    count, states, tolerance = before.iterations, len(backup.best), rule.tolerance(bound.size)

    # Is it done?
    lag = operator.discount.level(rule.lag(backup, bound, before))
    expected, proven = bound.expected + lag, bound.proven + lag
    horizon = jnp.where(bound.horizon < jnp.inf, bound.horizon, GUESSED_HORIZON)
    is_even = errors.over(horizon) <= default_tolerance(lag.dtype)
    is_spent = is_at_floor & (before.is_at_floor | (is_even & (expected <= tolerance)))
    if not operator.expectation.is_linear:  # a measure may round more than the floor allows for
        is_spent |= is_by_state & is_even & (before.idle > EARLY)
    has_arrived = (expected <= rule.target(bound, before, states)) & ~is_by_state
    has_ties = when(
        has_arrived & ~is_spent & ~rule.has_tol & before.is_running,
        lambda _: operator.has_ties(backup, 2 * bound.expected),
        before.has_ties,
    )
    has_arrived &= ~has_ties
    is_done, is_capped = has_arrived | is_spent, count >= rule.max_iterations

    # Is it getting anywhere?
    residual = jnp.where(is_by_state, backup.residual_norm, bound.residual)
    has_progressed = residual < PROGRESS * before.least_residual
    idle = jnp.where(has_progressed, 0, before.idle + 1)
    is_stalled = ~is_done & ~rule.is_watched(before) & (idle > 2 * states + PATIENCE)
    is_in_vain = (backup.rounding_error > rule.most_rounding) & (count > 2 * EARLY)
    is_in_vain |= (rule.most_rounding < jnp.inf) & (idle > math.isqrt(states) + PATIENCE)

    # If not, is there an answer at all?
    is_suspect = _is_slow(residual, backup.rounding_error, before) | (is_spent & (idle > 0))
    is_suspect &= before.is_running & ~rule.is_watched(before) & ~has_arrived
    passes = FIRST_PASSES + PASSES_PER_ITERATION * count

    status = first_failure(
        before.status,
        status_if(~jnp.isfinite(bound.residual + bound.size), Status.OVERFLOW),
        criterion.diagnose(operator, backup, improvement, is_suspect, passes),
        # With a measure of risk there is no other resort, and what was reached must do.
        status_if(
            is_in_vain, Status.PRECISION if operator.expectation.is_linear else Status.STALLED
        ),
        status_if(is_stalled, Status.STALLED),
        status_if(is_capped & ~is_done & ~(is_even & (proven <= tolerance)), Status.MAX_ITERATIONS),
    )
    after = Progress(
        iterations=count,
        least_residual=jnp.where(has_progressed, residual, before.least_residual),
        idle=idle,
        rounding_error=backup.rounding_error,
        is_at_floor=is_at_floor,
        has_ties=has_ties,
        is_by_state=is_by_state,
        is_running=~is_done & ~is_capped & (status == 0),
        status=status,
    )
    # A member of a batch that has ended gets the same backup again, and keeps its verdict.
    return select(true_unless_batched(before.is_running), after, before)


def _is_slow(residual: Array, rounding_error: Array, before: Progress) -> Array:
    """Whether a diagnosis is due: now and then while the residual fails to halve."""
    count = before.iterations
    is_due = (count <= EARLY) | (count & (count - 1) == 0)
    is_runaway = (count > EARLY) & (rounding_error > RUNAWAY * before.rounding_error)
    return (is_due & (residual > before.least_residual / 2)) | is_runaway
