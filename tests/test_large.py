"""Seeded families with enough states for every linear solver, against sparse policy iteration."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, ConvergenceError, Sparse, Status
from jaxdp.linear import iterative
from jaxdp.methods import inexact
from tests.families import each, no_faults
from tests.oracles import sparse_optimum, sparse_values

A, K = 4, 3


class Model(NamedTuple):
    successors: np.ndarray
    p: np.ndarray
    R: np.ndarray

    def mdp(self):
        return MDP(Sparse(self.successors, self.p), self.R)


def near(rng, S, low, high):
    return np.arange(S)[:, None, None] + rng.integers(low, high + 1, (S, A, K))


def with_noise(rng, successors):
    S = len(successors)
    return Model(successors, rng.dirichlet(np.ones(K), (S, A)), rng.random((S, A)))


def banded(rng, S):
    """Short steps along a line. Policies have many closed classes, and some states stay put."""
    return with_noise(rng, near(rng, S, -2, 2).clip(0, S - 1))


def cyclic(rng, S):
    """Forward round a ring, by one to three steps."""
    return with_noise(rng, near(rng, S, 1, 3) % S)


def layered(rng, S):
    """From each layer of ten states to the next, and from the last to the first: periodic."""
    layer = np.arange(S)[:, None, None] // 10
    return with_noise(rng, (10 * (layer + 1) + rng.integers(10, size=(S, A, K))) % S)


def wide_range(rng, S):
    """Costs that span twelve orders of magnitude along a line."""
    model = banded(rng, S)
    return model._replace(R=-model.R * np.logspace(-6, 6, S)[:, None])


FAMILIES = banded, cyclic, layered, wide_range


def episodic(model):
    """The same moves at a cost, and an action that makes for the last state, which ends it all."""
    successors, p, R = (x.copy() for x in model)
    S = len(R)
    successors[:, 0, 0], p[:, 0] = np.minimum(np.arange(S) + 20, S - 1), [0.8, 0.1, 0.1]
    R = -abs(R) - 0.01 * abs(R).mean()
    successors[-1], R[-1] = S - 1, 0
    return Model(successors, p, R)


@functools.cache
def solved(family, S, gamma, seed):
    """A model, and its optimal values."""
    model = family(np.random.default_rng(seed), S)
    model = episodic(model) if gamma == 1 else model
    return model, sparse_optimum(*model, gamma)


def faults_in(sol, model, v, gamma):
    """The oracle's own error is far below 1e-11 of the values."""
    size, eps = abs(v).max(), np.finfo(sol.v.dtype).eps
    if not (sol.converged and sol.error_bound <= 11 * eps**0.5 * size):
        return [f"{sol}, for values of {size:.3g}"]
    error = abs(np.asarray(sol.v, float) - v).max() - 1e-11 * size
    loss = (v - sparse_values(*model, np.asarray(sol.policy), gamma)).max() - 1e-11 * size
    if not (error <= sol.error_bound and loss <= sol.loss_bound < np.inf):
        return [f"{sol}: error {error:.3g}, loss {loss:.3g} for {sol.loss_bound:.3g}"]
    return []


def assert_solves(solver, S, gammas, seeds, families=FAMILIES, form=lambda mdp: mdp):
    faults = []
    for family in families:
        for gamma in gammas:
            for seed in range(seeds):
                model, v = solved(family, S, gamma, seed)
                sol = solver(form(model.mdp()), gamma, strict=False)
                where = f"{family.__name__}, gamma {gamma}, seed {seed}: "
                faults += [where + fault for fault in faults_in(sol, model, v, gamma)]
    no_faults(faults)


@pytest.mark.slow
def test_a_thousand_states(precision):
    assert_solves(jaxdp.solve, 1000, (0.9, 0.99, 0.9999, 1.0), seeds=6)


@pytest.mark.slow
def test_too_many_states_to_factorise(precision):
    assert_solves(jaxdp.solve, 2500, (0.999, 1.0), seeds=1)


def test_dense_forms(precision):
    assert_solves(jaxdp.solve, 200, (0.99, 0.99999, 1.0), seeds=2, form=MDP.to_dense)


@pytest.mark.slow
def test_policy_iteration(precision):
    assert_solves(jaxdp.policy_iteration, 200, (0.99, 0.9999), seeds=2)


