"""How long each step takes, and what it discounts by beside gamma."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.inputs import as_floats, is_on_host
from jaxdp.core.rounding import faint
from jaxdp.core.status import Check, Status
from jaxdp.core.tree import Tree, static
from jaxdp.model.moves import is_at_hand

TABLES = "discount", "duration", "rate", "lump"


class Timing(Tree):
    """Each table is `[S]` or `[S, A]`, or None.

    Attributes:
        rounding: In float32, what the discounts lost in being stored; and 1 if that is known, or 0.
        rate: In continuous time, that of leaving the state; `faint` for none. R is then per unit
            of time.
        lump: What a decision pays at once, in continuous time.
        is_tame: Whether no discount exceeded 1 and every duration was positive, when they were
            given. A solve then compiles less. It checks that this still holds.
        always_discounts: Likewise, whether every discount was below 1.
    """

    discount: Array | None = None
    rounding: tuple[Array, Array] | None = None
    duration: Array | None = None
    rate: Array | None = None
    lump: Array | None = None
    is_tame: bool = static(default=False)
    always_discounts: bool = static(default=False)

    def with_tables(self, R: Array, **given: Any) -> Self | None:
        """With these of the user's tables, for a model with this R. None if there are none."""
        tables = {name: getattr(self, name) for name in TABLES}
        tables |= {name: x for name, x in given.items() if x is not None}
        if tables["rate"] is not None and tables["duration"] is not None:
            raise ValueError("the rates set how long each step takes, so there is no duration=")
        if all(x is None for x in tables.values()):
            return None
        timing = self.replace(
            **{name: _as_table(x, name, R) for name, x in tables.items() if x is not None}
        )
        has_changed = any(x is not None for x in given.values())
        timing = timing._surveyed() if has_changed or not self.is_tame else timing
        if timing.discount is None or R.dtype != np.float32:
            return timing.replace(rounding=None)
        if given.get("discount") is None and self.rounding is not None:
            return timing
        return timing.replace(rounding=_rounding(tables["discount"], R))

    def _surveyed(self) -> Self:
        if not is_at_hand((self.discount, self.duration)):
            return self.replace(is_tame=False, always_discounts=False, _extremes=None)
        d, t = (np.asarray(1.0 if x is None else x) for x in (self.discount, self.duration))
        greatest, shortest = np.fmax.reduce(d, None, initial=0), np.fmin.reduce(t, None, initial=1)
        is_tame = bool(greatest <= 1 and shortest > 0)
        # Not a field: JAX drops it whenever it rebuilds the pytree, perhaps around other arrays.
        known = (float(greatest), float(shortest)) if is_tame and self.rate is None else None
        always = is_tame and bool(greatest < 1)
        return self.replace(is_tame=is_tame, always_discounts=always, _extremes=known)

    def most_discount(self, gamma: float) -> float:
        """A bound on every step's discount that takes no pass over the tables; or else inf."""
        if (known := vars(self).get("_extremes")) is None or not 0 <= gamma <= 1:
            return np.inf
        return known[0] * gamma ** known[1]

    def in_full(self, names: list[str], R: Array) -> Self:
        """The same timing with these tables, each shaped as R, to stack it with others."""

        def full(table: Array) -> Array:
            return jnp.broadcast_to(table.reshape(*R.shape[:-1], -1), R.shape)

        blanks = {name: float(name != "lump") for name in names if getattr(self, name) is None}
        timing = self.with_tables(R, **blanks)
        return jax.tree.map(lambda x: full(x) if x.ndim >= R.ndim - 1 else x, timing)

    @property
    def mean_duration(self) -> Array | None:
        """inf where a state is never left."""
        if self.rate is None:
            return self.duration
        return jnp.where(self.rate == faint(self.rate.dtype), jnp.inf, 1 / self.rate)

    def checks(self, used: Array) -> list[Check]:
        """The rules for the tables, in the pairs that are `used`."""

        def rule(name: str, table: Array) -> Check:
            wanted = (
                "finite; forbid an action with mask=" if name == "lump" else "finite, 0 or more"
            )

            def describe(*place: int) -> str:
                words = ", ".join(map("{} {}".format, ("state", "action"), place))
                found = f"{name}{list(place)} is {float(table[place]):.7g}"
                return f"{words}: {found}; it must be {wanted}"

            counts = used if table.ndim == 2 else used.any(1)
            return Check(Status.BAD_TIMING, counts & ~_is_fine(name, table), describe)

        return [rule(name, x) for name in TABLES if (x := getattr(self, name)) is not None]

    def column(self, name: str) -> Array | None:
        """A table as `[S, 1]` or `[S, A]`, with 1 for what only an ignored pair may hold."""
        if (table := getattr(self, name)) is None:
            return None
        return jnp.where(_is_fine(name, table), table, 1).reshape(len(table), -1)


def _is_fine(name: str, table: Array) -> Array:
    return jnp.isfinite(table) & ((table >= 0) | (name == "lump"))


def _fitted(table: Any, name: str, shape: tuple[int, ...], xp: Any) -> Any:
    """`[S]` or `[S, A]`, for every member of a batch. One number stands for all."""
    *batch, S, A = shape
    for own, form in (
        ((S, A), shape),
        ((S,), shape[:-1]),
        ((S, A), (S, A)),
        ((S,), (S,)),
        ((S,), ()),
    ):
        if table.shape == form:
            return table if form == (*batch, *own) else xp.broadcast_to(table, (*batch, *own))
    raise ValueError(f"{name} must have shape {shape[:-1]} or {shape}, not {table.shape}")


def _as_table(values: Any, name: str, R: Array) -> Array:
    return _fitted(as_floats(values, name).astype(R.dtype), name, R.shape, jnp)


def _rounding(discount: Any, R: Array) -> tuple[Array, Array]:
    """Near 1, rounding a discount changes the horizon. Given in double precision, it needn't."""
    is_known = is_on_host(discount) and np.asarray(discount).dtype != np.float32
    lost = np.zeros(jnp.shape(as_floats(discount, "discount")))
    if is_known:
        exact = np.asarray(discount, float)
        with np.errstate(all="ignore"):
            lost = np.nan_to_num(exact - exact.astype(np.float32), posinf=0, neginf=0)
    lost = np.array(_fitted(lost, "discount", R.shape, np), np.float32)
    return jax.device_put((lost, np.full(R.shape[:-2], is_known, np.float32)))
