"""What is asked of the solvers of a policy's system, and what they give."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.linear.system import LinearSystem

LEAST_KRYLOV_BUDGET = 32  # with fewer products to spend, BiCGSTAB is not worth starting
MOST_BUDGET = 1 << 16  # so that a hopeless solve comes back, and the run can be judged


class Request(NamedTuple):
    """What is asked of a solve.

    Attributes:
        target: The norm of the residual to reach; inf asks for nothing.
        budget: The most products with the chain to spend.
        may_overshoot: If not, the result of BiCGSTAB counts only if it reaches the target.
    """

    target: Array
    budget: Array
    may_overshoot: Array | bool = True


class Experience(NamedTuple):
    """What earlier systems of the same run have taught.

    Attributes:
        krylov_budget: BiCGSTAB is tried only with this budget or more.
        has_krylov_failed: Whether it has just been in vain; sweeps then get a turn.
        prefers_direct: Whether to skip iteration, given the budget for a direct solve.
        has_direct_failed: Whether the last one did; iteration then gets the whole budget.
    """

    krylov_budget: Array
    has_krylov_failed: Array
    prefers_direct: Array
    has_direct_failed: Array

    @classmethod
    def none(cls) -> "Experience":
        """Before the first system."""
        return cls(jnp.int32(LEAST_KRYLOV_BUDGET), *[jnp.bool_(False)] * 3)

    def put_off_krylov(self, budget: Array) -> "Experience":
        """The same, with BiCGSTAB put off until it has this budget."""
        return self._replace(krylov_budget=jnp.maximum(self.krylov_budget, budget))


class Correction(NamedTuple):
    """An approximate solution. Sweeps never pass the exact one, but BiCGSTAB `may_overshoot`."""

    x: Array
    residual_norm: Array
    may_overshoot: Array
    experience: Experience


class DirectSolver:
    """A solver whose cost is known beforehand, however the chain mixes. `choice.py` lists them."""

    def cost(self, system: LinearSystem) -> int | None:
        """What a solve costs, in sweeps; None if this solver doesn't take the system."""
        raise NotImplementedError

    def workspace(self, system: LinearSystem) -> int:
        """The bytes that a solve needs."""
        raise NotImplementedError

    def solve(self, system: LinearSystem, b: Array) -> Array:
        """The solution, well enough for a step. Not finite if the solver fails."""
        raise NotImplementedError

    def suits_steps(self, system: LinearSystem) -> bool:
        """Whether it is worth compiling for the steps of a method."""
        return True

    def may_fail(self, system: LinearSystem) -> bool:
        """Whether it is likely to, for a system that isn't singular."""
        return False
