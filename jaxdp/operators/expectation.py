"""From the values of the next states to the value of a state-action pair."""

from jax import Array

from jaxdp.core.tree import Tree, static
from jaxdp.model.transitions import Transitions


class Expectation(Tree):
    """The mean. The bounds hold for any other that is monotone, and commutes with a constant.

    Attributes:
        is_normalized: Whether each row's total is 1 by construction, in the derivatives too.
    """

    is_normalized: bool = static(default=False)

    def __call__(self, P: Transitions, v: Array) -> Array:
        """E v[s'] for each pair, [S, A]."""
        return P.expect(v)

    def of_change(self, P: Transitions, v: Array) -> list[Array]:
        """E (v[s'] - v[s]), and the size of its terms, to which its rounding is relative."""
        return P.fold(lambda here, there: [there - here, abs(there - here)], v, "change")

    def gradient(self, P: Transitions, v: Array) -> Transitions:
        """The derivative in v, which is itself a distribution over next states."""
        return P
