"""The linear equation of one policy, in the form that its solvers share."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import Horizon, roundoff
from jaxdp.core.tree import Tree, static
from jaxdp.graph.reachability import stays_put
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import lookup
from jaxdp.xla.calculus import transpose
from jaxdp.xla.control import when
from jaxdp.xla.reductions import anywhere, best, extremes, magnitude, rough_sums

LAZINESS = 0.25  # the part of each relative sweep that stays put, against periodic chains
BUCKETS = 16  # of a sum by class, which would lose digits if it went term by term


class LinearSystem(Tree):
    """`x - gamma P x + deflation * x[0] = b`, or its transpose, for the chain P of a policy.

    Near gamma 1 the common level of the values is the slowest thing to converge. If some state
    stays put, `scale` solves each state's self-loop in closed form, as Jacobi's method does, and
    `deflation` is 0. Otherwise deflation takes the level out of x: `deflation * x[0]` is the gain.

    Attributes:
        gamma: A number, or one for each state. Then only `deflated` takes the level out.
        delta: 1 - gamma, to full precision.
        moving: False where the row is `x / scale = b`: the state stays put, or stops.
        stops: The states whose row is `x = b`.
        anchor: State 0 or a stand-in; for a chain with several closed classes, one for each state.
        charges: The multiple of the gain that each state's row has, if those differ.
        is_relative: Whether gamma is 1 and nothing stops, so that x holds relative values.
        is_from_base: Whether elimination is to give those as 0 at its base, without the gain.
    """

    chain: Transitions
    gamma: Array
    delta: Array
    deflation: Array
    scale: Array
    moving: Array
    stops: Array | None = None
    anchor: Array | None = None
    charges: Array | None = None
    is_relative: bool = static(default=False)
    transposed: bool = static(default=False)
    is_from_base: bool = static(default=False)
    may_deflate: bool = static(default=True)
    horizon: Horizon = static(default=Horizon.LONG)

    @classmethod
    def absolute(
        cls,
        chain: Transitions,
        states: int,
        gamma: Array,
        delta: Array,
        stops: Array | None,
        may_deflate: Array,
    ) -> Self:
        """The system of a chain that is discounted or stops."""
        leave = 1 - chain.stay(states)[:, 0].astype(gamma.dtype)
        moving = leave > 2 * roundoff(gamma.dtype)
        diagonal = delta + jnp.where(moving, gamma * leave, 0)
        if stops is not None:
            moving, diagonal = moving & ~stops, jnp.where(stops, 1, diagonal)
        if gamma.ndim:
            zero = jnp.zeros((), gamma.dtype)
            return cls(chain, gamma, delta, zero, 1 / diagonal, moving, stops, may_deflate=False)
        deflates = may_deflate & ~anywhere(~moving)
        scale = jnp.where(deflates, 1, 1 / diagonal)
        return cls(chain, gamma, delta, jnp.where(deflates, gamma, 0), scale, moving, stops)

    @classmethod
    def relative(cls, chain: Transitions, states: int, gamma: Array, delta: Array) -> Self:
        """The system of a gain and a bias."""
        scale = jnp.full(states, 1 - LAZINESS, gamma.dtype)
        return cls(chain, gamma, delta, gamma, scale, jnp.ones(states, bool), is_relative=True)

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return len(self.scale)

    @property
    def dtype(self) -> Any:
        """The precision of the system."""
        return self.scale.dtype

    @property
    def column(self) -> Array:
        """What each row multiplies its anchor's x by."""
        return self.deflation if self.charges is None else self.deflation * self.charges

    @property
    def least_delta(self) -> Array:
        """1 over a bound on the discounted steps, or 0."""
        return jnp.maximum(extremes(self.delta)[0], 0) if self.delta.ndim else self.delta

    @property
    def stopping(self) -> Array:
        """`stops`, as an array even if there are none."""
        return jnp.zeros_like(self.moving) if self.stops is None else self.stops

    def compact(self) -> Self:
        """The same system, with its chain gathered."""
        return self.replace(chain=self.chain.compact())

    def deflated(self, charges: Array, is_wanted: Array) -> Self:
        """Deflation for a gamma that varies. `charges` are in proportion to delta.

        Sweeps then converge as fast as they do with one gamma if the anchor's charge is the usual
        one, but unlike those they may also diverge.
        """
        usual = rough_sums(charges)[0] / self.size
        anchor = best(-abs(charges - usual)[None])[1][0]
        deflates = is_wanted & ~anywhere(~self.moving) & (usual > 0)
        deflation = (1 - self.delta[anchor]) / jnp.maximum(usual, charges[anchor])
        deflates &= (deflation > 0) & (charges[anchor] > 0)
        return self.replace(
            deflation=jnp.where(deflates, deflation, 0),
            scale=jnp.where(deflates, 1, self.scale),
            anchor=anchor,
            charges=charges,
        )

    def undeflated(self) -> Self:
        """The same chain, for elimination, which then has no deflation to compile."""
        return self.replace(deflation=jnp.zeros_like(self.deflation), may_deflate=False)

    def with_rare_moves(self) -> Self:
        """The same system, in which a state that leaves too rarely for `1 - stay` to show moves."""

        def look(moving: Array) -> Array:
            return moving | (~stays_put(self.chain, self.size)[:, 0] & ~self.stopping)

        return self.replace(moving=when(anywhere(~self.moving), look, self.moving))

    def narrow(self) -> Self:
        """A compact copy, in float32 where that is much faster."""
        chain, dtype = self.chain.compact().narrow()
        numbers = {name: getattr(self, name) for name in ("scale", "gamma", "deflation", "charges")}
        return self.replace(
            chain=chain, **jax.tree.map(lambda x: x.astype(dtype or x.dtype), numbers)
        )

    def sweep(self, x: Array) -> Array:
        """G x, where the system is `x = G x + scale * b`; transposed, `x / scale` solves that."""
        return transpose(self._sweep, x)(x) if self.transposed else self._sweep(x)

    def _sweep(self, x: Array) -> Array:
        ahead = self.gamma * self.chain.expect(x)[:, 0]
        change = ahead - x - self.column * self.anchored(x)
        return jnp.where(self.moving, x + self.scale * change, 0)

    def anchored(self, x: Array) -> Array:
        """`x[0]`, or each class's own."""
        return x[:1] if self.anchor is None else lookup(x, jnp.atleast_1d(self.anchor))

    @property
    def is_anchor(self) -> Array:
        """Which states are."""
        states = jnp.arange(self.size, dtype=jnp.int32)
        return self.anchored(states) == states

    def class_total(self, x: Array) -> Array:
        """The sum of x over the states that share each one's anchor."""
        if self.anchor is None or self.anchor.ndim == 0:
            return x.sum()
        totals = jax.ops.segment_sum(x, self.anchor, len(x), bucket_size=-(-len(x) // BUCKETS))
        return lookup(totals, self.anchor)

    def gain(self, x: Array) -> Array:
        """The gain that deflation took out of a solution. Those of several classes stay in it."""
        is_one_class = self.anchor is None or self.anchor.ndim == 0
        return self.deflation * self.anchored(x)[0] if is_one_class else jnp.zeros_like(x[0])

    def to_sweeps(self, b: Array) -> Array:
        """The constant term of the sweeps."""
        return b if self.transposed else self.scale * b

    def from_sweeps(self, x: Array) -> Array:
        """The solution, from the fixed point of the sweeps."""
        return self.scale * x if self.transposed else x

    def residual(self, x: Array, b: Array) -> Array:
        """`b` less the left side at x. Taken from differences, it is blind to no rare move."""

        def change(x: Array) -> Array:
            return jnp.where(self.moving, self.chain.expect_change(x)[:, 0], 0)

        def own(x: Array) -> Array:
            kept = jnp.where(self.stopping, x, self.delta * x)
            return kept + jnp.where(self.moving, self.column * self.anchored(x), 0)

        if not self.transposed:
            return b - own(x) + self.gamma * change(x)
        # Flows add up to 0. What they seem to lack is lost where many of them are summed: at a hub.
        flows, weights = transpose(change, x), jnp.square(x / magnitude(x))
        if self.gamma.ndim:  # gamma * x would round away more than a long horizon can bear
            is_long = self.delta < 0.5
            flow = flows(jnp.where(is_long, 1, self.gamma) * x)
            flow -= flows(jnp.where(is_long, self.delta, 0) * x)
        else:
            flow = flows(x)
        flow -= jnp.where(weights > 0, flow.sum() * weights / weights.sum(), 0)
        return b - transpose(own, x)(x) + (flow if self.gamma.ndim else self.gamma * flow)

    def terms(self, x: Array, b: Array) -> Array:
        """About the size of the terms of each residual, to which its rounding is relative."""
        size = abs(x)
        flow = self.chain.push(size[:, None]) if self.transposed else self.chain.expect(size)[:, 0]
        return abs(b) + jnp.maximum(size, flow) + jnp.finfo(x.dtype).tiny / roundoff(x.dtype)

    def norm(self, x: Array) -> Array:
        """The norm in which the chain doesn't expand: the greatest value, or the total mass."""
        return rough_sums(abs(x))[0] if self.transposed else magnitude(x)
