"""When a run of the loop ends, and why."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import default_tolerance
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.core.tree import Tree, static
from jaxdp.criteria.criterion import Criterion, ErrorBound
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement
from jaxdp.xla.control import select, true_unless_batched

LEAST_TARGET = 1 / 4  # of the bound on rounding, which is about what rounding really leaves
PROGRESS = 0.999  # an iteration is idle unless it brings the least residual down to this share
PATIENCE = 64  # idle iterations, beyond the 2 S that news may need to cross a model and return
POLISHING_PATIENCE = 8  # idle iterations, once only the states beside huge values are unfinished
EARLY = 8  # up to this iteration, every slow one is diagnosed; then only the powers of two
RUNAWAY = 4  # so is any in which the values grow by this factor, before rounding hides why
FIRST_PASSES, PASSES_PER_ITERATION = 256, 8  # of a diagnosis, which must not outweigh the solve


class StoppingRule(Tree):
    """What the caller asked of a run.

    Attributes:
        tol: The bound to reach, if it `has_tol`.
        least_size: An answer smaller than this counts as this large. Values that should be 0
            may only ever get nearer to it.
        wants_iterate: Whether the answer is the iterate itself, not an estimate made from it.
        watched_iterations: For this many, too, only the iterate itself can end the run.
        aim: The part of the default tolerance to go for.
    """

    tol: Array
    has_tol: Array
    max_iterations: Array
    least_size: Array
    wants_iterate: Array
    watched_iterations: Array
    aim: float = static()

    def tolerance(self, size: Array) -> Array:
        """The bound to reach, for an answer of this size."""
        default = default_tolerance(size.dtype) * jnp.maximum(size, self.least_size)
        return jnp.where(self.has_tol, self.tol, default)

    def target(self, size: Array) -> Array:
        """The bound to go for. One who wants the iterate gets all the iterations asked for."""
        default = jnp.where(self.wants_iterate, 0, self.aim * self.tolerance(size))
        return jnp.where(self.has_tol, self.tol, default)

    def resolution(self, operator: BellmanOperator) -> Array | float:
        """The residual to reach in the states with ordinary values."""
        if operator.resolution is None:
            return jnp.inf
        return jnp.where(self.has_tol, jnp.inf, operator.resolution)

    def target_residual(
        self, operator: BellmanOperator, backup: Backup, bound: ErrorBound, is_running: Array
    ) -> Array:
        """The residual that would end the run, unless rounding does first; inf if it has ended."""
        error = backup.rounding_error
        with_rounding = (bound.residual + error) * (self.target(bound.size) / bound.expected)
        target = jnp.fmax(with_rounding - error, LEAST_TARGET * error)
        return jnp.where(is_running, jnp.minimum(target, self.resolution(operator)), jnp.inf)


class Progress(NamedTuple):
    """How a run is doing. One that ends with status 0 has done what it can; it may yet fail.

    Attributes:
        idle: The iterations since `least_residual` last fell.
        is_at_floor: Whether the residual is down to the `rounding_error`.
    """

    iterations: Array
    least_residual: Array
    idle: Array
    rounding_error: Array
    is_at_floor: Array
    is_running: Array
    status: Array

    @classmethod
    def start(cls, status: Array, is_running: Array, like: Array) -> "Progress":
        """Before the first backup."""
        unknown, zero = jnp.full_like(like, jnp.inf), jnp.int32(0)
        return cls(zero, unknown, zero, unknown, jnp.bool_(False), is_running, status)

    def with_step_counted(self) -> "Progress":
        """After the step that a running method takes."""
        return self._replace(iterations=self.iterations + self.is_running.astype(jnp.int32))


def judge(
    rule: StoppingRule,
    criterion: Criterion,
    operator: BellmanOperator,
    backup: Backup,
    improvement: Improvement,
    bound: ErrorBound,
    before: Progress,
) -> Progress:
    """The progress after one more backup."""
    count, error, tolerance = before.iterations, backup.rounding_error, rule.tolerance(bound.size)

    # Is it done? While the iterate itself counts, so does the gain by which it lags the estimate.
    is_watched = rule.wants_iterate | (count < rule.watched_iterations)
    lag = jnp.where(is_watched, abs(bound.gain - backup.v.gain), 0)
    expected, proven = (x + operator.discount.level(lag) for x in (bound.expected, bound.proven))
    has_arrived = expected <= rule.target(bound.size)
    is_at_floor = bound.residual + lag <= error
    is_spent = is_at_floor & (before.is_at_floor | (expected <= tolerance))
    is_done, is_capped = has_arrived | is_spent, count >= rule.max_iterations

    # Is it getting anywhere? Once the huge values are right, only the others are of interest.
    resolved = jnp.clip(bound.resolved_residual, 0, bound.residual)
    residual = jnp.where(has_arrived | is_at_floor, resolved, bound.residual)
    has_progressed = residual < PROGRESS * before.least_residual
    idle = jnp.where(has_progressed, 0, before.idle + 1)
    is_stalled = ~is_done & ~is_watched & (idle > 2 * len(backup.v.w) + PATIENCE)
    is_unresolved = bound.resolved_residual > rule.resolution(operator)
    is_polishing = is_unresolved & (idle < POLISHING_PATIENCE)

    # If not, is there an answer at all?
    is_suspect = _is_slow(bound, error, before) | (is_spent & (idle > 0))
    is_suspect &= before.is_running & ~is_watched & ~has_arrived
    passes = FIRST_PASSES + PASSES_PER_ITERATION * count

    status = first_failure(
        before.status,
        status_if(~jnp.isfinite(bound.residual + bound.size), Status.OVERFLOW),
        criterion.diagnose(operator, backup, improvement, is_suspect, passes),
        status_if(is_stalled, Status.STALLED),
        status_if(is_capped & ~is_done & ~(proven <= tolerance), Status.MAX_ITERATIONS),
    )
    is_running = (~is_done | is_polishing) & ~is_capped & (status == 0)
    least = jnp.where(has_progressed, residual, before.least_residual)
    after = Progress(count, least, idle, error, is_at_floor, is_running, status)
    # A member of a batch that has ended gets the same backup again, and keeps its verdict.
    return select(true_unless_batched(before.is_running), after, before)


def _is_slow(bound: ErrorBound, rounding_error: Array, before: Progress) -> Array:
    """Whether a diagnosis is due: now and then while the residual fails to halve."""
    count = before.iterations
    is_due = (count <= EARLY) | (count & (count - 1) == 0)
    is_runaway = (count > EARLY) & (rounding_error > RUNAWAY * before.rounding_error)
    return (is_due & (bound.residual > before.least_residual / 2)) | is_runaway
