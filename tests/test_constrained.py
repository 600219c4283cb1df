"""Solves within budgets, against linear programming."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import jaxdp
from jaxdp import MDP, ConvergenceError, Status, solve_constrained
from tests import families
from tests.families import assert_close, in_precisions, no_faults


def programme(P, R, gamma, costs, budgets, law, terminal=None):
    """HiGHS's answer, over the visits of the pairs."""
    (S, A), allowed = R.shape, (R > -np.inf).ravel()
    moves = scipy.sparse.csr_array(P.reshape(-1, S)).multiply(
        np.broadcast_to(gamma, R.shape).reshape(-1, 1)
    )
    flows = (scipy.sparse.kron(scipy.sparse.eye(S), np.ones((1, A))) - moves.T).tocsr()
    live = np.ones(S, bool) if terminal is None else ~np.asarray(terminal)
    allowed &= live.repeat(A)
    problem = costs.reshape(len(costs), -1)[:, allowed], budgets, flows[live][:, allowed], law[live]
    tolerances = dict.fromkeys(
        ["primal_feasibility_tolerance", "dual_feasibility_tolerance"], 1e-10
    )
    return scipy.optimize.linprog(-R.ravel()[allowed], *problem, options=tolerances)


def totals(P, tables, gamma, probs, law):
    chain = np.einsum("sa,sat->ts", probs * gamma, P)
    visits = np.linalg.solve(np.eye(len(law)) - chain, law)[:, None] * probs
    return np.einsum("sa,ksa->k", visits, np.where(visits > 0, tables, 0))


@pytest.mark.slow
def test_a_known_answer(precision):
    mdp = MDP([[[0, 1], [0.5, 0.5]], [[0, 1], [0, 1]]], [[1, 2], [0, 0]], terminal=[1])
    best = solve_constrained(mdp, 1.0, [[0, 1], [0, 0]], 1.0, 0)
    assert abs(best.value - 2.5) <= best.error_bound < 1e-3
    assert_close([best.multipliers, best.costs, best.probs[0, 1]], [1.5, 1, 2 / 3], precision)
    for budget, value, price in (0, 1, np.inf), (5, 4, 0), (np.inf, 4, 0):
        best = solve_constrained(mdp, 1.0, [[0, 1], [0, 0]], budget, 0)
        assert_close([best.value, best.costs], [value, min(budget, 2)], precision)
        assert best.multipliers == price
    with pytest.raises(ConvergenceError, match=r"INFEASIBLE.*raise them"):
        solve_constrained(mdp, 1.0, [[0, 1], [0, 0]], -0.01, 0)


@in_precisions("budgets", [1, 3], float64=[2])
def test_against_linear_programming(budgets, precision):
    rng, family, faults, gamma = np.random.default_rng(0), families.assorted(6, 3, 4), [], 0.95
    usual = [
        i
        for i, name in enumerate(family.names)
        if name.split()[-1] in ("unit", "signed", "tied", "offset")
    ]
    P, R, n = family.P[usual], family.R[usual], len(usual)
    costs = rng.random((n, budgets, 6, 3))
    costs = np.where(rng.random((n, 1, 1, 1)) < 0.3, costs.round(), costs)
    limits = rng.uniform(5, 13, (n, budgets))
    laws = np.where(rng.random((n, 1)) < 0.5, np.eye(6)[0], rng.dirichlet(np.ones(6), n))
    sols = jax.vmap(solve_constrained, (0, None, 0, 0, 0))(MDP(P, R), gamma, costs, limits, laws)
    tolerance, feasible = np.finfo(precision).eps ** 0.5, 0
    for i, sol in enumerate(families.members(sols)):
        name, exact = (
            family.names[usual[i]],
            programme(P[i], R[i], gamma, costs[i], limits[i], laws[i]),
        )
        if sol.status != (Status.CONVERGED if exact.success else Status.INFEASIBLE):
            faults.append(f"{name}: {families.outcome(sol)}, but {exact.message}")
        elif exact.success:
            feasible, size = (
                feasible + 1,
                20 * abs(R[i][R[i] > -np.inf]).max() + sol.multipliers @ limits[i],
            )
            probs = sol.probs / sol.probs.sum(1, keepdims=True, dtype=float)
            earned, *spent = totals(P[i], np.r_[R[i][None], costs[i]], gamma, probs, laws[i])
            if (
                not abs(sol.value + exact.fun) - 1e-11 * size
                <= sol.error_bound
                < 10 * tolerance * size
            ):
                faults.append(f"{name}: {sol.value} is not {-exact.fun}, within {sol.error_bound}")
            if (
                abs(earned - sol.value) > sol.error_bound
                or (spent > limits[i] * (1 + tolerance)).any()
            ):
                faults.append(f"{name}: the policy earns {earned} and spends {spent}")
    no_faults(faults)
    assert 0.2 * n < feasible < n


