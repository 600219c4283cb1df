"""Discounts and durations that differ between pairs. Each table is `[S, A]`, or `[S, 1]`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import faint, mean_error, roundoff
from jaxdp.model.folds import normalised
from jaxdp.operators.discount import Discount
from jaxdp.xla.arrays import pick
from jaxdp.xla.calculus import with_derivative_of
from jaxdp.xla.reductions import extremes, sums

COMPUTED = 8.0  # roundoffs of a power or a ratio of rates, and of what it was computed from
INSTANT_STEPS = 16  # for each that takes time, that the bound on a gain allows for at first


class Tabled(Discount):
    """What the two kinds share."""

    tables: ClassVar[tuple[str, ...]]
    is_even: ClassVar[bool] = False

    def _mapped(self, function: Callable[[Array], Array]) -> Self:
        return self.replace(**jax.tree.map(function, {x: getattr(self, x) for x in self.tables}))

    def rows(self, index: Any) -> Self:
        return self._mapped(lambda table: table[index])

    def under(self, policy: Array) -> Self:
        if policy.ndim == 1 or getattr(self, self.tables[0]).shape[1] == 1:
            return self._mapped(lambda table: pick(table, policy))
        mixed = self._mapped(lambda table: sums(normalised(policy) * table)[0])
        return mixed.replace(roundoffs=self.roundoffs + mean_error(policy.shape[1]))


class VaryingDiscount(Tabled, kw_only=True):
    """`gamma` is a table. A level loses more in some steps than in others.

    `delta` is 1 over a bound on the discounted number of steps of any policy, or 0 if none is
    known. `is_one` then holds, and the solve is that of total reward.

    Attributes:
        leaks, uncertainty: The tables of 1 - gamma, to full precision, and of its error. Without
            them, 1 - gamma is taken as it rounds, and `error` stands for every pair's.
        least_leak, greatest_leak: Among the pairs that are used; the second in size.
    """

    leaks: Array | None
    uncertainty: Array | None
    least_leak: Array
    greatest_leak: Array
    tables: ClassVar[tuple[str, ...]] = "gamma", "leaks", "uncertainty"

    @classmethod
    def of(cls, gamma: Array, leaks: Array, errors: Array, used: Array, ends: Any) -> Self:
        """From the tables. The states that are `ends` stay put for 0, so any discount would do."""
        counted = lax.stop_gradient(
            [jnp.where(used, *x) for x in ((leaks, 1), (abs(leaks), 0), (errors, 0))]
        )
        least, _, _, greatest, _, error = extremes(*map(jnp.ravel, counted))
        if ends is not None:  # to total reward they are free loops; else they add no time
            gamma = jnp.where(ends[:, None], (least == 0).astype(gamma.dtype), gamma)
            leaks = jnp.where(ends[:, None], (least != 0).astype(gamma.dtype), leaks)
            errors = jnp.where(ends[:, None], 0, errors)
        return cls(
            gamma,
            jnp.maximum(least, 0),
            error,
            roundoffs=COMPUTED,
            leaks=leaks,
            uncertainty=lax.stop_gradient(errors) if gamma.dtype == jnp.float32 else None,
            least_leak=least,
            greatest_leak=greatest,
        )

    def rough(self) -> Self:
        """With one table to compute and to read, which is enough over a moderate horizon."""
        error = self.error + COMPUTED * roundoff(self.gamma.dtype)
        return self.replace(leaks=None, uncertainty=None, error=error)

    @property
    def leak(self) -> Array:
        return 1 - self.gamma if self.leaks is None else self.leaks

    @property
    def errors(self) -> Array:
        return self.error if self.uncertainty is None else self.uncertainty

    @property
    def exits(self) -> Array:
        return self.leak > 0

    @property
    def grows(self) -> Array:
        return self.least_leak < 0

    def charge(self, gain: Array) -> Array:
        return self.leak * self.level(gain)

    def greatest_charge(self, gain: Array) -> Array:
        return self.greatest_leak * abs(self.level(gain))

    def damped(self, damping: Array | float) -> Self:
        loss = self.gamma * jnp.where(self.is_one, damping, 0)
        return self.replace(gamma=self.gamma - loss, leaks=self.leak + loss)

    def under(self, policy: Array) -> Self:
        if policy.ndim == 1 or self.gamma.shape[1] == 1:
            return super().under(policy)
        mixed = Tabled.under(self._nudged(), policy)
        return mixed.replace(leaks=with_derivative_of(mixed.leak, -mixed.gamma))

    def tilted(self, policy: Array) -> Array:
        if policy.ndim == 1 or self.gamma.shape[1] == 1:
            return policy
        weights = normalised(policy) * self._nudged().gamma
        (total,) = sums(weights)
        return weights / jnp.where(total > 0, total, 1)[:, None]

    def _nudged(self) -> Self:
        """With no discount of 0, at which a mixture would have no chain to differentiate."""
        nudge = jnp.where(self.gamma == 0, faint(self.gamma.dtype), 0).astype(self.gamma.dtype)
        return self.replace(gamma=self.gamma + nudge)


class Durations(Tabled, kw_only=True):
    """No discount, and steps that take different times: semi-Markov average reward.

    Time is counted in a `unit` so short that any policy averages at least one for each step. A
    bound on the residuals then bounds the gain, as it does when steps are the time.
    """

    durations: Array
    longest: Array
    unit: Array
    tables: ClassVar[tuple[str, ...]] = ("durations",)

    @classmethod
    def of(cls, durations: Array, used: Array) -> Self:
        """From the table. A pair that isn't used is given the shortest time."""
        fixed, zero = lax.stop_gradient(durations), jnp.zeros((), durations.dtype)
        shortest, _, least, _, _, longest = extremes(
            jnp.where(used & (fixed > 0), fixed, jnp.inf).ravel(),
            jnp.where(used, fixed, 1).ravel(),
            jnp.where(used, fixed, 0).ravel(),
        )
        shortest = jnp.where(shortest < jnp.inf, shortest, 1)
        unit = jnp.where(least > 0, shortest, shortest / INSTANT_STEPS)
        return cls(
            zero + 1,
            zero,
            zero,
            roundoffs=COMPUTED,
            durations=jnp.where(used, durations, shortest) / unit,
            longest=jnp.maximum(longest, shortest) / unit,
            unit=unit,
        )

    def charge(self, gain: Array) -> Array:
        return self.durations * gain

    def greatest_charge(self, gain: Array) -> Array:
        return self.longest * abs(gain)

    def per_time(self, gain: Array) -> Array:
        return gain / self.unit
