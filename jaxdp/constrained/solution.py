"""What `solve_constrained` returns."""

from typing import Self

from jax import Array

from jaxdp.core.status import Status
from jaxdp.core.tree import Tree
from jaxdp.driver.solution import raise_failures

ADVICE = {
    Status.MAX_ITERATIONS: "max_iterations was reached; raise it, or pass a larger tol",
    Status.UNBOUNDED: "a policy can gain without end, in reward or at some price on the costs, "
    "though the budgets might stop it; use gamma < 1, or give that loop a chance of ending",
}


class ConstrainedSolution(Tree):
    """A randomised policy, what it earns and costs, and how far to trust it. NaN after a failure.

    Attributes:
        value: The policy's expected discounted reward from the start.
        probs: The policy, `[S, A]`. Where it never goes, it is the best at the multipliers' prices.
        costs: Its expected discounted costs, shaped as the budgets.
        multipliers: What one more unit of each budget would add to the value.
        error_bound: Bounds the distance from `value` to the optimum, by the duality gap.
        status: A `Status`; 0 is success, and `INFEASIBLE` means that the budgets can't be met.
        iterations: How many unconstrained solves it took.
    """

    value: Array
    probs: Array
    costs: Array
    multipliers: Array
    error_bound: Array
    status: Array
    iterations: Array

    @property
    def converged(self) -> Array:
        """Whether the value and the costs are within the tolerance."""
        return self.status == 0

    def check(self) -> Self:
        """Return the solution, or raise `ConvergenceError`, listing the members that failed."""
        raise_failures(self, lambda reason: ADVICE.get(reason, reason.advice_in(self.value.dtype)))
        return self
