"""Each state's value and action are right, however small it is beside the others."""

import functools

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, Exogenous, Sparse
from tests import families
from tests.families import SOLVERS, Family, each, float32_only, in_precisions, no_faults, outcome
from tests.oracles import Exact

TIE = 64  # roundoffs of the terms of a state's own action values


def layers(rng, S, A):
    """Each state leads to itself and later ones, so that values of all sizes exist side by side."""
    P = families.branching(rng, S, A) + 0.01 * np.eye(S)[:, None]
    P *= np.tri(S).T[:, None]
    return P / P.sum(-1, keepdims=True)


def line(rng, S, A):
    """Steps to the neighbours, with a drift that makes the far end a long shot."""
    s, up = np.arange(S), rng.choice([0.02, 0.1, 0.3, 0.5], (S, A, 1))
    steps = np.eye(S)[np.minimum(s + 1, S - 1)], np.eye(S)[np.maximum(s - 1, 0)]
    return up * steps[0][:, None] + (1 - up) * steps[1][:, None]


def scales(rng, S, ordered):
    exponents = rng.uniform(-15, 15, (S, 1))
    return 10.0 ** (np.sort(exponents, 0)[::-1] if ordered else exponents)


REWARDS = {
    "prizes": lambda rng, S, A: rng.random((S, A)) * scales(rng, S, True),
    "costs": lambda rng, S, A: -rng.random((S, A)) * scales(rng, S, True),
    "signed": lambda rng, S, A: rng.normal(size=(S, A)) * scales(rng, S, True),
    "scattered": lambda rng, S, A: -rng.random((S, A)) * scales(rng, S, False),
    "mostly free": lambda rng, S, A: -scales(rng, S, False) * (rng.random((S, A)) < 0.4),
    "one prize": lambda rng, S, A: np.eye(S)[-2, :, None] * rng.random((S, A)),
    "a trap": lambda rng, S, A: np.where(np.arange(S)[:, None] == 0, -1e30, rng.random((S, A))),
}
KINDS = layers, line, families.deterministic, families.branching, families.multichain


@functools.cache
def uneven(S, A, copies, ends=False):
    """With `ends`, every step may end the episode, in the last state."""
    rng, members = np.random.default_rng(S), []
    for _ in range(copies):
        for kind in KINDS:
            for name, rewards in REWARDS.items():
                P, R = kind(rng, S, A), rewards(rng, S, A)
                if ends:
                    chance = 10.0 ** -rng.integers(1, 4)
                    P = (1 - chance) * P + chance * np.eye(S)[-1]
                    P[-1], R[-1] = np.eye(S)[-1], 0
                members.append((f"{kind.__name__} {name}", P, R))
    return Family.of(members)


def faults_in(sol, truth, name):
    if not sol.converged:
        return [f"{name}: {outcome(sol)} after {sol.iterations}"]
    info, (sizes, terms) = np.finfo(sol.v.dtype), truth.sizes()
    underflow = max(float(info.tiny) / float(info.eps), 1e-100 * sizes.max())
    errors = abs(sol.v - truth.optimal.astype(float)) / (sizes + underflow)
    if not errors.max() <= 2 * info.eps**0.5:
        return [f"{name}: state {errors.argmax()} is off by {errors.max():.2g} of its size"]
    if not truth.error(sol.v) <= sol.error_bound < np.inf:
        return [f"{name}: the bound of {sol.error_bound:.3g} doesn't hold"]
    states, leads = np.arange(len(sizes)), truth.leads()
    terms = np.maximum(terms[states, sol.policy], sizes) + underflow
    behind = leads[states, sol.policy] / terms / (info.eps / 2)
    if not truth.temperature and behind.max() > TIE:
        return [
            f"{name}: state {behind.argmax()} has an action {behind.max():.3g} roundoffs behind"
        ]
    return []


def assert_right(solver, family, gammas, mdp=None, **options):
    faults = []
    for gamma in gammas:
        found = each(solver, mdp or family.mdp(), gamma=gamma, **options)
        for sol, truth, name in zip(
            found, family.exact(gamma, **options), family.names, strict=True
        ):
            faults += faults_in(sol, truth, f"{name}, gamma {gamma}")
    no_faults(faults)


@in_precisions("solver", SOLVERS, float64=["solve", "value_iteration"])
def test_thirty_orders_of_magnitude(solver, precision):
    gammas = (0.5, 0.9, 0.99) + (0.9999,) * (solver in ("solve", "policy_iteration"))
    assert_right(SOLVERS[solver], uneven(6, 3, 6), gammas)


