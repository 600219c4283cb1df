"""The named solvers make the textbook's iterates, and relate as the textbook says."""

import chex
import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, Status
from tests import families
from tests.families import (
    Family,
    assert_close,
    assert_within_bound,
    masked,
    members,
    padded,
    random_mdp,
)
from tests.oracles import backup, chain_of, policy_values

GAMMA, ROWS, S, A = 0.9, 8, 6, 3
rng = np.random.default_rng(4)
FAMILY = Family.of(
    (kind.__name__, kind(rng, S, A), masked(rng, rng.normal(size=(S, A))))
    for kind in families.TRANSITIONS * 4
)
MODELS = list(zip(FAMILY.P, FAMILY.R, strict=True))
WORST = np.where(-np.inf < FAMILY.R, FAMILY.R, np.inf).argmin(-1)
START = np.array([policy_values(*m, p, GAMMA) for m, p in zip(MODELS, WORST, strict=True)])


def traces(solver, **arguments):
    """Each model's trace, stacked. An array has a row for each model."""

    def run(i):
        own = {name: x[i] if np.ndim(x) else x for name, x in arguments.items()}
        return solver(MDP(*MODELS[i]), gamma=GAMMA, trace=ROWS, **own).trace

    return jax.tree.map(lambda *rows: np.stack(rows), *map(run, range(len(MODELS))))


def swept(in_place=False):
    return traces(jaxdp.value_iteration, v0=START, in_place=in_place)


def truncated(sweeps, in_place=False):
    return traces(jaxdp.truncated_policy_iteration, v0=START, sweeps=sweeps, in_place=in_place)


def improved():
    return traces(jaxdp.policy_iteration, v0=START)


def sweep(P, R, v, in_place=False):
    new = v.copy()
    for s in range(S):
        new[s] = backup(P[s], R[s], new if in_place else v, GAMMA).max()
    return new


def iterates(step, starts=START):
    rows = []
    for (P, R), v in zip(MODELS, starts, strict=True):
        rows.append([v := step(P, R, v) if k else v for k in range(ROWS)])
    return np.array(rows)


@pytest.mark.parametrize("in_place", [False, True])
def test_value_iteration(in_place, float64):
    trace = swept(in_place)
    assert_close(trace.v, iterates(lambda P, R, v: sweep(P, R, v, in_place)), "float64")
    q = FAMILY.R[:, None] + GAMMA * np.einsum("nsat,nkt->nksa", FAMILY.P, trace.v)
    np.testing.assert_array_equal(trace.policy, q.argmax(-1))
    assert_close(trace.residual, abs(q.max(-1) - trace.v).max(-1), "float64")


@pytest.mark.parametrize("in_place", [False, True])
def test_truncated_policy_iteration(in_place, float64):
    def step(P, R, v):
        chain, rewards = chain_of(P, R, backup(P, R, v, GAMMA).argmax(1))
        for _ in range(3):
            v = sweep(chain[:, None], rewards[:, None], v, in_place)
        return v

    assert_close(truncated(3, in_place).v, iterates(step), "float64")


def test_policy_iteration_improves_every_state(float64):
    def step(P, R, v):
        return policy_values(P, R, backup(P, R, v, GAMMA).argmax(1), GAMMA)

    v = improved().v
    assert_close(v, iterates(step), "float64")
    assert (np.diff(v, axis=1) >= -1e-12).all()
    assert (np.diff(v, axis=1) > 0.1).any()


def test_truncation_spans_value_and_policy_iteration(float64):
    lowest, highest = swept().v, improved().v
    assert_close(truncated(1).v, lowest, "float64")
    assert_close(truncated(400).v, highest, "float64")
    between = truncated(3).v
    assert (lowest <= between + 1e-9).all()
    # Later on the two may follow different policies, and either may lead.
    assert (between[:, :2] <= highest[:, :2] + 1e-9).all()


@pytest.mark.parametrize("stochastic", [False, True])
def test_policy_evaluation(stochastic):
    policies = families.random_policy(np.random.default_rng(0), FAMILY.R) if stochastic else WORST
    trace = traces(jaxdp.policy_evaluation, policy=policies)
    for (P, R), policy, rows in zip(MODELS, policies, trace.v, strict=True):
        chain, rewards = chain_of(P, R, policy)
        terms = [np.linalg.matrix_power(GAMMA * chain, k) @ rewards for k in range(ROWS - 1)]
        assert_close(rows, np.cumsum([np.zeros(S), *terms], 0))


