"""Discounted bounds hold on random families, and ordinary problems are not refused."""

import itertools

import jax
import numpy as np
import pytest

import jaxdp
from tests.families import (
    SOLVERS,
    assert_within_bound,
    assorted,
    each,
    in_precisions,
    members,
    moves,
    no_faults,
    outcome,
    random_policy,
)
from tests.oracles import Exact

SMALL, LARGE = (5, 3, 3), (28, 2, 1)  # the large ones take sweeps; test_large.py has the rest
GAMMAS = 0.0, 0.5, 0.9, 0.999, 1 - 1e-6
STOPS = {"max_iterations": 0}, {"max_iterations": 1}, {"max_iterations": 3}, {"tol": 0.1}


def broken_bounds(family, exact, solutions, context):
    for name, truth, sol in zip(family.names, exact, solutions, strict=True):
        policy = sol.probs if truth.temperature else sol.policy
        if not (error := truth.error(sol.v)) <= sol.error_bound < np.inf:
            yield f"{name}, {context}: error {error:.3g} > {sol.error_bound:.3g}, {outcome(sol)}"
        elif not (loss := truth.loss(policy)) <= sol.loss_bound < np.inf:
            yield f"{name}, {context}: loss {loss:.3g} > {sol.loss_bound:.3g}, {outcome(sol)}"


def refusals(family, solutions, context):
    for name, sol in zip(family.names, solutions, strict=True):
        size = abs(sol.v).max()
        if not (sol.converged and sol.error_bound <= 11 * np.finfo(size).eps ** 0.5 * size):
            yield f"{name}, {context}: {outcome(sol)}, bound {sol.error_bound:.3g} of {size:.3g}"


@in_precisions(
    "case",
    [*((name, SMALL) for name in SOLVERS), ("solve", LARGE), ("policy_iteration", LARGE)],
    float64=[("solve", SMALL), ("value_iteration", SMALL), ("solve", LARGE)],
)
@pytest.mark.slow
def test_bounds_hold_finished_or_not(case, precision):
    solver, shape = case
    family, faults = assorted(*shape), []
    mdp, sweeps_only = family.mdp(), solver in ("value_iteration", "truncated")
    for gamma in GAMMAS:
        cap = {"max_iterations": 50_000 if gamma < 0.9999 else 2000}
        for stop in ({}, *STOPS):
            found = each(SOLVERS[solver], mdp, gamma=gamma, strict=False, **cap | stop)
            faults += broken_bounds(family, family.exact(gamma), found, f"gamma {gamma} {stop}")
            if not stop and gamma <= (0.9 if sweeps_only else 0.999):
                faults += refusals(family, found, f"gamma {gamma}")
    no_faults(faults)


def test_bounds_hold_for_traced_gammas_tolerances_and_warm_starts():
    family, rng = assorted(*SMALL), np.random.default_rng(1)
    count, faults = len(family.names), []
    for _ in range(4):
        picks = rng.integers(len(GAMMAS), size=count)
        exact = [family.exact(GAMMAS[pick])[i] for i, pick in enumerate(picks)]
        optimal = np.array([truth.optimal for truth in exact], float)
        size = abs(optimal).max(1)
        tol = size * 10.0 ** -rng.uniform(0, 16, count)
        v0 = optimal + (size * 10.0 ** rng.uniform(-8, 4, count))[:, None] * rng.normal(
            size=(count, 5)
        )
        found = each(
            lambda mdp, gamma, tol, v0: jaxdp.solve(mdp, gamma, tol=tol, v0=v0, strict=False),
            family.mdp(),
            np.take(GAMMAS, picks),
            tol,
            v0,
        )
        # The first estimate is the start's error over 1 - gamma, which may not fit float32.
        too_far = abs(v0 - optimal).max(1) / (1 - np.take(GAMMAS, picks)) > np.finfo("f").max / 2
        overflowed = too_far & [sol.status == jaxdp.Status.OVERFLOW for sol in found]
        assert overflowed.sum() <= 2
        rest = [list(itertools.compress(x, ~overflowed)) for x in (family.names, exact, found)]
        faults += broken_bounds(family._replace(names=rest[0]), *rest[1:], "traced")
        for name, sol, asked in zip(family.names, found, np.float32(tol), strict=True):
            if sol.converged != (sol.error_bound <= asked):
                faults.append(f"{name}: {outcome(sol)}, bound {sol.error_bound} for tol {asked}")
    no_faults(faults)


