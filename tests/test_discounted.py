"""Discounted models that trip solvers up, as plain calls with default settings."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, ConvergenceError, Status
from tests.families import SOLVERS, assert_close, assert_within_bound, moves, padded, random_mdp
from tests.oracles import Exact, backup, policy_values

P, R = random_mdp()
LEVELS = np.random.default_rng(1).normal(size=6)
FORBIDDEN = np.isin(np.arange(18).reshape(6, 3), (0, 10))
HARD = {
    "ordinary": (P, R, 0.9),
    "gamma 0": (P, R, 0.0),
    "gamma .9999": (P, R, 0.9999),
    "gamma 1 - 1e-6": (P, R, 1 - 1e-6),
    "gamma 1 - 1e-8": (P, R, 1 - 1e-8),
    "constant reward": (P, np.ones_like(R), 0.99),
    "no reward": (P, 0 * R, 0.99),
    "every policy is optimal": (P, LEVELS[:, None] - 0.99 * P @ LEVELS, 0.99),
    "rewards of 1e-9": (P, R * 1e-9, 0.9),
    "rewards of 1e38": (P, R * 1e38, 0.9),
    "large terms cancel": (
        *padded(moves([[2, 1], [2, 2], [2, 2]]), [[1, -1e8], [2e8 + 4, 2e8 + 4], [0, 0]]),
        0.5,
    ),
    "forbidden actions": (P, np.where(FORBIDDEN, -np.inf, R), 0.9),
    "forbidden rows of 0": (P * ~FORBIDDEN[..., None], np.where(FORBIDDEN, -np.inf, R), 0.9),
    "forbidden rows of NaN": (
        np.where(FORBIDDEN[..., None], np.nan, P),
        np.where(FORBIDDEN, -np.inf, R),
        0.9,
    ),
    "rows sum to 1 + 9e-6": (P * (1 + 9e-6), R, 0.9999),
    "rows of 0.333333": (*padded(np.full((3, 1, 3), 0.333333), [[1], [2], [4]]), 0.9999),
    "rows of float32 thirds": (
        *padded(np.full((3, 1, 3), np.float32(1 / 3)), [[1], [2], [4]]),
        0.9999,
    ),
}
KNOWN = {
    "the span is small before the values are right": (
        [[[0.6, 0.4]], [[0.4, 0.6]]],
        [[1], [3]],
        0.99,
        [198.75311721, 201.24688279],
    ),
    "the span is 0": (moves([[0, 1], [1, 0]]), [[2, 2], [2, 2]], 0.9, [20, 20]),
    "sweeps stall in float32": ([[[1]]], [[1]], 0.9999, [10_000]),
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("case", HARD)
def test_hard_case(case, solver, precision):
    P, R, gamma = HARD[case]
    if (case, precision) == ("rewards of 1e38", "float32"):
        with pytest.raises(ConvergenceError, match=r"overflow.*float64"):
            SOLVERS[solver](MDP(P, R), gamma)
        return
    sol, truth = SOLVERS[solver](MDP(P, R), gamma), Exact(P, R, gamma)
    assert sol.converged
    assert sol.v.dtype == sol.q.dtype == precision
    assert truth.error(sol.v) <= sol.error_bound
    assert truth.loss(sol.policy) <= sol.loss_bound
    assert sol.error_bound <= 11 * np.finfo(precision).eps ** 0.5 * abs(np.asarray(sol.v)).max()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("case", KNOWN)
def test_known_values(case, solver, precision):
    P, R, gamma, v = KNOWN[case]
    assert_within_bound(SOLVERS[solver](MDP(*padded(P, R)), gamma), v, slack=1e-10)


@pytest.mark.parametrize("solver", SOLVERS)
def test_ties_go_to_the_lowest_action_at_once(solver, precision):
    sol = SOLVERS[solver](MDP(P, np.ones_like(R)), 0.95)
    assert_within_bound(sol, np.full(6, 20))
    assert sol.iterations <= 2
    assert not sol.policy.any()
    assert sol.optimal_actions.all()


def test_the_fields_of_a_solution_agree(precision):
    P, R = random_mdp()
    P[:, 2], R[:, 2] = P[:, 1], R[:, 1]
    R[FORBIDDEN] = -np.inf
    sol = jaxdp.solve(MDP(P, R), 0.9)
    q = backup(P, R, Exact(P, R, 0.9).optimal.astype(float), 0.9)
    np.testing.assert_allclose(sol.q, q, rtol=1e-14, atol=2 * float(sol.error_bound))
    np.testing.assert_array_equal(sol.policy, q.argmax(1))
    np.testing.assert_array_equal(sol.optimal_actions, q >= q.max(1, keepdims=True) - 1e-9)
    np.testing.assert_array_equal(sol.probs, np.eye(3)[sol.policy])
    np.testing.assert_array_equal(sol.log_probs, np.where(sol.probs, 0, -np.inf))
    assert sol.check() is sol


def test_integer_arrays(precision):
    P, R = padded(moves([[0, 1, 1], [2, 0, 0], [2, 1, 1]]), [[1, 0, 0], [0, 1, 1], [3, 0, 0]])
    assert_within_bound(jaxdp.solve(MDP(P.astype(int), R.astype(int)), 0.9), [24.3, 27, 30])


def test_a_mask_forbids_an_action_that_has_no_row():
    P, R = padded([[[0, 1], [0, 0]], [[0, 1], [0, 1]]], [[-1, 0], [-1, -1]])
    with pytest.raises(ValueError, match=r"state 0, action 1.*mask"):
        MDP(P, R)
    sol = jaxdp.solve(MDP(P, R, mask=P.sum(-1) > 0), 0.9)
    assert_within_bound(sol, [-10, -10])
    assert sol.policy[0] == 0
    assert sol.q[0, 1] == -np.inf


def test_one_state_and_one_action(precision):
    assert_within_bound(jaxdp.solve(MDP([[[1]]], [[1]]), 0.9999), [10_000], slack=1e-12)


def test_a_corridor_that_is_repaired_one_state_at_a_time(precision):
    S, gamma = 300, 0.999
    R = np.tile([1e-3, 0], (S, 1))
    R[-1] = 1
    sol = jaxdp.solve(MDP(moves([[s, min(s + 1, S - 1)] for s in range(S)]), R), gamma)
    assert_within_bound(sol, gamma ** np.arange(S)[::-1] / (1 - gamma))
    assert sol.policy[:-1].all()


@pytest.mark.parametrize("length", [3, 50, 300])
def test_a_cycle_on_which_krylov_methods_break_down(length, precision):
    states, gamma = np.arange(300), 0.99
    following = states - states % length + (states + 1) % length
    R = np.repeat(states[:, None] % length == 0, 2, 1)
    sol = jaxdp.solve(MDP(moves(np.stack([following] * 2, 1)), R), gamma)
    assert_within_bound(sol, gamma ** (-states % length) / (1 - gamma**length))


@pytest.mark.parametrize("policy", [[0, 2, 1, 1, 0, 2], np.tile([0.2, 0, 0.8], (6, 1))])
def test_evaluate(policy):
    sol, v = jaxdp.evaluate(MDP(P, R), policy, 0.99), policy_values(P, R, policy, 0.99)
    assert_within_bound(sol, v)
    assert_close(sol.q, backup(P, R, v, 0.99))
    assert_close(sol.probs, np.eye(3)[policy] if np.ndim(policy) == 1 else policy)


def test_a_stopped_solve_raises_with_its_iterate_and_can_be_resumed():
    mdp, truth = MDP(P, R), Exact(P, R, 0.9)
    with pytest.raises(ConvergenceError, match="max_iterations") as failure:
        jaxdp.value_iteration(mdp, 0.9, max_iterations=3)
    partial = failure.value.solution
    assert (partial.status, partial.iterations) == (Status.MAX_ITERATIONS, 3)
    assert truth.error(partial.v) <= partial.error_bound < np.inf
    resumed = jaxdp.value_iteration(mdp, 0.9, v0=partial.v)
    assert truth.error(resumed.v) <= resumed.error_bound
    assert resumed.iterations == jaxdp.value_iteration(mdp, 0.9).iterations - 3


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tolerance_below_rounding_is_refused_promptly(solver):
    with pytest.raises(ConvergenceError, match=r"PRECISION.*float64") as failure:
        SOLVERS[solver](MDP(P, R), 0.9, tol=1e-12)
    assert failure.value.solution.iterations < 100


def test_no_message_advises_float64_in_float64(float64):
    for status, scale, tol in ("PRECISION", 1, 1e-20), ("OVERFLOW", 1e308, None):
        with pytest.raises(ConvergenceError, match=status) as failure:
            jaxdp.solve(MDP(P, scale * R), 0.9, tol=tol)
        assert "float64" not in str(failure.value)


def test_a_temperature_with_a_forbidden_action(precision):
    sol = jaxdp.solve(MDP(*padded(np.ones((1, 3, 1)), [[1, 1, -np.inf]])), 0.9, temperature=1e-3)
    assert_within_bound(sol, [(1 + 1e-3 * np.log(2)) / 0.1])
    assert_close(sol.probs[0], np.array([0.5, 0.5, 0]), precision)
    assert_close(sol.log_probs[0], np.array([-np.log(2), -np.log(2), -np.inf]), precision)


def test_log_probabilities_survive_underflow(precision):
    sol = jaxdp.solve(MDP(*padded(np.ones((1, 2, 1)), [[1, 0]])), 0.9, temperature=1e-3)
    assert sol.probs[0, 1] == 0
    assert_close(sol.log_probs[0, 1], -1000.0, precision)


def test_solving_changes_no_setting():
    before = dict(jax.config.values)
    jaxdp.solve(MDP(P, R), 0.9)
    assert dict(jax.config.values) == before
