"""The linear equation of one policy, in the form that its solvers share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.core.arrays import lookup, magnitude, sums
from jaxdp.core.calculus import transpose
from jaxdp.core.control import when
from jaxdp.core.rounding import roundoff
from jaxdp.core.tree import Tree, static
from jaxdp.equation.graph import stays_put
from jaxdp.equation.problem import Decision, Problem
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed

LAZINESS = 0.25  # the part of each average-reward sweep that stays put, against periodic chains


class System(Tree):
    """`x - gamma P x + pull * x[0] = b`, or its transpose, for the chain P of a policy.

    Near gamma 1 the common level of the values is the slowest thing to converge. If some state
    stays put, `scale` solves each state's self-loop in closed form, and `pull` is 0. Otherwise
    the term in `pull` takes the level out of x: `pull * x[0]` is the gain.

    Attributes:
        source: State s has the row of `source[s]`.
        moving: False where the row is `x / scale = b`: the state stays put, or stops.
        anchor: For a chain with several closed classes, each state's stand-in for state 0.
    """

    chain: Transitions
    source: Array | None
    moving: Array
    scale: Array
    gamma: Array
    pull: Array
    stops: Array | None = None
    anchor: Array | None = None
    is_average: bool = static(default=False)
    transposed: bool = static(default=False)

    @classmethod
    def of(cls, problem: Problem, decision: Decision, damping: Array | float = 0.0) -> "System":
        """The system of a decision. `damping` is a floor for 1 - gamma, against singular ones."""
        R, discount = problem.R, problem.discount
        chain: Transitions = Followed(problem.P, decision.policy)
        if not chain.is_dense:  # a dense chain is large, and is gathered where it is used
            chain = chain.compact()
        delta = jnp.maximum(discount.delta, damping)
        gamma = jnp.where(discount.delta < damping, 1 - delta, discount.gamma)
        if problem.is_average:
            scale = jnp.full(len(R), 1 - LAZINESS, R.dtype)
            return cls(chain, None, jnp.ones(len(R), bool), scale, gamma, gamma, is_average=True)

        leave = 1 - chain.stay(len(R))[:, 0].astype(R.dtype)
        if decision.source is not None:
            leave = jnp.where(decision.source == jnp.arange(len(R)), leave, 1)
        moving = leave > 2 * roundoff(R.dtype)
        diagonal = delta + jnp.where(moving, gamma * leave, 0)
        if decision.stops is not None:
            moving, diagonal = moving & ~decision.stops, jnp.where(decision.stops, 1, diagonal)
        floating = moving.all() & ~jnp.asarray(problem.is_total)
        scale = jnp.where(floating, 1, 1 / diagonal)
        return cls(
            chain,
            decision.source,
            moving,
            scale,
            gamma,
            jnp.where(floating, gamma, 0),
            decision.stops,
        )

    def compact(self) -> "System":
        """The same system, with its chain gathered."""
        return self.replace(chain=self.chain.compact())

    def with_rare_moves(self) -> "System":
        """The same system, in which a state that leaves too rarely for `1 - stay` to show moves."""

        def look(moving: Array) -> Array:
            leaves = ~stays_put(self.chain, len(moving))[:, 0]
            return moving | (leaves if self.stops is None else leaves & ~self.stops)

        return self.replace(moving=when(~self.moving.all(), look, self.moving))

    def narrow(self) -> "System":
        """A compact copy, in float32 where that is much faster."""
        chain, dtype = self.chain.compact().narrow()
        numbers = {name: getattr(self, name) for name in ("scale", "gamma", "pull")}
        return self.replace(
            chain=chain, **{k: x.astype(dtype or x.dtype) for k, x in numbers.items()}
        )

    @property
    def dtype(self) -> Any:
        """The precision of the system."""
        return self.scale.dtype

    def sweep(self, x: Array) -> Array:
        """G x, where the system is `x = G x + scale * b`; transposed, `x / scale` solves that."""
        return transpose(self._sweep, x)(x) if self.transposed else self._sweep(x)

    def _sweep(self, x: Array) -> Array:
        ahead = self.chain.expect(x)[:, 0]
        if self.source is not None:
            ahead = lookup(ahead, self.source)
        return jnp.where(
            self.moving, x + self.scale * (self.gamma * ahead - x - self.pull * self.anchored(x)), 0
        )

    def anchored(self, x: Array) -> Array:
        """`x[0]`, or each class's own."""
        return x[0] if self.anchor is None else lookup(x, self.anchor)

    def to_sweeps(self, b: Array) -> Array:
        """The constant term of the sweeps."""
        return b if self.transposed else self.scale * b

    def from_sweeps(self, x: Array) -> Array:
        """The solution, from the fixed point of the sweeps."""
        return self.scale * x if self.transposed else x

    def residual(self, x: Array, b: Array) -> Array:
        """`b` less the left side at x."""
        if self.transposed:
            z = x / self.scale
            return b - (z - self.sweep(z))
        return b - (x - self.sweep(x)) / self.scale

    def norm(self, x: Array) -> Array:
        """The norm in which the chain doesn't expand: the greatest value, or the total mass."""
        return sums(abs(x))[0] if self.transposed else magnitude(x)