@in_precisions("solver", ["solve", "value_iteration"], float64=["solve"])
@pytest.mark.slow
def test_thirty_orders_of_magnitude_in_total_reward(solver, precision):
    assert_right(SOLVERS[solver], uneven(6, 3, 6, ends=True), [1.0])


@pytest.mark.slow
def test_thirty_orders_of_magnitude_by_iteration(precision):
    assert_right(jaxdp.solve, uneven(70, 2, 1), [0.3, 0.99, 0.9999])


@float32_only
@pytest.mark.slow
def test_thirty_orders_of_magnitude_by_iteration_in_total_reward(precision):
    assert_right(jaxdp.solve, uneven(70, 2, 1, ends=True), [1.0])


def test_thirty_orders_of_magnitude_with_a_temperature(precision):
    assert_right(jaxdp.solve, uneven(6, 3, 1), [0.9], temperature=1e-6)


def test_an_action_that_leads_by_little_more_than_rounding_wins(precision):
    """State 0 chooses between two copies of a model, which differ in a last digit or two."""
    rng, members, eps = np.random.default_rng(0), [], np.finfo(precision).eps
    for i in range(40):
        P, R = np.zeros((29, 2, 29)), np.zeros((29, 2))
        P[1:15, :, 1:15] = P[15:, :, 15:] = families.slow_mixing(rng, 14, 2)
        R[1:15] = R[15:] = 1 + rng.random((14, 2))
        R[15:] *= 1 + (-1) ** i * 200 * eps
        P[0, 0, 1] = P[0, 1, 15] = 1
        members.append(("", P, R))
    found = jax.vmap(lambda mdp: jaxdp.solve(mdp, 0.9))(Family.of(members).mdp()).check()
    assert found.policy[:, 0].tolist() == [1, 0] * 20


@functools.cache
def savings(aversion, least_income):
    """A household that may have all but nothing to eat; solved by plain value iteration."""
    work, assets = np.array([[0.5, 0.5], [0.05, 0.95]]), np.linspace(1e-10, 20, 200)
    cash = np.add.outer(1.03 * assets, [least_income, 1]).ravel()
    eaten = np.subtract.outer(cash, assets)
    R = np.full(eaten.shape, -np.inf)
    R[eaten > 0] = eaten[eaten > 0] ** (1 - aversion) / (1 - aversion)
    v = np.zeros(400)
    for _ in range(1500):
        q = R + 0.96 * np.tile(work @ v.reshape(200, 2).T, (200, 1))
        v = q.max(1)
    return work, R, v, q.argmax(1)


@pytest.mark.parametrize(
    ("precision", "aversion", "least_income"),
    [("float32", 3, 0), ("float64", 5, 0), ("float64", 10, 0.01)],
    indirect=["precision"],
)
@pytest.mark.slow
def test_savings_beside_ruin(precision, aversion, least_income):
    work, R, v, policy = savings(aversion, least_income)
    mdp, tolerance = MDP(Exogenous(work), R), np.finfo(precision).eps ** 0.5
    solutions = [jaxdp.solve(mdp, 0.96), jaxdp.policy_iteration(mdp, 0.96)]
    for sol in *solutions, jaxdp.evaluate(mdp, policy, 0.96):
        np.testing.assert_allclose(sol.v, v, rtol=tolerance)
        assert (sol.policy != policy).sum() <= 4

    visits = np.asarray(jaxdp.occupancy(mdp, policy, 0.96, 201), float)
    np.testing.assert_allclose((visits * np.where(R > -np.inf, R, 0)).sum(), v[201], rtol=tolerance)


@float32_only
@pytest.mark.slow
def test_the_slope_of_a_value_beside_ruin(precision):
    """Values are in proportion to the rewards, so the slope in their scale is the value."""
    work, R, v, _ = savings(3, 0)
    allowed = R > -np.inf

    def value(scale):
        mdp = MDP(Exogenous(work), scale * np.where(allowed, R, 0), mask=allowed)
        return jaxdp.solve(mdp, 0.96).v

    tolerance = np.finfo(precision).eps ** 0.5
    np.testing.assert_allclose(jax.jacfwd(value)(1.0), v, rtol=tolerance)
    np.testing.assert_allclose(jax.grad(lambda x: value(x)[201])(1.0), v[201], rtol=tolerance)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_far_end_of_a_corridor_makes_for_the_goal(solver):
    sol = SOLVERS[solver](jaxdp.problems.gridworld("." * 399 + "G"), 0.9)
    assert (sol.policy[:-1] == 1).all()
    np.testing.assert_allclose(sol.v[:-1], 0.9 ** np.arange(398, -1, -1), rtol=1e-4)