@in_precisions(
    "case", [("policy_evaluation", SMALL), ("evaluate", LARGE)], float64=[("evaluate", LARGE)]
)
def test_bounds_hold_for_a_given_policy(case, precision):
    solver, shape = case
    family, faults = assorted(*shape), []
    policies = random_policy(np.random.default_rng(2), family.R)
    for gamma in GAMMAS:
        for cap in (1, 2000):
            options = {"gamma": gamma, "max_iterations": cap, "strict": False}
            found = each(getattr(jaxdp, solver), family.mdp(), policies, **options)
            rows = zip(family.names, family.exact(gamma), policies, found, strict=True)
            for name, truth, policy, sol in rows:
                if (
                    not (error := truth.distance(sol.v, truth.of(policy)))
                    <= sol.error_bound
                    < np.inf
                ):
                    faults.append(f"{name}, {options}: error {error:.3g} > {sol.error_bound:.3g}")
            if cap > 1 and gamma <= (0.999 if solver == "evaluate" else 0.9):
                faults += refusals(family, found, options)
    no_faults(faults)


@in_precisions("solver", ["solve", "value_iteration"], float64=["solve"])
@pytest.mark.slow
def test_soft_bounds_hold(solver, precision):
    family, faults = assorted(5, 3, 1), []
    for gamma, temperature in [(0.0, 1.0), (0.9, 1e-6), (0.9, 1e6), (0.99, 0.1), (0.9999, 1.0)]:
        exact = family.exact(gamma, temperature=temperature)
        for cap in (0, 2, 5000):
            options = {"gamma": gamma, "temperature": temperature, "max_iterations": cap}
            found = each(SOLVERS[solver], family.mdp(), strict=False, **options)
            faults += broken_bounds(family, exact, found, options)
        if solver == "solve" or gamma <= 0.9:
            faults += refusals(family, found, options)
        if solver == "solve":
            assert max(sol.iterations for sol in found) < 100
    no_faults(faults)


def test_the_loss_bound_covers_probabilities_that_rounding_has_moved():
    """Two absorbing states are worth 1e5 apart, so q keeps two decimals."""
    P, R = moves([[0, 0], [1, 1]]), np.array([[0.0, 0.03], [1.0, 1.03]])
    for temperature in 0.02, 0.05, 0.1:
        sol = jaxdp.solve(jaxdp.MDP(P, R), 0.99999, temperature=temperature)
        loss = Exact(P, R, 0.99999, temperature=temperature).loss(sol.probs)
        assert 0 < loss <= sol.loss_bound < np.inf


@pytest.mark.slow
def test_bounds_hold_on_long_rows_of_equal_entries():
    """Equal terms all round the same way, which is the worst case for a sum."""
    S, gammas = 2000, np.float32([0.5, 0.9, 0.999])
    P, noise = np.full((S, 2, S), 1 / S, np.float32), np.random.default_rng(0).random((S, 2))
    all_but_one = np.outer(np.arange(S) > 0, [0.1, 0.7])
    sweep = jax.jit(jax.vmap(jaxdp.solve, (None, 0)))
    for R in map(np.float32, (np.full((S, 2), 0.1), all_but_one, 1e3 + noise, noise)):
        mdp, best = jaxdp.MDP(P, R), R.max(1).astype(float)
        for gamma, batched in zip(gammas.tolist(), members(sweep(mdp, gammas)), strict=True):
            v = best + gamma / (1 - gamma) * best.mean()
            assert_within_bound(batched, v)
            assert_within_bound(jaxdp.solve(mdp, gamma), v)
