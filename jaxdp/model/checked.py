"""A model as solvers take it: audited, with its terminal states made to absorb."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.status import Check, status_of
from jaxdp.core.tree import Tree
from jaxdp.model.checks import model_checks
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Absorbing
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere


class Model(Tree):
    """One model and the outcome of its checks. `has_nan`: whether P has, if only where ignored."""

    stored: Transitions
    rewards: Array
    terminal: Array | None
    reward_error: Array | None
    status: Array
    has_nan: Array

    @classmethod
    def audited(
        cls, P: Transitions, R: Array, terminal: Array | None, reward_error: Array | None
    ) -> "Model":
        """Check the arrays; costs a pass over them."""
        scale, *outcome = _audit(*lax.stop_gradient((P, R, terminal)))
        return cls(P if scale is None else P.with_scale(scale), R, terminal, reward_error, *outcome)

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

    def ended(self, v: Array) -> Array:
        """Values, with 0 at the terminal states."""
        return v if self.terminal is None else jnp.where(self.terminal, 0, v)

    def ended_q(self, q: Array, value: Array | float = 0) -> Array:
        """Action values, with one value for every action that a terminal state allows."""
        if self.terminal is None:
            return q
        allowed = (self.rewards != -jnp.inf) | (self.R == 0)
        return jnp.where(self.terminal[:, None] & allowed, value, q)

    def checks(self) -> list[Check]:
        """The checks again, to find the words for a failure."""
        audit = jax.jit(lambda P: P.audit(len(self.rewards)))(self.stored)
        return model_checks(self.stored, self.rewards, self.terminal, audit)


def _opaque(tree: Any) -> Any:
    """Keeps XLA from computing, slowly and at compile time, on arrays that a caller closed over."""
    return jax.tree.map(lax.optimization_barrier, tree)


@jax.jit
def _audit(P: Transitions, R: Array, terminal: Array | None) -> tuple[Any, Array, Array]:
    P, R = _opaque((P, R))
    audit = P.audit(len(R))
    status = status_of(model_checks(P, R, terminal, audit))
    row_total = audit[0]
    # A row that is far from a distribution is an ignored one, and may hold anything.
    scale = jnp.where(abs(row_total - 1) < 0.5, 1 / row_total, 0) if P.is_dense else None
    return scale, *together((status, anywhere(~jnp.isfinite(row_total))))
