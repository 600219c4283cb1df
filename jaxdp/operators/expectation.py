"""From the values of the next states to the value of a state-action pair."""

from typing import ClassVar, Self

import jax
from jax import Array

from jaxdp.core.tree import Tree, static
from jaxdp.model.folds import normalised
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.operators.discount import Discount
from jaxdp.xla.arrays import contract, lookup


class Expectation(Tree):
    """The mean. The bounds hold for any other that is monotone, and commutes with a constant.

    Attributes:
        is_normalized: Whether each row's total is 1 by construction, in the derivatives too.
        keeps_support: Whether it is known to reach no next state that P doesn't.
    """

    is_normalized: bool = static(default=False)
    keeps_support: bool = static(default=True)

    is_linear: ClassVar[bool] = True
    """If not, it is a `Risky`, whose worst case may differ from P."""

    def __call__(self, P: Transitions, v: Array) -> Array:
        """The future of each pair: E v[s'], [S, A]."""
        return P.expect(v)

    def discounted(self, future: Array, discount: Discount) -> Array:
        """What such a future is worth now."""
        return discount(future)

    def of_state(self, P: Transitions, state: Array, actions: Array, v: Array) -> Array:
        """The future of one state's actions."""
        successors, p = jax.vmap(P.row, (None, 0))(state, actions)
        return contract("ak,ak->a", normalised(p), lookup(v, successors))

    def of_change(self, P: Transitions, v: Array) -> list[Array]:
        """The future of v[s'] - v[s], and the size of its terms, for its rounding."""
        return P.fold(lambda here, there: [there - here, abs(there - here)], v, "change")

    @property
    def vanishes_at_zero(self) -> bool:
        """Whether values of 0 have a future of 0."""
        return True

    @property
    def is_averse(self) -> Array | bool:
        """Whether it works against the policy."""
        return False

    def is_sure(self) -> Array | bool:
        """The pairs whose outcomes count as paying alike, and none of whose moves can be barred."""
        return True

    def error(self, P: Transitions) -> float:
        """That of a future, in roundoffs of the size of v."""
        return P.error

    def sizes(self, v: Array, policy: Array) -> Array | None:
        """Given that of each value, the size of any terms that a policy's chain doesn't show."""
        return None

    def fixed(self) -> Self:
        """The same, for where no derivative is taken."""
        return self

    def follow(self, policy: Array, weights: Array) -> Self:
        """That of a policy's operator, in whose chain the actions have these weights."""
        return self

    def chain(self, P: Transitions, v: Array, policy: Array) -> Transitions:
        """A policy's chain: the derivative of its future in v."""
        chain = Followed(P, policy)
        return chain if chain.is_dense else chain.compact()  # a dense one is gathered where used

    def of_error(self, P: Transitions, v: Array, is_frozen: Array) -> tuple[Self, Array | float]:
        """That of the equation for v's error, and the future that an error of 0 has there."""
        return self, 0.0

    def ready_for_errors(self) -> Self:
        """The same, in the form that `of_error` gives, so that one loop can take both."""
        return self
