"""Chances, policies that must end, and several gains, against every policy of small models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from benchmarks.protocols import layered
from jaxdp import MDP, ConvergenceError, Status
from tests.families import moves
from tests.oracles import chain_of, every_policy, long_run

TOLERANCE = {"float32": 1e-3, "float64": 1e-7}
S, A, MODELS = 6, 2, 150


@functools.cache
def tangles():
    """Few moves each, so that there are loops, traps and several end components."""
    rng = np.random.default_rng(0)
    P = np.zeros((MODELS, S, A, S))
    for n, s, a in np.ndindex(P.shape[:3]):
        successors = np.clip(s + rng.integers(-1, 3, rng.integers(1, 3)), 0, S - 1)
        np.add.at(P[n, s, a], successors, rng.uniform(0.1, 1, len(successors)))
    P[::3, 3] = np.eye(S)[3]
    allowed = (rng.random((MODELS, S, A)) < 0.85) | (np.arange(A) == 0)
    R = np.where(allowed, rng.choice([0, 0, 0, -1, -2.5, -0.1], allowed.shape), -np.inf)
    return P / P.sum(-1, keepdims=True), R


def stopped(chains, ends):
    return np.where(ends[:, None], np.eye(S), chains)


def chances(chains, goal, avoid):
    """Exact at 0 and 1."""
    found = long_run(stopped(chains, goal | avoid)) @ goal
    return np.where(found < 1e-12, 0, np.where(found > 1 - 1e-12, 1, found))


GOAL, AVOID = np.arange(S) == S - 1, np.arange(S) == 1


@pytest.mark.parametrize("minimize", [False, True])
def test_reach(precision, minimize):
    P, R = tangles()
    reach = functools.partial(jaxdp.reach, goal=GOAL, avoid=[1], minimize=minimize)
    solutions = jax.device_get(jax.jit(jax.vmap(reach))(MDP(P, R)).check())
    for n in range(MODELS):
        every = chances(every_policy(P[n], R[n])[0], GOAL, AVOID)
        truth, v = every.min(0) if minimize else every.max(0), solutions.v[n]
        assert_allclose(v, truth, TOLERANCE[precision])
        assert_array_equal(v == 1, truth == 1)
        assert abs(v - truth).max() <= solutions.error_bound[n] + 1e-14 < np.inf
        followed = chances(chain_of(P[n], R[n], solutions.policy[n])[0], GOAL, AVOID)
        assert_allclose(followed, truth, TOLERANCE[precision])
        assert np.take_along_axis(
            solutions.optimal_actions[n], solutions.policy[n, :, None], 1
        ).all()
    assert len(np.unique(solutions.v)) > 20


@pytest.mark.parametrize("minimize", [False, True])
def test_reach_in_time(precision, minimize):
    (P, R), T = tangles(), 5
    reach = functools.partial(jaxdp.reach, goal=GOAL, avoid=AVOID, minimize=minimize, horizon=T)
    solutions = jax.jit(jax.vmap(reach))(MDP(P, R)).check()
    best = followed = np.broadcast_to(GOAL * 1.0, (MODELS, S))
    for t in reversed(range(T)):
        q, taken = (np.einsum("nsat,nt->nsa", P, v) for v in (best, followed))
        q = np.where(R == -np.inf, np.nan, q)
        best = np.where(GOAL | AVOID, GOAL, np.nanmin(q, 2) if minimize else np.nanmax(q, 2))
        taken = np.take_along_axis(taken, np.asarray(solutions.policy[:, t, :, None]), 2)[..., 0]
        followed = np.where(GOAL | AVOID, GOAL, taken)
        assert_allclose(solutions.v[:, t], best, TOLERANCE[precision])
        assert_allclose(followed, best, TOLERANCE[precision])
        assert_array_equal(solutions.v[:, t] == 1, best > 1 - 1e-12)


def test_the_option_to_wait_slows_nothing(float64):
    states = np.arange(200)
    successors = np.clip(states[:, None, None] + [[0, 0], [-1, 1]], 0, 199)
    ruin = MDP(jaxdp.Sparse(successors, np.full(successors.shape, 0.5)), np.zeros(200))
    solution = jaxdp.reach(ruin, [199], avoid=[0])
    assert_allclose(solution.v, states / 199, 1e-7)
    assert solution.iterations < 10


def test_a_tiny_risk_is_not_certainty():
    P = np.zeros((3, 2, 3))
    P[0, 0], P[0, 1], P[1, :, 1], P[2, :, 2] = [0, 1, 1e-20], [0.5, 0.5, 0], 1, 1
    mdp = MDP(P, np.zeros((3, 2)))
    safest, riskiest = (jaxdp.reach(mdp, [1], minimize=x) for x in (False, True))
    assert (safest.v[0], safest.policy[0]) == (1, 1)
    assert 0.9999 < riskiest.v[0] < 1


@pytest.mark.parametrize("horizon", [None, 40])
@pytest.mark.slow
def test_the_slope_of_a_chance(float64, horizon):
    def chance(p):
        successors = np.clip(np.arange(5)[:, None, None] + [-1, 1], 0, 4)
        mdp = MDP(
            jaxdp.Sparse(successors, jnp.broadcast_to(jnp.stack([1 - p, p]), (5, 1, 2))),
            np.zeros(5),
        )
        return jaxdp.reach(
            mdp, [4], avoid=[0], minimize=True, horizon=horizon, first_only=bool(horizon)
        ).v[2]

    ruin = jax.value_and_grad(lambda p: p**2 / (p**2 + (1 - p) ** 2))(0.3)
    assert_allclose(jax.jit(jax.value_and_grad(chance))(0.3), ruin, 1e-5)


@pytest.mark.slow
def test_a_sure_thing_has_a_slope():
    def chance(slip):
        P = jnp.eye(3).at[0].set(jnp.array([0, 1 - slip, slip]))[:, None]
        return jaxdp.reach(MDP(P, np.zeros(3), terminal=[2]), [1]).v[0]

    assert_allclose(jax.jit(jax.vmap(jax.grad(chance)))(jnp.array([0, 0.5, 1])), -1, 1e-5)


def totals_if_ending(chains, rewards):
    is_sure = chances(chains, GOAL, GOAL) == 1
    counted = is_sure & ~GOAL
    v = np.linalg.solve(np.eye(S) - chains * counted[..., None], (rewards * counted)[..., None])
    return np.where(is_sure, v[..., 0], -np.inf)


@pytest.mark.slow
def test_must_end(precision):
    P, R = tangles()
    solve = jax.jit(jax.vmap(lambda mdp: jaxdp.solve(mdp, 1.0, must_end=True)))
    solutions = jax.device_get(solve(MDP(P, R, terminal=GOAL)).check())
    for n in range(MODELS):
        truth = totals_if_ending(*every_policy(P[n], R[n])).max(0)
        followed = totals_if_ending(*chain_of(P[n], R[n], solutions.policy[n]))
        assert_allclose(solutions.v[n], truth, 0, solutions.error_bound[n] + 1e-13)
        assert_allclose(solutions.v[n], truth, TOLERANCE[precision], 1e-13)
        assert_allclose(followed, truth, TOLERANCE[precision], 1e-13)
    assert 0.1 < np.isinf(solutions.v).mean() < 0.9


@pytest.mark.slow
def test_what_counts_as_an_end():
    P = moves([[0, 1], [1, 1], [2, 2]])
    mdp = MDP(P, [[0, -1], [0, 0], [5, 5]])
    assert jaxdp.solve(mdp, 1.0, must_end=True).v.tolist() == [-1, 0, -np.inf]
    assert jaxdp.evaluate(mdp, [0, 0, 0], 1.0, must_end=True).v.tolist() == [-np.inf, 0, -np.inf]
    unflagged = mdp.replace(terminal=np.zeros(3, bool))  # as `stack` may make it
    assert jaxdp.solve(unflagged, 1.0, must_end=True).v.tolist() == [-1, 0, -np.inf]
    with pytest.raises(ConvergenceError, match="UNBOUNDED"):
        jaxdp.solve(mdp.replace(R=[[1, -1], [0, 0], [5, 5]]), 1.0, must_end=True)


@pytest.mark.slow
def test_rooms_that_may_not_stop_behind_a_long_wait(precision):
    """Three free rooms of two states, with a toll at each door; the wait is for the last resort."""
    P, R, leak = (
        np.zeros((9, 2, 9)),
        np.zeros((9, 2)),
        {"float32": 1e-6, "float64": 1e-14}[precision],
    )
    for door in 0, 2, 4:
        P[door, :, door + 1] = P[door + 1, 0, door] = P[door + 1, 1, door + 2] = 1
        R[door + 1, 1] = -1
    P[6, :, 6], P[7, :, 8], P[8, :, 7], P[8, :, 0] = 1, 1, 1 - leak, leak
    solution = jaxdp.solve(MDP(P, R, terminal=[6]), 1.0, must_end=True)
    assert_allclose(solution.v, [-3, -3, -2, -2, -1, -1, 0, -3, -3], TOLERANCE[precision])


@pytest.mark.slow
def test_several_gains(precision):
    P, R = tangles()
    scales = 10.0 ** np.random.default_rng(1).choice([0, 0, -4, 3], (MODELS, S, 1))
    R = np.where(R == -np.inf, R, abs(R) * scales)
    solve = jax.jit(jax.vmap(lambda mdp: jaxdp.solve_average(mdp, multichain=True)))
    solutions = jax.device_get(solve(MDP(P, R)).check())
    for n in range(MODELS):
        chains, rewards = every_policy(P[n], R[n])
        limit = long_run(chains)
        truth = np.einsum("nst,nt->ns", np.where(limit > 1e-14, limit, 0), rewards).max(0)
        gain, bias = solutions.gain[n], solutions.v[n].astype(float)
        assert_allclose(gain, truth, TOLERANCE[precision])
        assert abs(gain - truth).max() <= solutions.error_bound[n] + 1e-14 * truth.max() < np.inf
        chain, reward = chain_of(P[n], R[n], solutions.policy[n])
        assert_allclose(long_run(chain) @ reward, truth, TOLERANCE[precision], 1e-12)
        slack = TOLERANCE[precision] * (abs(bias).max() + truth.max())
        assert_allclose(gain + bias, reward + chain @ bias, 0, slack)
    assert (np.ptp(solutions.gain, axis=1) > 0).mean() > 0.3


def test_three_gains():
    mdp = MDP(moves([[0, 1], [1, 2], [2, 2]]), [[3, 1], [0, 1], [2, 2]])
    solution = jaxdp.solve_average(mdp, multichain=True)
    assert_allclose(solution.gain, [3, 2, 2], 1e-6)
    assert solution.policy.tolist() == [0, 1, 0] and solution.gain_bounds[0].shape == (3,)
    assert "multichain=True" in Status.GAIN_VARIES.advice


@pytest.mark.slow
def test_several_gains_against_linear_programming(float64):
    """Puterman's program (9.3.1), on a model that has an order."""
    rng = np.random.default_rng(3)
    model = layered(rng, 30, 10, back=0.7, kind="LRAmax").shuffled(rng)
    P, own = model.P.toarray(), np.eye(300)[model.states]
    rows = np.block([[P - own, 0 * own], [-own, P - own]])
    limits, weights = np.append(0 * model.rewards, -model.rewards), np.repeat([1, 0], 300)
    gain = scipy.optimize.linprog(weights, rows, limits, bounds=(None, None)).x[:300]
    assert len(np.unique(gain.round(6))) > 10
    assert_allclose(model.answer(model.mdp()), gain, 1e-6, 1e-9)


