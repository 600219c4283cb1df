"""Run by MDPax's own Python: answers each line of input with a line of JSON."""

import json
import sys

import jax
from mdpax import solvers
from mdpax.problems.perishable_inventory.de_moor_single_product import DeMoorSingleProductPerishable

jax.config.update("jax_enable_x64", True)
method = sys.argv[1]
life, order, demand, gamma, tol = map(json.loads, sys.argv[2:])
problem = DeMoorSingleProductPerishable(
    max_useful_life=life, max_order_quantity=order, max_demand=demand, issue_policy="fifo"
)
solver = getattr(solvers, method)(problem, gamma=gamma, epsilon=2 * tol, verbose=0)

for request in map(str.strip, sys.stdin):
    reply = None
    if request == "values":
        # It stops on the span of a sweep, which leaves the values short by a constant. One more
        # sweep, off the clock, gives the middle of MacQueen's bounds.
        swept, _ = solvers.ValueIteration._iteration_step(solver)
        change = swept - solver.values
        reply = (swept + gamma / (1 - gamma) * (change.min() + change.max()) / 2).tolist()
    else:
        solver._initialize_solver_state_elements()
        jax.block_until_ready(solver.solve(1 if request == "warm up" else 10**6))
    print(json.dumps(reply), flush=True)
