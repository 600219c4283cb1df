"""From the values of the next states to the value of a state-action pair."""

from jax import Array

from jaxdp.core.tree import Tree
from jaxdp.model.transitions import Transitions


class Expectation(Tree):
    """The mean. The bounds hold for any other that is monotone, and commutes with a constant."""

    def __call__(self, P: Transitions, v: Array) -> Array:
        """E v[s'] for each pair, [S, A]."""
        return P.expect(v)

    def of_change(self, P: Transitions, v: Array) -> list[Array]:
        """E (v[s'] - v[s]), and the size of its terms, to which its rounding is relative."""
        return P.fold(lambda here, there: [there - here, abs(there - here)], v, "mean")

    def gradient(self, P: Transitions, v: Array) -> Transitions:
        """The derivative in v, which is itself a distribution over next states."""
        return P
