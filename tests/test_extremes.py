"""Models whose numbers differ hugely in size, or cancel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP
from tests.families import SOLVERS, each, moves, padded, random_mdp


@pytest.mark.parametrize("solver", ["solve", "value_iteration", "policy_iteration"])
@pytest.mark.parametrize("S", [6, 28])
@pytest.mark.slow
def test_a_costly_trap_leaves_the_other_states_accurate(solver, S):
    models = []
    for seed, cost in enumerate([1e3, 1e5, 1e7, 1e9, 1e20]):
        P, R = random_mdp(seed, S, 3)
        P[..., -1] = 0
        P /= P.sum(-1, keepdims=True)
        P[-1], P[:, 0], R[-1] = np.eye(S)[-1], np.eye(S)[-1], -cost  # action 0 falls in
        models.append((P, R))
    found = each(lambda mdp: SOLVERS[solver](mdp, 0.9), jaxdp.stack([MDP(*m) for m in models]))
    for (P, R), sol in zip(models, found, strict=True):
        v = np.zeros(S)
        for _ in range(400):
            v = (R + 0.9 * P @ v).max(1)
        assert abs(sol.v - v).max() <= sol.error_bound
        np.testing.assert_allclose(sol.v, v, rtol=1e-3)
        q = R + 0.9 * P @ v
        np.testing.assert_allclose(q[np.arange(S), sol.policy], v, rtol=1e-3)


def test_a_move_too_rare_for_one_minus_stay_still_counts():
    P, R = padded([[[1 - 1e-8, 1e-8]], [[0, 1]]], [[0], [-1e6]])
    visits = jaxdp.occupancy(MDP(P, R), np.zeros(6, int), 0.999, 0)
    np.testing.assert_allclose(visits[:2, 0], [999.99, 0.00999], rtol=1e-3)


def test_the_bound_covers_outcome_rewards_that_cancel():
    mdp = jaxdp.from_function(lambda s, a, e: (s, e), 1, 1, np.array([700.0, -299.0]), [0.3, 0.7])
    sol = jaxdp.solve(mdp, 0.9)
    assert abs(float(sol.v[0]) - 7) <= sol.error_bound


def test_a_step_that_forbids_by_its_reward_has_a_derivative():
    def expected_reward(p):
        def step(state, action, event):
            return state, jnp.where(action == 0, -jnp.inf, 1.0 * event)

        return jaxdp.from_function(step, 1, 2, np.arange(2), jnp.stack([1 - p, p])).R.max()

    assert jax.grad(expected_reward)(0.3) == pytest.approx(1)


def test_the_lowest_number_is_just_a_bad_reward():
    P, R = padded(
        moves([[0, 1, 2], [2, 2, 2], [2, 2, 2]]), [[np.finfo("f").min, 1, 0], [0] * 3, [0] * 3]
    )
    assert jaxdp.solve(MDP(P, R), 1.0).v[0] == pytest.approx(1, abs=1e-5)


def test_a_finite_horizon_may_be_worth_nothing():
    sol = jaxdp.backward_induction(MDP(np.ones((1, 2, 1)), [[1, -1]]), 5, policy=[[0.5, 0.5]])
    assert abs(sol.v).max() <= sol.error_bound < 1e-4


def test_a_state_that_the_final_values_doom_takes_an_allowed_action():
    mdp = MDP(np.ones((1, 2, 1)), [[-np.inf, 0]])
    assert jaxdp.backward_induction(mdp, 2, final_value=-np.inf).policy.tolist() == [[1], [1]]


def test_new_rewards_keep_the_mask():
    mdp = MDP(*random_mdp(), mask=np.tile([False, True, True], (6, 1)))
    assert not mdp.replace(R=np.zeros((6, 3))).mask[:, 0].any()


def test_stationary_follows_flow_that_a_change_sends_through_transient_states():
    def shares(e):
        P = jnp.array([[1 - e, e, 0], [0, 0, 1], [1, 0, 0]])
        return jaxdp.stationary(MDP(P[:, None], np.zeros(3)), np.zeros(3, int))

    np.testing.assert_allclose(jax.jacfwd(shares)(0.0), [-2, 1, 1], atol=1e-5)
