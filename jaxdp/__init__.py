"""Exact dynamic programming for finite MDPs on JAX."""

from jaxdp import plot, problems
from jaxdp.analysis.simulation import Trajectory, simulate
from jaxdp.analysis.visits import occupancy, stationary
from jaxdp.core.status import ConvergenceError, Status
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.function import Grid, from_function
from jaxdp.model.mdp import MDP, stack
from jaxdp.model.sparse import Sparse
from jaxdp.solvers.finite import backward_induction
from jaxdp.solvers.infinite import (
    evaluate,
    policy_evaluation,
    policy_iteration,
    solve,
    solve_average,
    truncated_policy_iteration,
    value_iteration,
)
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.steps import bellman, greedy, q_values

__all__ = [
    "MDP",
    "ConvergenceError",
    "Exogenous",
    "Grid",
    "Solution",
    "Sparse",
    "Status",
    "Trajectory",
    "backward_induction",
    "bellman",
    "evaluate",
    "from_function",
    "greedy",
    "occupancy",
    "plot",
    "policy_evaluation",
    "policy_iteration",
    "problems",
    "q_values",
    "simulate",
    "solve",
    "solve_average",
    "stack",
    "stationary",
    "truncated_policy_iteration",
    "value_iteration",
]