def test_an_iterate_has_its_smallest_values():
    mdp = jaxdp.problems.gridworld("." * 399 + "G")
    v = jaxdp.value_iteration(mdp, 0.9, max_iterations=300, strict=False).v[-2::-1]
    np.testing.assert_allclose(v, 0.9 ** np.arange(399) * (np.arange(399) < 300), rtol=1e-4)


def test_a_fine_grid_of_actions():
    """Optimal growth, where neighbouring actions all but tie."""
    capital = np.linspace(0.05, 0.5, 300)
    eaten = np.subtract.outer(capital**0.65, capital)
    R, v = np.log(eaten, out=np.full(eaten.shape, -np.inf), where=eaten > 0), np.zeros(300)
    for _ in range(900):
        q = R + 0.95 * v
        v = q.max(1)
    policy = jaxdp.solve(MDP(Exogenous([[1.0]]), R), 0.95).policy
    assert (policy != q.argmax(1)).sum() <= 16
    assert (v - q[np.arange(300), policy] <= 2 * np.finfo("float32").eps * abs(v)).all()


@pytest.mark.parametrize("form", ["sparse", "dense"])
@float32_only
@pytest.mark.slow
def test_long_odds(form, precision):
    """The chance of winning an unfair game is 1e-30 from the poorest start."""
    S, up = 171, 0.4
    s = np.arange(S)
    P = Sparse(
        np.stack([s + 1, s - 1], -1).clip(0, S - 1)[:, None], np.tile([up, 1 - up], (S, 1, 1))
    )
    mdp = MDP(P, up * (s == S - 2), terminal=[0, S - 1])
    v = jaxdp.solve(mdp if form == "sparse" else mdp.to_dense(), 1.0).v
    chances = (1.5**s - 1) / (1.5 ** (S - 1) - 1)
    np.testing.assert_allclose(v[:-1], chances[:-1], rtol=np.finfo(precision).eps ** 0.5)


@pytest.mark.parametrize("solver", ["solve", "value_iteration"])
def test_values_of_zero_are_exact_from_any_start(solver):
    P, R = families.padded(families.moves([[1], [0], [0], [3]]), [[0], [0], [-5], [1e9]])
    v = SOLVERS[solver](MDP(P, R), 0.9, v0=np.arange(6.0) * 1e6).v
    np.testing.assert_allclose(v[:4], [0, 0, -5, 1e10], rtol=1e-5, atol=1e-35)
    assert Exact(P, R, 0.9).error(v) < 1e5


def test_rewards_that_underflow_are_refused():
    P = np.ones((1, 2, 1))
    with pytest.raises(ValueError, match="underflows; scale them up"):
        MDP(P, [[1e-40, 2e-40]])
    scales = np.array([1e-40, 1e-30, 0], "float32")[:, None, None] * [[1, 2]]
    found = jax.vmap(lambda R: jaxdp.solve(MDP(P, R), 0.9))(scales)
    assert found.status.tolist() == [jaxdp.Status.BAD_REWARD, 0, 0]
    np.testing.assert_allclose(found.v[1:, 0], [2e-29, 0], rtol=1e-5)


@pytest.mark.slow
def test_average_reward_beside_a_huge_penalty(precision):
    """One state, which can be avoided, costs up to 1e30. The others are as if it weren't there."""
    rng, members, tolerance = np.random.default_rng(0), [], np.finfo(precision).eps ** 0.5
    for exponent in range(3, 31):
        P, R = np.zeros((8, 3, 8)), rng.random((8, 3))
        P[:, :2, :7], P[:, 2] = rng.dirichlet(np.ones(7), (8, 2)), rng.dirichlet(np.ones(8), 8)
        P[:, 1], R[:, 1] = P[:, 0], R[:, 0] + rng.choice([-1e-4, 1e-4], 8)
        R[7] = -(10.0**exponent)
        members.append(("", P, R))
    family = Family.of(members)
    for sol, P, R in zip(each(jaxdp.solve_average, family.mdp()), family.P, family.R, strict=True):
        policy = R[:7, :2].argmax(1)
        matrix = np.column_stack([np.ones(7), (np.eye(7) - P[:7, 0, :7])[:, 1:]])
        gain, *bias = np.linalg.solve(matrix, R[np.arange(7), policy])
        assert sol.policy[:7].tolist() == policy.tolist()
        np.testing.assert_allclose(sol.gain, gain, rtol=tolerance)
        np.testing.assert_allclose(sol.v[1:7], bias, atol=tolerance)
