"""What the loop asks of a method. A method proposes iterates, and never declares success."""

from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import Tree
from jaxdp.equation.problem import Point, Problem


class Method(Tree):
    """A rule for the next iterate."""

    overshoot: ClassVar[float] = 1.0
    """The part of the default tolerance to aim for."""

    is_textbook: ClassVar[bool] = True
    """Whether users may look for a particular iterate."""

    only_sweeps: ClassVar[bool] = False
    """Whether the method can run on a total-reward model as it is, loops and all."""

    ties: ClassVar[Literal["any", "first", "current"]] = "any"
    """Which of several best actions the next step evaluates."""

    def first_gain(self, problem: Problem, cold: Point) -> Array:
        """The gain to start from, given the backup of zero."""
        return jnp.zeros_like(cold.gain)

    def first_memory(self, problem: Problem, point: Point) -> Any:
        """What the method carries from one step to the next."""
        return ()

    def step(
        self, problem: Problem, point: Point, memory: Any, enough: Array
    ) -> tuple[Array, Array, Any]:
        """The next w, gain and memory. A residual of `enough` would end the run."""
        raise NotImplementedError
