"""Long-run average reward: a bracket that holds, or a clear refusal."""

import numpy as np
import pytest
from scipy.optimize import linprog

import jaxdp
from jaxdp import MDP, ConvergenceError, Status
from tests.families import (
    assert_close,
    assorted,
    each,
    in_precisions,
    moves,
    no_faults,
    outcome,
    padded,
    random_mdp,
    random_policy,
)
from tests.oracles import Exact, backup


def bias_swamps(gain, P, R, dtype):
    """Whether rounding the optimal bias alone costs the gain half of its digits."""
    bias = np.ptp(Exact(P, R, 1 - 1e-12).optimal)
    return float(bias) * np.finfo(dtype).eps ** 0.5 > abs(gain[0])


def faults_in(family, gains, solutions, optimising):
    rows = zip(family.names, family.exact(average=True), gains, solutions, strict=True)
    for i, (name, truth, gain, sol) in enumerate(rows):
        if not sol.converged:
            if truth.distance(gain, gain[0]) > 0:
                right = sol.status == Status.GAIN_VARIES
            else:
                swamped = optimising and bias_swamps(gain, family.P[i], family.R[i], sol.v.dtype)
                right = swamped and sol.status == Status.PRECISION
            if not right:
                yield f"{name}: {outcome(sol)}, but the gain is {gain.astype(float)[:5]}"
        elif not (error := truth.distance(sol.gain, gain)) <= sol.error_bound < np.inf:
            yield f"{name}: error {error:.3g} > {sol.error_bound:.3g}"
        elif optimising and not (loss := truth.loss(sol.policy)) <= sol.loss_bound:
            yield f"{name}: loss {loss:.3g} > {sol.loss_bound:.3g}"


@in_precisions("shape", [(5, 3, 3), (28, 2, 1)], float64=[(5, 3, 3)])
def test_right_or_rightly_refused(shape, precision):
    family = assorted(*shape)
    gains = [truth.optimal for truth in family.exact(average=True)]
    found = each(jaxdp.solve_average, family.mdp(), max_iterations=5000)
    no_faults(list(faults_in(family, gains, found, True)))


def test_a_given_policy():
    family = assorted(5, 3, 3)
    policies = random_policy(np.random.default_rng(0), family.R)
    exact = family.exact(average=True)
    gains = [truth.of(policy) for truth, policy in zip(exact, policies, strict=True)]
    found = each(
        lambda mdp, policy: jaxdp.solve_average(mdp, policy=policy), family.mdp(), policies
    )
    no_faults(list(faults_in(family, gains, found, False)))


@pytest.mark.parametrize("cap", [0, 1, 2])
def test_the_bracket_holds_for_a_stopped_run(cap, precision):
    family = assorted(5, 3, 3)
    found = each(jaxdp.solve_average, family.mdp(), max_iterations=cap, strict=False)
    for name, truth, sol in zip(family.names, family.exact(average=True), found, strict=True):
        assert truth.error(sol.gain) <= sol.error_bound < np.inf, name


def test_against_linear_programming(precision):
    P, R = random_mdp()
    sol = jaxdp.solve_average(MDP(P, R))
    balance = np.repeat(np.eye(6), 3, 1) - P.reshape(18, 6).T
    best = linprog(-R.ravel(), A_eq=np.vstack([balance, np.ones(18)]), b_eq=np.eye(7)[6])
    low, high = sol.gain_bounds
    assert low - 1e-12 <= -best.fun <= high + 1e-12
    np.testing.assert_array_equal(sol.policy, best.x.reshape(6, 3).argmax(1))
    assert sol.v[0] == 0
    q = backup(P, R, np.asarray(sol.v), 1) + best.fun
    assert_close((sol.q, sol.v), (q, q.max(1)), precision, factor=10)


LEAK = 1e-5
HARD = {
    "periodic": (moves([[1], [0]]), [[1], [0]], 0.5),
    "a periodic loop beats staying": (moves([[0, 1], [0, 0]]), [[1, 0], [3, 3]], 1.5),
    "slow mixing": ([[[1 - LEAK, LEAK]], [[3 * LEAK, 1 - 3 * LEAK]]], [[1], [0]], 0.75),
    "the greedy policy has three classes": (
        moves([[0, 1], [1, 2], [2, 0]]),
        [[1, -9], [2, -9], [3, -9]],
        3,
    ),
    "two classes with one gain": (moves([[0], [2], [1]]), [[1], [0], [2]], 1),
    "gains and costs cancel": (moves([[1], [0]]), [[1], [-1]], 0),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_case(case, precision):
    P, R, gain = HARD[case]
    sol = jaxdp.solve_average(MDP(*padded(P, R)))
    assert abs(float(sol.gain) - gain) <= sol.error_bound < 0.01
    assert Exact(*padded(P, R), average=True).loss(sol.policy) == 0


def test_a_gain_that_differs_between_states_is_refused(precision):
    mdp = MDP(*padded(moves([[0, 0], [1, 1], [0, 1]]), [[0, 0], [1, 1], [5, 0]]))
    with pytest.raises(ConvergenceError, match="gain differs between states"):
        jaxdp.solve_average(mdp)