@in_precisions("gamma", [0.99, 1.0], float64=[0.99])
@pytest.mark.slow
def test_a_lake_with_a_limit_on_falling_in(gamma, precision):
    """Waiting is free of both costs, and at gamma 1 never ends."""
    rng = np.random.default_rng(0)
    cells = np.where(rng.random((20, 20)) < 0.1, "H", ".")
    cells[0, 0], cells[-1, -1] = "S", "G"
    mdp = jaxdp.problems.gridworld(
        list(map("".join, cells)), slip=0.1, step=-1, penalty=-40, stay=True
    )
    P, R, law = np.asarray(mdp.to_dense().P, float), np.asarray(mdp.R, float), np.eye(400)[0]
    P = P / P.sum(-1, keepdims=True)
    costs = np.stack([P @ (cells == "H").ravel(), np.broadcast_to(np.arange(5) == 1, R.shape)])
    budgets = np.array([0.03, 6 if gamma < 1 else 10])
    exact = programme(P, R, gamma, costs, budgets, law, mdp.terminal)
    best = solve_constrained(mdp, gamma, costs, budgets, mdp.start)
    allowed = 10 * np.finfo(precision).eps ** 0.5 * (exact.fun - exact.ineqlin.marginals @ budgets)
    assert abs(best.value + exact.fun) - 1e-9 <= best.error_bound < allowed
    assert (exact.ineqlin.marginals < 0).all()
    np.testing.assert_allclose(
        best.multipliers, -exact.ineqlin.marginals, 0.02 if precision == "float32" else 1e-7
    )
    assert_close(best.probs.sum(1), np.ones(400))


@families.float32_only
@pytest.mark.slow
def test_budgets_at_the_least_that_is_possible(precision):
    rng = np.random.default_rng(0)
    cells = np.where(rng.random((20, 20)) < 0.05, "H", ".")
    cells[0, :3], cells[-1, -1] = ".", "G"
    mdp = jaxdp.problems.gridworld(list(map("".join, cells)), slip=0.1, penalty=0)
    P = np.asarray(mdp.to_dense().P, float)
    danger = np.where(mdp.terminal[:, None], 0, P @ (cells == "H").ravel())
    danger, law = np.asarray(danger), np.full(400, 1 / 400)
    safe = jaxdp.solve(mdp.replace(R=np.where(danger > 0, -np.inf, mdp.R), dead_ends=True), 0.95)
    least = -law @ jaxdp.solve(mdp.replace(R=-danger), 0.95).v

    def within(budget, law):
        return solve_constrained(mdp, 0.95, danger, budget, law)

    best = jax.vmap(within)(np.array([0, least]), np.array([np.eye(400)[0], law]))
    assert abs(best.value[0] - safe.v[0]) <= best.error_bound[0] + safe.error_bound < 1e-3
    assert best.costs[0] == 0 < safe.v[0]
    exact = programme(
        P, np.asarray(mdp.R), 0.95, danger[None], [least * 1.00001], law, mdp.terminal
    )
    assert best.status[1] == Status.PRECISION or best.value[1] == pytest.approx(-exact.fun, 0.01)


@pytest.mark.slow
def test_discounts_terminal_values_and_dead_ends():
    rng = np.random.default_rng(1)
    (P, R), d, costs = families.random_mdp(), rng.uniform(0.8, 0.99, (6, 3)), rng.random((1, 6, 3))
    P[:, 1:, 4], R[4], ends = 0, -np.inf, np.arange(6) == 5
    P /= P.sum(-1, keepdims=True)
    mdp = MDP(P, R, discount=d, terminal=ends, terminal_value=7, dead_ends=True)
    law, safe = (
        np.array([0.5, 0.3, 0, 0, 0, 0.2]),
        np.where(P[..., 4] > 0, -np.inf, R + 7 * d * P[..., 5]),
    )
    exact = programme(P, safe, d, costs, [1.6], law, ends)
    best = solve_constrained(mdp, 1.0, costs, [1.6], law)
    assert exact.ineqlin.marginals[0] < 0
    assert abs(best.value - (1.4 - exact.fun)) <= best.error_bound < 1e-2
    with pytest.raises(ConvergenceError, match="INFEASIBLE"):
        solve_constrained(mdp, 1.0, costs, [1.6], np.full(6, 1 / 6))


@pytest.mark.parametrize("huge", [1e6, 1e9])
@pytest.mark.slow
def test_a_few_huge_costs(huge):
    """The true costs of the returned policy are checked, since HiGHS can't be trusted here."""
    rng, law = np.random.default_rng(0), np.eye(6)[0]
    P, R = map(np.array, zip(*map(families.random_mdp, range(60)), strict=True))
    costs, budgets = rng.random((60, 1, 6, 3)), rng.uniform(2, 7, (60, 1))
    is_huge = np.broadcast_to(np.arange(3) == 2, R.shape) & (rng.random(R.shape) < 0.5)
    dear = np.where(is_huge[:, None], huge * costs, costs)
    sols = jax.vmap(solve_constrained, (0, None, 0, 0, None))(MDP(P, R), 0.9, dear, budgets, 0)
    for i, sol in enumerate(families.members(sols)):
        exact = programme(P[i], np.where(is_huge[i], -np.inf, R[i]), 0.9, costs[i], budgets[i], law)
        assert sol.status == (Status.CONVERGED if exact.success else Status.INFEASIBLE)
        if exact.success:
            assert sol.value == pytest.approx(-exact.fun, rel=1e-3)
            assert totals(P[i], dear[i], 0.9, sol.probs, law) <= 1.001 * budgets[i]


