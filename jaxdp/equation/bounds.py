"""How far a guess can be from the solution, rounding included."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import select
from jaxdp.core.rounding import in_units, roundoff
from jaxdp.core.tree import Tree
from jaxdp.equation.detail import own_extremes
from jaxdp.equation.problem import Point, Problem

GUESSED_HORIZON = 1000.0  # stands for the length of an episode until the certificate measures it


class Enclosure(Tree):
    """The best estimate that one backup allows: the point's w, with this gain.

    Attributes:
        bound: Bounds the error of the values (for average reward, of the gain); may be inf.
        guess: What more iterations can bring down, to know when to stop; finite where the bound
            is not.
        spread: The residual that no choice of gain removes.
        size: The size of the answer.
        detail: The spread as `jaxdp.equation.detail` counts it.
    """

    gain: Array
    bound: Array
    guess: Array
    spread: Array
    size: Array
    detail: Array


def enclose(problem: Problem, point: Point) -> Enclosure:
    """The bound from a point's residuals."""
    if problem.is_average:
        return _average(problem, point)
    low, high = (
        (point.low, point.high) if problem.resolution is None else own_extremes(problem, point)
    )
    discounted = _discounted(problem, point, low, high)
    if problem.ending is None:
        return discounted
    total = _total(problem, problem.ending.cost, point, jnp.maximum(-low, high))
    return select(jnp.asarray(problem.is_total), total, discounted)


def _drift(problem: Problem, point: Point) -> Array:
    return problem.drift(jnp.maximum(-point.bottom, point.top))


def _discounted(problem: Problem, point: Point, low: Array, high: Array) -> Enclosure:
    """MacQueen: v* - v lies between the least and the greatest residual, over 1 - gamma."""
    # The midpoint, unless the noise of huge values would move the others by it.
    shift = jnp.clip(point.low / 2 + point.high / 2, jnp.minimum(low, high), jnp.maximum(low, high))
    gain, spread = point.gain + shift, jnp.maximum(point.high - shift, shift - point.low)
    level, discount = problem.level(gain), problem.discount
    size = jnp.maximum(jnp.abs(point.bottom + level), jnp.abs(point.top + level))
    per_step = spread + point.noise + discount.error * size
    margin = discount.delta - discount.error
    horizon = jnp.where(margin > 0, 1 / margin, jnp.inf)
    guess = jnp.where(margin > 0, per_step * horizon, jnp.inf) + 2 * roundoff(size.dtype) * size
    bound = guess + jnp.where(margin > 0, _drift(problem, point) * horizon, 0)
    return Enclosure(gain, bound, guess, spread, size, high / 2 - low / 2)


def _average(problem: Problem, point: Point) -> Enclosure:
    """Odoni: the gain lies between the least and the greatest entry of Tw - w."""
    gain, spread = point.gain + (point.low / 2 + point.high / 2), point.high / 2 - point.low / 2
    guess = spread + point.noise
    return Enclosure(gain, guess + _drift(problem, point), guess, spread, abs(gain), spread)


def _total(problem: Problem, cost: Array, point: Point, detail: Array) -> Enclosure:
    """If every step costs c, an episode from a state worth v lasts at most |v| / c steps."""
    spread, size = jnp.maximum(-point.low, point.high), jnp.maximum(-point.bottom, point.top)
    per_step = spread + point.noise
    worst = per_step + _drift(problem, point)
    known, horizon = cost > 4 * worst, size / (cost - 2 * worst) + 2
    bound = jnp.where(known, worst * horizon, jnp.inf)
    guess = per_step * jnp.where(known, horizon, GUESSED_HORIZON)
    return Enclosure(point.gain, bound, guess, spread, size, detail)


def advantages(problem: Problem, w: Array, gain: Array) -> tuple[Array, Array]:
    """`q - w - gain` for each pair, and a bound on each one's error.

    Computed from the differences w[s'] - w[s], so that the error is small wherever the values are
    level, however large they are.
    """
    R, discount = problem.R, problem.discount
    rise, swing = problem.P.fold(lambda here, there: [there - here, abs(there - here)], w, "mean")
    drain = (discount.delta * w)[:, None]
    roundoffs = (
        3 * (jnp.minimum(abs(R), jnp.finfo(R.dtype).max / 8) + abs(gain) + abs(drain))
        + (problem.P.error + 4) * swing
    )
    if problem.reward_error is not None:
        roundoffs += problem.reward_error
    size = abs(w + problem.level(gain))[:, None] + swing
    error = in_units(roundoffs) + discount.error * size
    allowed = R != -jnp.inf
    advantage = R - gain - drain + discount.gamma * rise
    return jnp.where(allowed, advantage, R), jnp.where(allowed, error, 0)
