"""Exact dynamic programming for finite MDPs on JAX."""

from jaxdp import plot, problems, risk
from jaxdp.analysis.occupancy import occupancy
from jaxdp.analysis.simulation import simulate
from jaxdp.analysis.stationary import stationary
from jaxdp.analysis.trajectory import Trajectory
from jaxdp.analysis.worst_case import worst_case
from jaxdp.constrained.solution import ConstrainedSolution
from jaxdp.constrained.solve import solve_constrained
from jaxdp.core.status import ConvergenceError, Status
from jaxdp.devices import split_batch, split_states
from jaxdp.driver.solution import Solution
from jaxdp.io.arrays import from_arrays
from jaxdp.io.environments import from_gymnasium
from jaxdp.io.exploration import explore
from jaxdp.io.files import read_csv
from jaxdp.io.labels import labels, to_frame
from jaxdp.io.pairs import from_pairs, from_quantecon
from jaxdp.io.rates import from_rates
from jaxdp.io.samples import from_samples
from jaxdp.io.tables import from_table
from jaxdp.model.batches import stack
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.function import Grid, from_function
from jaxdp.model.lottery import lottery
from jaxdp.model.mdp import MDP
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
from jaxdp.solvers.reach import reach
from jaxdp.solvers.steps import bellman, greedy, q_values

__version__ = "0.1.0"
__all__ = [
    "MDP",
    "ConstrainedSolution",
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
    "explore",
    "from_arrays",
    "from_function",
    "from_gymnasium",
    "from_pairs",
    "from_quantecon",
    "from_rates",
    "from_samples",
    "from_table",
    "greedy",
    "labels",
    "lottery",
    "occupancy",
    "plot",
    "policy_evaluation",
    "policy_iteration",
    "problems",
    "q_values",
    "reach",
    "read_csv",
    "risk",
    "simulate",
    "solve",
    "solve_average",
    "solve_constrained",
    "split_batch",
    "split_states",
    "stack",
    "stationary",
    "to_frame",
    "truncated_policy_iteration",
    "value_iteration",
    "worst_case",
]
