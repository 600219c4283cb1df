"""What the solvers without subtraction share: each inverts I - gamma P, and this does the rest."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import LENIENCY, USUAL_ROUNDING, default_tolerance, roundoff, underflow
from jaxdp.linear.solver import DirectSolver
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import until_stable, varying
from jaxdp.xla.reductions import anywhere

LEAST_DELTA = 4  # roundoffs; with less, the level would drown the rest of a step in rounding
SEARCH_DELTA = 2.0**-50  # a leak that makes any chain end, and hardly changes where it lingers


class Inverse(NamedTuple):
    """`b -> (I - gamma P)^-1 b`, and its transpose. The row of a state that stops is `x = b`."""

    solve: Callable[[Array], Array]
    solve_transposed: Callable[[Array], Array]


class Elimination(DirectSolver):
    """A solver whose result is accurate in every state, relative to the solution for |b|."""

    def invert(self, system: LinearSystem, stops: Array, delta: Array) -> Inverse:
        """The inverse for the system's chain and gamma, with these stops and this leak."""
        raise NotImplementedError

    def depth(self, system: LinearSystem) -> int:
        """How many steps of elimination follow one another. Rounding adds up along them."""
        raise NotImplementedError

    def solve(self, system: LinearSystem, b: Array) -> Array:
        if system.transposed and not system.may_deflate:
            return self.solve_exactly(system, b)
        if system.is_relative or system.transposed:
            return self._by_bases(system, b, is_checked=False)
        # Sherman and Morrison's formula puts the deflation back. A step can spare what that loses.
        is_deflated, least = system.deflation > 0, LEAST_DELTA * roundoff(b.dtype)
        delta = jnp.where(is_deflated & (abs(system.delta) < least), least, system.delta)
        x = self.invert(system, system.stopping, delta).solve(b)
        own_delta, column = (
            system.anchored(jnp.broadcast_to(y, b.shape)) for y in (delta, system.column)
        )
        level = system.anchored(x) * (own_delta / (own_delta + column))
        return jnp.where(is_deflated, (x - system.anchored(x)) + level, x)

    def solve_exactly(self, system: LinearSystem, b: Array) -> Array:
        """The solution; NaN if it hangs on underflow, or on the rounding of b."""
        if system.may_deflate:
            return self._by_bases(system, b, is_checked=True)
        inverse = self.invert(system, system.stopping, system.delta)
        return inverse.solve_transposed(b) if system.transposed else inverse.solve(b)

    def _by_bases(self, system: LinearSystem, b: Array, is_checked: bool) -> Array:
        """With deflation, the solution is built from cycles between visits to a base state.

        Only a base that is often visited keeps those short, so a first pass looks for one.
        """
        is_deflated = system.deflation > 0
        deflated = is_deflated & ~system.stopping

        def attempt(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
            _, bases, is_search = state
            # Even the second pass has a leak, or a part that is never entered could overflow.
            least = jnp.where(
                is_search, SEARCH_DELTA, jnp.where(is_deflated, underflow(b.dtype), 0)
            )
            delta = jnp.maximum(system.delta, least.astype(b.dtype))
            inverse = self.invert(system, system.stopping | bases, delta)
            leaving = system.gamma * system.chain.push(bases.astype(b.dtype)[:, None])
            start = jnp.where(is_search, jnp.where(system.is_anchor, delta, 0), leaving)
            visits = inverse.solve_transposed(start)

            cycle = jnp.where(bases, 1, jnp.where(deflated, visits, 0))
            shares = jnp.where(deflated, cycle / system.class_total(cycle), 0)
            cycles = Cycles(system, inverse, deflated, bases, shares)
            x, is_sound = cycles.solve_transposed(b) if system.transposed else cycles.solve(b)
            x = jnp.where(is_sound | (not is_checked), x, jnp.nan)
            return (x, deflated & _modes(system, visits), jnp.bool_(False)), is_search

        start = varying((b, jnp.zeros(len(b), bool), is_deflated), (system, b))
        return until_stable(attempt, start, jnp.bool_(True))[0]


def _modes(system: LinearSystem, visits: Array) -> Array:
    """The most visited state of each class."""
    states = jnp.arange(len(visits), dtype=jnp.int32)
    anchor = system.anchor
    if anchor is None or anchor.ndim == 0:
        return states == jnp.argmax(visits).astype(jnp.int32)

    def class_max(x: Array) -> Array:
        return lookup(x.at[anchor].max(x), anchor)

    return states == class_max(jnp.where(visits == class_max(visits), states, -1))


class Cycles(NamedTuple):
    """A chain cut at its `bases`, where `inverse` stops. `shares` are those of a cycle's time.

    Each solve also says whether its result is sound. Without deflation there are no bases.
    """

    system: LinearSystem
    inverse: Inverse
    deflated: Array
    bases: Array
    shares: Array

    def solve(self, b: Array) -> tuple[Array, Array]:
        """The gain is the mean of b over a cycle. The rest is what b exceeds it by on the way."""
        system, inverse, deflated, bases, shares = self
        gain = jnp.where(deflated, system.class_total(shares * b), 0)
        excess = inverse.solve(jnp.where(bases, 0, b - gain))
        at_anchor = system.anchored(excess)
        level = (gain + system.delta * at_anchor) / (system.delta + system.deflation)
        if system.is_from_base:  # whoever asks for this bounds its error
            return excess, jnp.bool_(True)
        x = jnp.where(deflated, (excess - at_anchor) + level, excess)
        return x, self._outweighs(x, inverse.solve(jnp.where(bases, 0, abs(b) + abs(gain))))

    def solve_transposed(self, b: Array) -> tuple[Array, Array]:
        """The visits on the way to the base. What remains of the total is spent in cycles."""
        system, inverse, deflated, bases, shares = self
        is_anchor = deflated & system.is_anchor
        total = system.class_total(b) / (system.delta + system.deflation)
        # The anchor's own b holds the deflation, and may be far larger than what is left of it.
        balance = system.delta * total - system.class_total(jnp.where(is_anchor, 0, b))
        b = jnp.where(is_anchor, balance, b)
        visits = jnp.where(bases, 0, inverse.solve_transposed(b))
        x = jnp.where(deflated, visits + shares * (total - system.class_total(visits)), visits)

        # Flow that has underflowed is no loss, unless it would have stayed for as long.
        stay, faint = (
            inverse.solve((~bases).astype(b.dtype)),
            underflow(b.dtype) / roundoff(b.dtype),
        )
        may_be_lost = anywhere((x != 0) & (abs(x) < faint * system.norm(x)))
        is_lost = may_be_lost & anywhere(~(stay * faint < 1))
        return x, ~is_lost & self._outweighs(x, jnp.where(b == 0, 0, b * stay))

    def _outweighs(self, x: Array, terms: Array) -> Array:
        """Whether x is large beside the rounding of terms that may have cancelled in it."""
        rounding = USUAL_ROUNDING * roundoff(x.dtype) * self.system.norm(terms)
        return rounding <= LENIENCY * default_tolerance(x.dtype) * self.system.norm(x)
