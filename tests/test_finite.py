"""Backward induction."""

import jax
import numpy as np
import pytest

from jaxdp import MDP, backward_induction
from tests.families import (
    assert_close,
    assorted,
    each,
    in_precisions,
    moves,
    no_faults,
    quick_jit,
    random_mdp,
    random_policy,
)
from tests.oracles import backup

T = 12


@in_precisions("temperature", [None, 0.3], float64=[None])
def test_bounds_hold(temperature, precision):
    family, faults, rng = assorted(5, 3, 1), [], np.random.default_rng(0)
    family = family._replace(terminal=rng.random((48, 5)) < 0.1)
    finals = family.R.max(-1) * rng.normal(size=(48, 5))

    for gamma in (0.0, 0.9, 1.0):

        def induce(mdp, final, gamma=gamma):
            return backward_induction(mdp, T, gamma, final_value=final, temperature=temperature)

        exact, found = (
            family.exact(gamma, temperature=temperature),
            each(induce, family.mdp(), finals),
        )
        for name, truth, final, sol in zip(family.names, exact, finals, found, strict=True):
            v = truth.finite(T, final)
            error = truth.distance(sol.v, v)
            loss = 0 if temperature else truth.distance(truth.finite(T, final, sol.policy), v)
            if not (sol.converged and error <= sol.error_bound and loss <= sol.loss_bound):
                faults.append(f"{name}, gamma {gamma}: error {error:.3g}, loss {loss:.3g}, {sol}")
    no_faults(faults)


def stages():
    return map(np.array, zip(*(random_mdp(seed) for seed in range(T)), strict=True))


def test_rewards_and_transitions_that_vary_with_time():
    (Ps, Rs), mask = stages(), np.arange(18).reshape(6, 3) % 4 > 0
    mdp = MDP(*random_mdp(), mask=mask)
    sol = backward_induction(mdp, T, 0.9, rewards=Rs, transitions=Ps, keep_q=True)
    first = backward_induction(mdp, T, 0.9, rewards=Rs, transitions=Ps, first_only=True)
    v = np.zeros(6)
    assert_close(sol.v[T], v)
    for t in reversed(range(T)):
        q = np.where(mask, backup(Ps[t], Rs[t], v, 0.9), -np.inf)
        v = q.max(1)
        assert_close((sol.v[t], sol.q[t], sol.policy[t]), (v, q, q.argmax(1)))
    assert_close((first.v, first.q, first.policy), (v, q, q.argmax(1)))


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("varies", [False, True])
def test_a_given_policy(stochastic, varies):
    P, R = random_mdp()
    probs = random_policy(np.random.default_rng(0), np.zeros((T if varies else 1, 6, 3)))
    probs = probs if stochastic else np.eye(3)[probs.argmax(-1)]
    policy = probs if stochastic else probs.argmax(-1)
    sol = backward_induction(MDP(P, R), T, policy=policy if varies else policy[0])
    v = np.zeros(6)
    for t in reversed(range(T)):
        v = (probs[t * varies] * backup(P, R, v, 1)).sum(1)
        np.testing.assert_allclose(sol.v[t], v, rtol=0, atol=float(sol.error_bound))


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_a_final_state_that_is_ruled_out(temperature, precision):
    mdp, final = MDP(moves([[0, 1], [1, 1]]), [[1, 0], [0, 0]]), np.array([-np.inf, 0])
    sol = backward_induction(mdp, 3, final_value=final, temperature=temperature)
    # The ways of leaving at step 0, 1 or 2, each with free choices afterwards.
    v = np.log(4 + 2 * np.e + np.e**2) if temperature else 2
    assert abs(float(sol.v[0, 0]) - v) <= sol.error_bound + 1e-15
    assert sol.policy[2, 0] == 1
    assert sol.v[3, 0] == -np.inf


def test_a_million_steps_do_not_pile_up_rounding(precision):
    sol = backward_induction(MDP([[[1]]], [[0.1]]), 10**6, first_only=True)
    assert abs(float(sol.v[0]) - 1e5) <= sol.error_bound < 1e5 * np.finfo(precision).eps ** 0.5


def test_no_steps():
    sol = backward_induction(MDP(*random_mdp()), 0, final_value=np.arange(6.0))
    assert sol.v.tolist() == [[0, 1, 2, 3, 4, 5]]
    assert sol.policy.shape == (0, 6)


def test_the_first_step_alone_stores_no_other():
    S, steps = 200, 5000
    P, R = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(S, 2, S), (S, 2)])
    first = quick_jit(lambda P, R: backward_induction(MDP(P, R), steps, first_only=True))
    memory = first.lower(P, R).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4 * S * steps / 4


def test_a_bad_step_is_named():
    Ps, Rs = stages()
    Ps[7, 2, 1] *= 0.5
    with pytest.raises(ValueError, match=r"step 7, state 2, action 1.*0\.5"):
        backward_induction(
            MDP(Ps[0], Rs[0], mask=Rs[0] > 0), T, 0.9, rewards=Rs, transitions=Ps, keep_q=True
        )


def test_action_values_are_kept_only_on_request():
    sol = backward_induction(MDP(*random_mdp()), 0, final_value=np.zeros(6))
    with pytest.raises(AttributeError, match="keep_q"):
        _ = sol.optimal_actions
