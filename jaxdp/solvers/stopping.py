"""When a run ends, and why."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import when
from jaxdp.core.rounding import default_tolerance
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.core.tree import Tree, static
from jaxdp.equation.bounds import Enclosure
from jaxdp.equation.diagnosis import diagnose
from jaxdp.equation.problem import Point, Problem
from jaxdp.solvers import progress
from jaxdp.solvers.method import Method


class Limits(Tree):
    """What the caller asked of a run.

    Attributes:
        tol: The bound to reach; negative for the default.
        watch: Before this iteration only the iterate itself counts, not an estimate made from it.
        least_size: An answer smaller than this counts as this large. Values that should be 0
            may only ever get nearer to it.
        resumed: Whether the start is where an earlier run stalled.
    """

    tol: Array
    max_iterations: Array
    watch: Array
    least_size: Array | float = 0.0
    trace: int = static(default=0)
    progress: bool = static(default=False)
    resumed: bool = static(default=False)

    def tolerance(self, size: Array) -> Array:
        """The bound to reach, for an answer of this size."""
        size = jnp.maximum(size, self.least_size)
        return jnp.where(self.tol < 0, default_tolerance(size.dtype) * size, self.tol)

    def aim(self, size: Array, method: Method) -> Array:
        """The bound that the method goes for, which by default may be less."""
        return self.tolerance(size) * jnp.where(self.tol < 0, method.overshoot, 1)

    def finest(self, problem: Problem) -> Array:
        """The residual to reach in the states with ordinary values."""
        return jnp.where(
            self.tol < 0, jnp.inf if problem.resolution is None else problem.resolution, jnp.inf
        )


class Standing(NamedTuple):
    """How a run is doing. One that ends with status 0 has done what it can; it may yet fail.

    Attributes:
        record: The least spread so far.
        idle: The iterations since that was set.
        flat: Whether the residual is down to rounding.
    """

    iterations: Array
    record: Array
    idle: Array
    noise: Array
    flat: Array
    running: Array
    status: Array

    @classmethod
    def before_start(cls, status: Array, like: Array, flat: bool) -> "Standing":
        """The standing from which the first point is judged."""
        record, zero = jnp.full_like(like, jnp.inf), jnp.int32(0)
        return cls(zero - 1, record, zero, record, jnp.bool_(flat), jnp.bool_(False), status)


def judge(
    problem: Problem,
    method: Method,
    limits: Limits,
    point: Point,
    enclosure: Enclosure,
    before: Standing,
) -> Standing:
    """The standing after one more point."""
    count, spread = before.iterations + 1, enclosure.spread

    watched = count < limits.watch
    lag = jnp.where(watched & method.is_textbook, abs(enclosure.gain - point.gain), 0)
    guess, tolerance = enclosure.guess + problem.level(lag), limits.tolerance(enclosure.size)
    arrived = guess <= limits.aim(enclosure.size, method)
    flat = spread + lag <= point.noise
    stalled = flat & (before.flat | (guess <= tolerance))
    measure = jnp.where(arrived | flat, jnp.clip(enclosure.detail, 0, spread), spread)
    progressed = measure < 0.999 * before.record
    idle = jnp.where(progressed, 0, before.idle + 1)
    # News needs up to S steps to cross a model. After that, the certificate's solver takes over.
    done = arrived | stalled | (~watched & (idle > 2 * len(point.w) + 64))
    capped = count >= limits.max_iterations
    polishing = (enclosure.detail > limits.finest(problem)) & (idle < 8) & ~capped

    hopeless = jnp.int32(0)
    if problem.ending is not None or problem.is_average:
        if problem.is_average:  # look early: the values may grow so fast that rounding hides why
            due = (spread > before.record / 2) & ((count <= 8) | _is_power_of_two(count))
            due |= (count > 8) & (point.noise > 4 * before.noise)
        else:
            due = (idle >= 2) & _is_power_of_two(idle)
        due = (due | (stalled & (idle > 0))) & ~watched & ~arrived & (problem.discount.delta == 0)
        hopeless = when(due, lambda _: diagnose(problem, point, due, 256 + 8 * count), hopeless)

    status = first_failure(
        before.status,
        status_if(~jnp.isfinite(spread + enclosure.size), Status.OVERFLOW),
        hopeless,
        status_if(~done & capped, Status.MAX_ITERATIONS),
    )
    running = (~done | polishing) & (status == 0)
    if limits.progress:
        progress.show(count, guess, tolerance, running)
    return Standing(
        count,
        jnp.where(progressed, measure, before.record),
        idle,
        point.noise,
        flat,
        running,
        status,
    )


def _is_power_of_two(n: Array) -> Array:
    return n & (n - 1) == 0
