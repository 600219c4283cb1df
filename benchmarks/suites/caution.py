"""Robust solves beside the plain one, and solves within budgets beside linear programming."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize
import scipy.sparse

import jaxdp
from benchmarks import families
from benchmarks.harness import Case, Job, Peer, blocking
from benchmarks.suites.targets import SOLVE, TIMES, case
from jaxdp import risk

MEASURES = risk.L1(0.2), risk.Linf(0.05), risk.CVaR(0.5), risk.Entropic(1.0), risk.KL(0.1)
BINDING = 0.9  # each budget is this share of what a policy costs on average


def robust(measure, name, build):
    def prepare(model, tol):
        call = blocking(jaxdp.solve, model.mdp(), model.gamma, tol=tol, risk=measure)
        return Job(call, lambda solution: solution.v)

    def right(model, guess, tol):
        """A textbook method from our answer. The tests have the independent oracles."""
        return jaxdp.value_iteration(model.mdp(), model.gamma, tol=tol, risk=measure, v0=guess).v

    plain = case("plain", build, *SOLVE)
    name = f"{type(measure).__name__}, {name}"
    return case(name, build, prepare, right, target=4, cost=TIMES, baseline=plain)


class Budgeted(NamedTuple):
    """Models with two costs, and a uniform start. Leading axes are a batch."""

    successors: Any
    probabilities: Any
    R: Any
    costs: Any
    budgets: Any
    gamma: float


def budgeted(rng, size, *, family, members=None, **sizes):
    def one(size):
        model = family(rng, size, **sizes)
        costs, share = rng.random((2, *model.R.shape)), BINDING / 2 / (1 - model.gamma)
        return *model[:3], costs, np.full(2, share), model.gamma

    if members is None:
        return Budgeted(*one(size))
    *arrays, gammas = zip(*(one(1) for _ in range(families.scaled(members, size))), strict=True)
    return Budgeted(*map(np.array, arrays), gammas[0])


def within_budgets(task, tol):
    S, is_batch = task.R.shape[-2], task.R.ndim > 2

    def solve(mdp, costs, budgets):
        return jaxdp.solve_constrained(mdp, task.gamma, costs, budgets, np.full(S, 1 / S), tol=tol)

    mdp = jaxdp.MDP(jaxdp.Sparse(task.successors, task.probabilities), task.R)
    function = jax.jit(jax.vmap(solve)) if is_batch else solve
    call = blocking(function, mdp, *jax.device_put((task.costs, task.budgets)))
    return Job(call, lambda solution: np.nan_to_num(solution.value, nan=-np.inf))


def programmes(task):
    """The arguments of `linprog` for each member."""
    members = zip(*task[:-1], strict=True) if task.R.ndim > 2 else [task[:-1]]
    for successors, p, R, costs, budgets in members:
        (S, A, K), pairs = p.shape, np.arange(R.size)
        moves = scipy.sparse.csr_array(
            (p.ravel(), (successors.ravel(), pairs.repeat(K))), (S, S * A)
        )
        flows = scipy.sparse.csr_array((np.ones(S * A), (pairs // A, pairs))) - task.gamma * moves
        yield -R.ravel(), costs.reshape(2, -1), budgets, flows, np.full(S, 1 / S)


def by_highs(task, tol, method, **options):
    def run(built):
        found = [scipy.optimize.linprog(*x, method=method, options=options) for x in built]
        return np.array([-x.fun if x.success else -np.inf for x in found]).reshape(
            task.R.shape[:-2]
        )

    return Job(partial(run, list(programmes(task))))


def constrained(name, **problem):
    def right(task, guess, tol):
        tight = dict.fromkeys(["primal_feasibility_tolerance", "dual_feasibility_tolerance"], 1e-10)
        return by_highs(task, tol, "highs-ipm", **tight).call()

    rivals = [Peer(f"HiGHS {x}", partial(by_highs, method=f"highs-{x}")) for x in ("ipm", "ds")]
    build = partial(budgeted, **problem)
    return Case(f"two budgets, {name}", build, within_budgets, right, rivals, 10, budget=60)


def cases(options):
    garnet, maze = families.garnet, families.maze
    return [
        *(robust(measure, "garnet", garnet) for measure in MEASURES),
        constrained("garnet of 1,000 states", family=garnet, S=1000),
        constrained(
            "maze of 2,500 states", family=lambda rng, size: maze(rng, size / 36, gamma=0.99)
        ),
        constrained(
            "2,048 models of 32 states", family=garnet, members=2048, S=32, A=4, gamma=0.95
        ),
    ]