@pytest.mark.slow
def test_a_batch_of_every_family(precision):
    cases = [solved(family, 200, 0.9999, seed) for family in FAMILIES for seed in range(2)]
    found = each(jaxdp.solve, jaxdp.stack([model.mdp() for model, _ in cases]), gamma=0.9999)
    no_faults(
        [x for sol, case in zip(found, cases, strict=True) for x in faults_in(sol, *case, 0.9999)]
    )


def test_rings_whose_self_loops_blow_up_rounding():
    """In float32 at this gamma, a state that stays put turns one rounding error into 1e5."""
    S, faults = 120, []
    successors = (np.arange(S)[:, None, None] + np.array([1, 1, 0, 0])[:, None] + [0] * K) % S
    for seed in range(200):
        rng = np.random.default_rng(seed)
        model = with_noise(rng, successors)
        model = model._replace(R=rng.normal(size=(S, A)) * (rng.random((S, A)) < 0.2))
        sol = jaxdp.solve(model.mdp(), 0.99999, strict=False)
        if not sol.converged:
            faults.append(f"seed {seed}: {sol}")
        elif seed < 5:
            faults += faults_in(sol, model, sparse_optimum(*model, 0.99999), 0.99999)
    no_faults(faults)


@pytest.mark.parametrize("family", [cyclic, layered])
@pytest.mark.slow
def test_the_gain_is_the_limit_of_discounting(family, precision):
    for seed in range(3):
        model, v = solved(family, 200, 1 - 1e-9, seed)
        sol = jaxdp.solve_average(model.mdp())
        assert sol.error_bound < 11 * np.finfo(precision).eps ** 0.5
        assert abs(float(sol.gain) - 1e-9 * v.mean()) <= sol.error_bound + 1e-6


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_gradient_in_the_rewards_is_the_value_of_its_direction(family, precision):
    (model, _), direction = solved(family, 200, 0.99, 0), np.random.default_rng(1).random((200, A))
    slope, policy = gradient(model.mdp())
    expected = sparse_values(model.successors, model.p, direction, np.asarray(policy), 0.99).mean()
    tolerance = np.finfo(precision).eps ** 0.5
    np.testing.assert_allclose(np.vdot(slope, direction), expected, rtol=tolerance)


@jax.jit
def gradient(mdp):
    def mean_value(R):
        sol = jaxdp.solve(mdp.replace(R=R), 0.99)
        return sol.v.mean(), sol.policy

    return jax.grad(mean_value, has_aux=True)(mdp.R)


# Compiled programs are kept by shape, so each test that changes the code has a size of its own.


def test_these_families_reach_bicgstab(monkeypatch):
    runs, bicgstab = [], iterative.bicgstab

    def counted(*args):
        jax.debug.callback(lambda: runs.append(1))
        return bicgstab(*args)

    monkeypatch.setattr(iterative, "bicgstab", counted)
    for family in FAMILIES:
        runs.clear()
        assert_solves(jaxdp.solve, 210, [0.99], seeds=1, families=[family])
        jax.effects_barrier()
        assert runs, family.__name__


def test_the_safeguard_converges_in_spite_of_a_wild_linear_solver(monkeypatch):
    def wild(system, start, before, target, budget):
        return start._replace(x=-3 * start.x[::-1], residual_norm=start.residual_norm / 4)

    monkeypatch.setattr(iterative, "bicgstab", wild)
    monkeypatch.setattr(inexact, "MOST_BUDGET", 64)  # too little for a direct solve
    assert_solves(jaxdp.solve, 220, [0.99], seeds=2, families=[cyclic, banded])


def test_a_method_that_gets_nowhere_has_stalled_and_is_not_blamed_on_rounding(monkeypatch):
    def idle(self, operator, backup, improvement, memory, target):
        return backup.v, memory

    monkeypatch.setattr(inexact.InexactPolicyIteration, "step", idle)
    model, v = solved(banded, 23, 0.9, 0)
    with pytest.raises(ConvergenceError, match=r"STALLED.*policy_iteration") as failure:
        jaxdp.solve(model.mdp(), 0.9)
    sol = failure.value.solution
    assert sol.status == Status.STALLED
    assert abs(sol.v - v).max() <= sol.error_bound < np.inf
