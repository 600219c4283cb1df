"""What solvers ask of a measure of risk."""

import dataclasses
from typing import Any, ClassVar

import jax
from jax import Array

from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import Tree

Rule = tuple[Array, str]


class Measure(Tree):
    """A number that stands for one pair's outcomes z, which have the probabilities p.

    A subclass lists its parameters as fields, and defines `__call__`. Each parameter is a number,
    `[S]` or `[S, A]`, and the methods see only the pair's own. The error bounds hold if the measure
    never falls when an outcome rises, and rises by c when all do.

    Attributes:
        optimistic: Whether to take the measure of -z, and negate it: the best case for the worst.
        anywhere: Whether mass may move to any state. A sparse row then lists the worst one too.
        is_by_outcome: Whether the parameters are instead shaped like the stored probabilities.
        is_by_state: Whether outcomes with the same next state and reward must be listed as one.
        fears_the_worst: Whether, if it `is_averse`, the worst possible outcome always has weight.
        keeps_outcomes: Whether every outcome that is possible keeps some weight.
        searches: Whether it runs a loop, and so does best on a few rows at a time.
    """

    optimistic = False
    anywhere = False
    is_by_outcome: ClassVar[bool] = False
    is_by_state: ClassVar[bool] = False
    fears_the_worst: ClassVar[bool] = False
    keeps_outcomes: ClassVar[bool] = False
    searches: ClassVar[bool] = False

    def __call__(self, z: Array, p: Array) -> Array:
        """The measure. z is finite, even where p is 0; p sums to 1."""
        raise NotImplementedError

    def weights(self, z: Array, p: Array) -> Array:
        """The gradient in z, which is a distribution: the worst case."""
        return jax.grad(self)(z, p)

    def support(self, p: Array) -> Array:
        """The outcomes that may be given weight."""
        return (p > 0) | self.anywhere

    def rules(self) -> list[Rule]:
        """What must hold, and words for where it doesn't, in which `{name}` is a parameter."""
        return []

    @property
    def is_averse(self) -> Array | bool:
        """Whether the measure is no more than the mean."""
        return not self.optimistic

    def error(self, outcomes: int) -> float:
        """The measure's rounding, in roundoffs of the greatest outcome in size."""
        return 2 * mean_error(outcomes) + 4

    def parameters(self) -> dict[str, Any]:
        """The fields that hold numbers."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {x.name: getattr(self, x.name) for x in fields if not x.metadata.get("static")}