@pytest.mark.slow
def test_a_policy_with_several_classes_and_its_slopes(float64):
    rng = np.random.default_rng(4)
    support = np.kron([[1, 1, 1], [0, 1, 0], [0, 0, 1]], np.ones((2, 2)))[:, None]
    logits, R, policy = (
        rng.normal(size=(S, A, S)),
        rng.normal(size=(S, A)),
        rng.dirichlet([1, 1], S),
    )
    directions, weights = (rng.normal(size=x.shape) for x in (logits, R)), rng.normal(size=S)
    directions = tuple(directions)

    def transitions(logits, xp):
        return (counts := xp.exp(logits) * support) / counts.sum(-1, keepdims=True)

    def exact(step):
        x, rewards = (x + step * dx for x, dx in zip((logits, R), directions, strict=True))
        chain, rewards = chain_of(transitions(x, np), rewards, policy)
        return weights @ long_run(chain) @ rewards

    def ours(logits, R):
        mdp = MDP(transitions(logits, jnp), R)
        return weights @ jaxdp.solve_average(mdp, policy=policy, multichain=True).gain

    value, slopes = jax.jit(jax.value_and_grad(ours, (0, 1)))(logits, R)
    assert_allclose(value, exact(0), 1e-8)
    slope = sum(map(np.vdot, slopes, directions))
    assert_allclose(slope, (exact(1e-5) - exact(-1e-5)) / 2e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda mdp: jaxdp.reach(mdp, [7]), "goal must be 3 bools, or states from 0 to 2"),
        (lambda mdp: jaxdp.reach(mdp, [0], avoid=[True]), "avoid must have shape"),
        (lambda mdp: jaxdp.reach(mdp, [0], horizon=-1), "horizon must be a whole number"),
        (lambda mdp: jaxdp.reach(mdp, [0], horizon=2, tol=0.1), "takes no tol"),
        (lambda mdp: jaxdp.solve(mdp, 0.9, must_end=True), "gamma must be 1"),
        (lambda mdp: jaxdp.solve_average(mdp, multichain=True, trace=3), "takes no trace"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call(jaxdp.problems.forest())
