"""A model as solvers take it: audited, with its terminal states made to absorb."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.status import Check, status_of
from jaxdp.core.tree import Tree, static
from jaxdp.model.checks import (
    reward_checks,
    row_checks,
    terminal_value_checks,
    underflow_checks,
    used_pairs,
)
from jaxdp.model.listing import Listing
from jaxdp.model.order import Order
from jaxdp.model.sparse import Searchable
from jaxdp.model.timing import Timing
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Absorbing
from jaxdp.xla.calculus import with_derivative_of
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere


class Model(Tree):
    """One model and the outcome of its checks.

    Solvers hold terminal states at 0, and pay what they are worth on the way in.

    Attributes:
        terminal_value: 0 in the states that aren't terminal.
        order: That of a sparse P, kept apart from it so that no loop carries it.
        is_normalized: Whether P was made by dividing counts or rates by their totals.
        has_nan: Whether P has, if only where it is ignored.
        payoff: The expected terminal value after each pair, and its error in roundoffs.
    """

    stored: Transitions
    rewards: Array
    terminal: Array | None
    reward_error: Array | None
    terminal_value: Array | None
    order: Order | None
    timing: Timing | None
    dead_ends: bool = static()
    is_normalized: bool = static()
    status: Array = None  # type: ignore[assignment]
    has_nan: Array | None = None
    payoff: tuple[Array, Array] | None = None

    def audited(self) -> Self:
        """The model with the fields that take a pass over P."""
        scale, status, has_nan = _audit(lax.stop_gradient(self))
        P = self.stored if scale is None else self.stored.with_scale(scale)
        model = self.replace(stored=P, status=status, has_nan=has_nan)
        return model.ending(self.terminal, self.terminal_value)

    def ending(self, terminal: Array | None, worth: Array | None) -> Self:
        """The model with these terminal states, which include its own, and their values."""
        payoff = None if worth is None else _payoff(self.stored, worth)
        return self.replace(terminal=terminal, terminal_value=worth, payoff=payoff)

    def listing(self) -> Listing | None:
        """The entries of P in order, if it has one."""
        if self.order is None or not isinstance(self.stored, Searchable):
            return None
        order, P = _opaque((self.order, lax.stop_gradient(self.stored)))
        successors, p = (
            jnp.concatenate(list(map(jnp.ravel, x))) for x in zip(*P.stored(), strict=True)
        )
        return Listing.of(order, successors, p, self.terminal)

    @property
    def P(self) -> Transitions:
        """The transitions, in which terminal states loop."""
        P = _opaque(self.stored)
        return P if self.terminal is None else Absorbing(P, self.terminal)

    @property
    def R(self) -> Array:
        """The rewards. A terminal state keeps one action, for 0, so it earns no entropy."""
        if self.terminal is None:
            return self.rewards
        first = jnp.argmax(self.rewards != -jnp.inf, axis=1)
        idle = jnp.where(jnp.arange(self.rewards.shape[1])[None] == first[:, None], 0, -jnp.inf)
        return jnp.where(self.terminal[:, None], idle.astype(self.rewards.dtype), self.rewards)

    def rewards_at(self, gamma: Array) -> tuple[Array, Array | None]:
        """R with the discounted terminal values that each pair leads to, and its error."""
        if self.payoff is None:
            return self.R, self.reward_error
        assert self.terminal is not None
        used = (self.rewards != -jnp.inf) & ~self.terminal[:, None]
        payoff, error = (jnp.where(used, x, 0) for x in self.payoff)
        error = error if self.reward_error is None else error + self.reward_error
        return self.R + gamma * payoff, error

    @property
    def idle(self) -> Array | None:
        """The states in which no action is taken: the terminal ones, and dead ends."""
        if not self.dead_ends:
            return self.terminal
        stuck = (self.rewards == -jnp.inf).all(1)
        return stuck if self.terminal is None else stuck | self.terminal

    def stopped(self) -> Self:
        """The model in which a dead end is one more terminal state."""
        return self.replace(terminal=self.idle, dead_ends=False)

    def ended(self, v: Array) -> Array:
        """Values, with 0 at the terminal states."""
        return v if self.terminal is None else jnp.where(self.terminal, 0, v)

    def with_terminal_values(self, v: Array) -> Array:
        """Values as users see them, from those that hold terminal states at 0."""
        if self.terminal is None or self.terminal_value is None:
            return v
        return jnp.where(self.terminal, self.terminal_value, v)

    def ended_q(self, q: Array, v: Array | None = None) -> Array:
        """Action values, in which each that a terminal state allows is worth what the state is."""
        if self.terminal is None:
            return q
        v = self.with_terminal_values(jnp.zeros_like(q[:, 0])) if v is None else v
        allowed = (self.rewards != -jnp.inf) | (self.R == 0)
        return jnp.where(self.terminal[:, None] & allowed, v[:, None], q)

    def checks(self, audit: list[Array] | None = None) -> list[Check]:
        """The rules for a model, given `stored.audit()` if that is at hand."""
        P, R, x = self.stored, self.rewards, self.terminal_value
        audit = audit or jax.jit(lambda P: P.audit(len(R)))(P)
        rules = reward_checks(R, self.terminal, self.dead_ends)
        if self.timing:  # first, since bad rates also make a bad P
            rules += self.timing.checks(used_pairs(R, self.terminal))
        rules += row_checks(P, R, self.terminal, audit)
        return rules + (underflow_checks(R) if x is None else terminal_value_checks(x))


def _opaque(tree: Any) -> Any:
    """Keeps XLA from computing, slowly and at compile time, on arrays that a caller closed over."""
    return jax.tree.map(lax.optimization_barrier, tree)


@jax.jit
def _audit(model: Model) -> tuple[Any, Array, Array]:
    P, R = _opaque((model.stored, model.rewards))
    audit = P.audit(len(R))
    status = status_of(model.replace(stored=P, rewards=R).checks(audit))
    row_total = audit[0]
    # A row that is far from a distribution is an ignored one, and may hold anything.
    scale = jnp.where(abs(row_total - 1) < 0.5, 1 / row_total, 0) if P.is_dense else None
    return scale, *together((status, anywhere(~jnp.isfinite(row_total))))


@jax.jit
def _payoff(P: Transitions, x: Array) -> tuple[Array, Array]:
    P, x = _opaque((P, with_derivative_of(jnp.where(jnp.isfinite(x), x, 0), x)))
    # A dense row may be summed term by term; and the payoff may cancel the reward that it joins.
    roundoffs = P.error + 5 + (jnp.count_nonzero(x).astype(x.dtype) / 2 if P.is_dense else 0)
    return P.expect(x), lax.stop_gradient(roundoffs * P.expect(abs(x)))