def test_the_first_policy_is_evaluated_first_and_keeps_its_ties():
    P, R = random_mdp()
    policy0 = np.array([2, 1, 0, 2, 1, 0])
    sol = jaxdp.policy_iteration(MDP(P, R), GAMMA, policy0=policy0, trace=ROWS)
    np.testing.assert_array_equal(sol.trace.policy[0], policy0)
    assert_close(sol.trace.v[1], policy_values(P, R, policy0, GAMMA))
    assert sol.iterations < ROWS - 1
    for rows in sol.trace:
        assert (rows[sol.iterations :] == rows[-1]).all()
    tied = jaxdp.policy_iteration(MDP(P, np.ones_like(R)), GAMMA, policy0=policy0, trace=ROWS)
    np.testing.assert_array_equal(tied.policy, policy0)


def test_a_cap_is_kept_and_shows_that_very_iterate():
    mdp = MDP(*padded([[[1]]], [[1]]))
    sol = jaxdp.value_iteration(mdp, 0.5, max_iterations=3, trace=40, strict=False)
    np.testing.assert_allclose(sol.trace.v[:5, 0], [0, 1, 1.5, 1.75, 1.75], rtol=1e-6)
    np.testing.assert_allclose(sol.v, 1.75, rtol=1e-6)
    assert (sol.status, sol.iterations) == (Status.MAX_ITERATIONS, 3)
    assert 0.25 <= sol.error_bound < 0.26


@pytest.mark.parametrize("cap", [3, 50, 51, 60, 1000])
def test_a_cap_has_one_meaning(cap):
    one = MDP(*padded([[[1]]], [[1]]))
    for solver, sweeps in (jaxdp.value_iteration, 1), (families.SOLVERS["truncated"], 5):
        sol = solver(one, 0.999, max_iterations=cap, strict=False)
        np.testing.assert_allclose(sol.v, 1000 * (1 - 0.999 ** (sweeps * cap)), rtol=1e-4)
        assert (sol.status, sol.iterations) == (Status.MAX_ITERATIONS, cap)
        assert_within_bound(solver(one, 0.999, max_iterations=cap), [1000])


def test_a_strict_run_stops_once_its_bounds_locate_the_answer():
    forest = jaxdp.problems.forest()
    capped, free = (jaxdp.value_iteration(forest, 0.99, max_iterations=k) for k in (50, None))
    chex.assert_trees_all_equal(capped, free)
    assert capped.iterations < 10


def test_an_iterate_within_the_default_tolerance_is_still_the_one_asked_for():
    one = MDP(*padded([[[1]]], [[1]]))
    sol = jaxdp.value_iteration(one, 0.99, max_iterations=1000, strict=False)
    np.testing.assert_allclose(sol.v, 100 * (1 - 0.99**1000), rtol=1e-5)
    assert (sol.status, sol.iterations) == (Status.CONVERGED, 1000)


def test_a_traced_run_goes_on_until_the_iterate_itself_is_within_tol():
    sol = jaxdp.value_iteration(MDP(*padded([[[1]]], [[1]])), 0.5, tol=1e-3, trace=40)
    assert sol.converged
    expected = 2 - 2 * 0.5 ** np.minimum(np.arange(40), 11)
    np.testing.assert_allclose(sol.trace.v[:, 0], expected, rtol=1e-6)


def test_single_steps(precision):
    policies = families.random_policy(np.random.default_rng(0), FAMILY.R)

    def steps(mdp, v, probs, actions):
        q = jaxdp.q_values(mdp, v, GAMMA)
        given = [jaxdp.bellman(mdp, v, GAMMA, policy) for policy in (None, probs, actions)]
        return q, jaxdp.greedy(q), *given, jaxdp.bellman(mdp, v, GAMMA, temperature=0.5)

    found = members(jax.jit(jax.vmap(steps))(FAMILY.mdp(), START, policies, WORST))
    for (P, R), v, probs, actions, got in zip(MODELS, START, policies, WORST, found, strict=True):
        q = backup(P, R, v, GAMMA)
        mean = (probs * np.where(probs > 0, q, 0)).sum(1)
        soft = 0.5 * np.logaddexp.reduce(q / 0.5, axis=1)
        assert_close(got, (q, q.argmax(1), q.max(1), mean, q[range(S), actions], soft), precision)


def test_single_steps_see_terminal_states_as_worth_nothing():
    P, R = random_mdp()
    ends = np.arange(S) == 2
    q = np.where(ends[:, None], 0, backup(P, R, np.where(ends, 0, START[0]), GAMMA))
    assert_close(jaxdp.q_values(MDP(P, R, terminal=ends), START[0], GAMMA), q)


def test_greedy_takes_the_lowest_of_tied_actions():
    q = np.array([[0.1 + 0.2, 0.3, 0], [0, 1, 1 + 1e-7], [-np.inf, -5, -5], [1, np.nan, 0]])
    assert jaxdp.greedy(q).tolist() == [0, 1, 1, -1]