@pytest.mark.slow
def test_costs_that_have_no_price_are_right_under_a_tolerance():
    costs = np.broadcast_to([0.0, 1], (3, 2)), [[1, 1], [0, 0], [0, 0]]
    best = solve_constrained(jaxdp.problems.forest(), 0.9, costs, [2, np.inf], 0, tol=1e-3)
    assert_close(best.costs, np.array([0, 1.9]))
    assert best.error_bound <= 1e-3


@pytest.mark.slow
def test_a_policy_must_end_whether_or_not_gamma_is_traced():
    mdp = MDP(families.moves([[1, 2], [1, 1], [2, 2]]), [[-1, 0], [0, 0], [0, 0]], terminal=[1])
    values = jax.vmap(lambda gamma: solve_constrained(mdp, gamma, np.zeros(3), 5.0, 0).value)
    assert_close(values(np.array([1.0, 0.9])), np.array([-1, 0]))
    undeclared = MDP([[[0.5, 0.5]], [[0, 1]]], [1, 0])
    assert solve_constrained(undeclared, 1.0, np.ones(2), np.inf, 0).costs == pytest.approx(2)
    with pytest.raises(ValueError, match=r"state 1, action 0: .* would never be paid"):
        solve_constrained(mdp, 0.9, [0, 1, 0], 0.1, 0)


@pytest.mark.slow
def test_costs_per_unit_of_time():
    """A machine is repaired at rate 1 for nothing, or at rate 4 by a crew, for 1 an hour."""
    mdp = jaxdp.from_rates([[[0, 1], [0, 1]], [[1, 0], [4, 0]]], [10, 0])
    best = solve_constrained(mdp, np.exp(-0.1), [[0, 0], [0, 1]], 1.0, 0)
    # The discounted times add up to 10, and balance: 1.1 up = 1 + slow + 4 fast, with fast = 1.
    assert best.value == pytest.approx(10 * 14 / 2.1, rel=1e-4)


@pytest.mark.slow
def test_derivatives_against_finite_differences(float64):
    rng = np.random.default_rng(2)
    (P, R), costs = families.random_mdp(), rng.random((2, 6, 3))
    inputs = np.log(P), R, 0.9, costs, np.array([4.0, 4.5]), np.full(6, 1 / 6)
    direction = [*(rng.normal(size=np.shape(x)) for x in inputs[:-1]), np.linspace(-1, 1, 6)]

    @jax.jit
    def answer(t):
        logits, R, gamma, *rest = (x + t * dx for x, dx in zip(inputs, direction, strict=True))
        best = solve_constrained(MDP(jax.nn.softmax(logits), R), gamma, *rest)
        return best.value, best.costs, best.multipliers, best.probs

    differences = jax.tree.map(lambda a, b: (a - b) / 2e-6, answer(1e-6), answer(-1e-6))
    assert (answer(0.0)[2] > 0).all()
    assert_close(jax.jacfwd(answer)(0.0), differences, "float64", factor=100)


@pytest.mark.slow
def test_the_slope_in_a_budget_is_its_multiplier():
    mdp, costs = MDP(*families.random_mdp()), np.random.default_rng(0).random((6, 3))

    def value(budget, R):
        best = solve_constrained(mdp.replace(R=R), 0.9, costs, budget, 0)
        return best.value, best

    budgets = jnp.array([-1.0, 3, 4, 9])
    slopes, best = jax.vmap(jax.grad(value, has_aux=True), (0, None))(budgets, mdp.R)
    assert best.status.tolist() == [Status.INFEASIBLE, 0, 0, 0]
    assert np.isnan(slopes[0]) and np.isnan(best.probs[0]).all() and slopes[1] > slopes[3] == 0
    assert_close(slopes[1:], best.multipliers[1:])

    def total(R):
        values, best = jax.vmap(value, (0, None))(budgets, R)
        return jnp.where(best.converged, values, 0).sum()

    assert jax.grad(total)(mdp.R).sum() == pytest.approx(30, rel=1e-4)


def test_errors_name_the_place():
    mdp, costs = MDP(*families.random_mdp()), np.ones((2, 6, 3))
    costs[1, 4, 2] = np.inf
    for arguments, message in [
        ((costs, [1, 1], 0), r"state 4, action 2: costs\[1\] is inf"),
        ((0 * costs.clip(0, 1), [1, np.nan], 0), r"budgets\[1\] is NaN"),
        ((costs, [1, 1, 1], 0), r"costs must have shape \(3, 6, 3\)"),
        ((costs, np.ones((5, 2)), 0), "use jax.vmap"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve_constrained(mdp, 0.9, *arguments)
