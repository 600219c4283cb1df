"""Robust and risk-averse solves, against convex programming and extended precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special

import jaxdp
from jaxdp import MDP, ConvergenceError, Status, risk
from tests import families
from tests.families import SOLVERS, assert_close, assert_within_bound, in_precisions, no_faults
from tests.risk_oracles import action_values, values, worst

p4, z4 = np.array([0.4, 0.3, 0.1, 0.2]), np.array([1.0, 2, 5, 4])
MEASURES = {
    "L1": lambda P: risk.L1(0.3),
    "L1 anywhere": lambda P: risk.L1(0.2, optimistic=True, anywhere=True),
    "Interval": lambda P: risk.Interval(0.7 * P - 0.01, 1.2 * P + 0.05),
    "CVaR": lambda P: risk.CVaR(0.4),
    "KL": lambda P: risk.KL(0.1),
    "Entropic": lambda P: risk.Entropic(2.0),
}


def one_step(measure, z=z4, p=p4):
    mdp = MDP(np.broadcast_to(p, (len(p), 1, len(p))), np.zeros(len(p)))
    return jaxdp.q_values(mdp, z, 1.0, risk=measure)[0, 0]


def test_known_answers(precision):
    bounds = [np.broadcast_to(p4 + x, (4, 1, 4)) for x in (-0.1, 0.1)]
    for measure, answer in [
        (risk.L1(1), 1.1),
        (risk.L1(2), 1),
        (risk.L1(np.inf), 1),
        (risk.L1(0.4, optimistic=True), 3.1),
        (risk.Interval(*bounds), 1.7),
        (risk.Linf(0.1), 1.7),
        (risk.CVaR(0.5), 1.2),
        (risk.CVaR(0.8), 1.75),
        (risk.Entropic(1), 1.64979499),
        (risk.Entropic(1e30), 1),
        (risk.Entropic(-1e30), 5),
        (risk.KL(0.1), 1.70962029),
        (risk.KL(1), 1),
    ]:
        assert one_step(measure) == pytest.approx(answer, rel=1e-6), measure


def test_the_oracle_against_convex_programming():
    rng = np.random.default_rng(0)
    for p, z in zip(rng.dirichlet(np.ones(5), 5), rng.normal(size=(5, 5)), strict=True):
        simplex, eye = {"A_eq": np.ones((1, 5)), "b_eq": [1]}, np.eye(5)
        for measure, low, high in (
            (risk.CVaR(0.3), 0 * p, p / 0.3),
            (risk.Linf(0.1), p - 0.1, p + 0.1),
        ):
            found = scipy.optimize.linprog(z, **simplex, bounds=np.stack([low, high], 1).clip(0))
            assert worst(measure, z, p)[0] == pytest.approx(found.fun)
        ball = np.block([[eye, -eye], [-eye, -eye], [0 * p, np.ones(5)]]), np.r_[p, -p, 0.5]
        found = scipy.optimize.linprog(np.r_[z, 0 * z], *ball, [np.r_[np.ones(5), 0 * p]], [1])
        assert worst(risk.L1(0.5), z, p)[0] == pytest.approx(found.fun)
        rules = [
            {"type": "eq", "fun": lambda q: q.sum() - 1},
            {"type": "ineq", "fun": lambda q, p=p: 0.1 - scipy.special.rel_entr(q, p).sum()},
        ]
        found = scipy.optimize.minimize(
            z.dot, p, bounds=[(1e-9, 1)] * 5, constraints=rules, tol=1e-12
        )
        assert worst(risk.KL(0.1), z, p)[0] == pytest.approx(found.fun, abs=1e-6)


@pytest.mark.parametrize("outcomes", [5, 40, 300])
def test_each_measure_rounds_within_its_bound(outcomes, precision):
    rng, shape = np.random.default_rng(0), (600, outcomes)
    p = rng.gamma(10.0 ** rng.uniform(-1.5, 1, (600, 1)), size=shape) * (rng.random(shape) < 0.8)
    p[:, 0] += 1e-3
    p[p < 1e-30] = 0  # JAX takes subnormal numbers as 0
    p = (p / p.sum(1, keepdims=True)).astype(precision)
    z = rng.normal(size=shape) * 10.0 ** (rng.integers(-6, 3, shape) * (rng.random((600, 1)) < 0.5))
    z = (
        np.where(rng.random((600, 1)) < 0.2, z.round(), z) + rng.choice([0, 0, 100], (600, 1))
    ).astype(precision)
    for kind, low, high in (
        (risk.L1, -7, 0.4),
        (risk.CVaR, -5, 0),
        (risk.KL, -9, 1),
        (risk.Entropic, -8, 6),
        (risk.Linf, -5, 0),
    ):
        measure = kind((10 ** rng.uniform(low, high, 600)).astype(precision))
        found = jax.jit(jax.vmap(lambda measure, z, p: measure(z, p)))(measure, z, p)
        allowed = (
            measure.error(outcomes)
            * np.finfo(precision).eps
            / 2
            * abs(z).max(1, where=p > 0, initial=0)
        )
        assert (abs(np.array(found) - worst(measure, z, p)[0]) <= allowed).all(), kind


@in_precisions("name", MEASURES, float64=["L1", "KL"])
def test_values_and_policies_are_within_their_bounds(name, precision):
    family, faults = families.assorted(6, 3, 1), []
    gammas = np.resize([0.5, 0.875, 1 - 2.0**-7, 1 - 2.0**-9, 0], len(family.P))
    measure = MEASURES[name](family.P)
    axes = 0 if measure.is_by_outcome else None

    def solve(mdp, gamma, measure):
        return jaxdp.solve(mdp, gamma, risk=measure)

    sols = jax.vmap(solve, (0, 0, axes))(family.mdp(), gammas, measure)
    problem = measure, family.P, family.R, gammas[:, None, None]
    exact = values(*problem, np.nan_to_num(sols.v))
    earned = values(*problem, exact, policy=np.eye(3)[np.asarray(sols.policy)])
    for member, sol, v, own in zip(
        family.names, families.members(sols), exact, earned, strict=True
    ):
        if not sol.converged:
            faults.append(f"{member}: {families.outcome(sol)}")
        elif not abs(sol.v - v).max() <= sol.error_bound < np.inf:
            faults.append(f"{member}: off by {abs(sol.v - v).max()}, beyond {sol.error_bound}")
        elif (v - own).max() > sol.loss_bound:
            faults.append(f"{member}: loses {(v - own).max()}, beyond {sol.loss_bound}")
    no_faults(faults)


def test_outcomes_that_differ_by_little_more_than_rounding():
    rng, measure, p = np.random.default_rng(0), risk.KL(0.1), np.float32([0.3, 0.3, 0.4, 0])
    z = np.float32(1e4 + 10 ** rng.uniform(-5, 0, (2000, 4)) * rng.choice([-1, 0, 1], (2000, 4)))
    found = jax.jit(jax.vmap(lambda z: measure(z, jnp.asarray(p))))(z)
    np.testing.assert_allclose(found, worst(measure, z, p)[0].astype(float), 3e-7)


@pytest.mark.slow
def test_no_risk_is_the_plain_solve():
    mdp = jaxdp.problems.gridworld(["S...", ".H..", "...G"], slip=0.2)
    plain, P = jaxdp.solve(mdp, 0.9), mdp.P.probabilities
    for measure in risk.L1(0), risk.KL(0), risk.CVaR(1), risk.Entropic(0), risk.Interval(P, P):
        assert_close(jaxdp.q_values(mdp, plain.v, 0.9, risk=measure), plain.q)
    assert_close(jaxdp.solve(mdp, 0.9, risk=risk.L1(0)).v, plain.v)


def uneven(rng, S=40, A=2):
    """Mostly short rows and a few long ones, with a reward for each outcome."""
    kept = rng.random((S, A, S)) < np.where(rng.random((S, A, 1)) < 0.05, 0.9, 0.04)
    P = rng.random((S, A, S)) * kept + 0.3 * np.eye(S)[rng.integers(S, size=(S, A))]
    return P / P.sum(-1, keepdims=True), rng.normal(size=(S, A, S))


@pytest.mark.parametrize("name", ["L1", "Entropic"])
@pytest.mark.slow
def test_rewards_of_outcomes_terminal_values_and_long_rows(name):
    rng, measure = np.random.default_rng(0), MEASURES[name](None)
    (P, R), ends, d = uneven(rng), np.arange(40) < 2, rng.uniform(0.8, 1, (40, 2))
    dense = MDP(P, R, terminal=ends, terminal_value=np.r_[3, -2, np.zeros(38)], discount=d)
    assert dense.to_sparse().P.spill is not None
    exact = values(measure, P, R, 0.95 * d, dense.terminal_value, terminal=ends)
    for mdp in dense, dense.to_sparse():
        sol = jaxdp.solve(mdp, 0.95, risk=measure)
        assert_within_bound(sol, exact)
        if name == "L1":
            assert_close(
                jaxdp.evaluate(jaxdp.worst_case(mdp, sol.v, 0.95, measure), sol.policy, 0.95).v,
                sol.v,
            )
    for policy in sol.policy, families.random_policy(rng, d):
        probs = policy if policy.ndim == 2 else np.eye(2)[policy]
        own = values(measure, P, R, 0.95 * d, exact, probs, terminal=ends)
        assert_within_bound(jaxdp.evaluate(mdp, policy, 0.95, risk=measure), own)


@pytest.mark.slow
def test_intervals_for_a_model_from_scipy():
    P, R = uneven(np.random.default_rng(0))
    matrix, R = scipy.sparse.csr_array(P.reshape(80, 40)), R[..., 0]
    exact = values(risk.Interval(P / 2, 2 * P), P, R, 0.9, np.zeros(40))
    assert_within_bound(
        jaxdp.solve(MDP(matrix, R), 0.9, risk=risk.Interval(matrix / 2, 2 * matrix)), exact
    )


def other_kinds():
    rng = np.random.default_rng(0)
    shock, amounts = rng.dirichlet(np.ones(3), 3), rng.uniform(0, 3, (12, 4))
    steps = (
        *rng.integers(12, size=(1, 99)),
        rng.integers(4, size=99),
        rng.random(99),
        rng.integers(12, size=99),
    )

    def step(state, action, event):
        return (state + action * event) % 12, jnp.sin(1.0 * state * action) - event

    return {
        "shock": MDP(jaxdp.Exogenous(shock), rng.random((12, 4)), terminal=[5], terminal_value=2),
        "lottery": MDP(jaxdp.Exogenous(shock, *jaxdp.lottery(np.arange(4), amounts)), amounts),
        "prior": jaxdp.from_samples(*steps, prior=0.1),
        "function": jaxdp.from_function(step, 12, 4, np.arange(3), [0.5, 0.3, 0.2]),
    }


@pytest.mark.parametrize("kind", ["shock", "lottery", "prior", "function"])
@pytest.mark.slow
def test_every_kind_of_transitions(kind):
    mdp, measure = other_kinds()[kind], risk.L1(0.3, anywhere=kind != "function")
    if kind == "function":
        listed = mdp.to_sparse()
        z, p = listed.outcome_rewards.values, listed.P.probabilities
        sol = jaxdp.solve(mdp, 0.9, risk=measure)
        return assert_close(
            worst(measure, z + 0.9 * sol.v[listed.P.successors], p)[0].max(1), sol.v
        )
    start = np.zeros(12) if mdp.terminal is None else 2.0 * mdp.terminal
    for temperature in None, 0.5:
        exact = values(
            measure,
            np.asarray(mdp.to_dense().P),
            mdp.R,
            0.9,
            start,
            None,
            temperature,
            mdp.terminal,
        )
        assert_within_bound(jaxdp.solve(mdp, 0.9, risk=measure, temperature=temperature), exact)


@pytest.mark.slow
def test_job_search(float64):
    """McCall's model in QuantEcon's lecture, with Tauchen's (1986) chain for the log wage."""
    grid = np.linspace(-3, 3, 500) * 0.2 / np.sqrt(1 - 0.9**2)
    edges = np.r_[-np.inf, (grid[1:] + grid[:-1]) / 2, np.inf]
    shock, wages = np.diff(scipy.special.ndtr((edges - 0.9 * grid[:, None]) / 0.2)), np.exp(grid)
    R = np.stack([np.ones(500), wages / 0.01], 1)
    mdp = MDP(
        jaxdp.Exogenous(shock, np.zeros((500, 2), int)), R, discount=np.tile([1.0, 0], (500, 1))
    )
    for measure, least in (None, 2.111830), (risk.Entropic(0.1 / 0.99), 1.427389):
        policy = jaxdp.solve(mdp, 0.99, risk=measure).policy
        assert wages[policy.argmax()] == pytest.approx(least, abs=1e-6)


@pytest.mark.parametrize("solver", [*list(SOLVERS)[1:], "in place"])
def test_the_textbook_methods(solver):
    (P, R), measure = families.random_mdp(), risk.CVaR(0.5)
    solve = SOLVERS.get(solver, functools.partial(SOLVERS["truncated"], in_place=True))
    assert_within_bound(
        solve(MDP(P, R), 0.9, risk=measure), values(measure, P, R, 0.9, np.zeros(6))
    )


@pytest.mark.slow
def test_games_in_which_newtons_method_may_cycle():
    """With a radius of 2, the worst case picks any successor: a game on a graph."""
    rng = np.random.default_rng(0)
    P = np.array([families.branching(rng, 6, 3) for _ in range(3000)])
    R = rng.normal(size=P.shape) ** 3
    sols = jax.vmap(lambda P, R: jaxdp.solve(MDP(P, R), 0.99, risk=risk.L1(2.0)))(P, R).check()
    exact = values(risk.L1(2.0), P, R, 0.99, sols.v)
    assert (abs(np.array(sols.v) - exact).max(1) <= np.array(sols.error_bound)).all()


@pytest.mark.parametrize("radius", [1.0, 2.0])
def test_a_game_of_thousands_of_states(radius, float64):
    """Here Newton's steps alone do cycle. The answer is checked by its residual."""
    rng, measure = np.random.default_rng(0), risk.L1(radius)
    successors, p = rng.integers(3000, size=(3000, 8, 5)), rng.dirichlet(np.ones(5), (3000, 8))
    R = rng.random((3000, 8))
    v = np.array(jaxdp.solve(MDP(jaxdp.Sparse(successors, p), R), 0.99, risk=measure).v)
    assert abs((R + worst(measure, 0.99 * v[successors], p)[0]).max(1) - v).max() < 1e-8


@pytest.mark.parametrize("gamma", [0.9, 0.999, 1.0])
@pytest.mark.slow
def test_a_long_walk_is_right_in_every_state(gamma, precision):
    S = 300
    successors = (np.arange(S)[:, None, None] + np.array([[1, -1], [2, -1]])).clip(0, S - 1)
    p = np.broadcast_to([[0.9, 0.1], [0.6, 0.4]], successors.shape)
    R, measure = np.full((S, 2), -1.0 * (gamma > 0.9)), risk.L1(0.25)
    mdp = MDP(jaxdp.Sparse(successors, p), R, terminal=[S - 1], terminal_value=1.0)
    sol = jaxdp.solve(mdp, gamma, risk=measure)
    exact = values(measure, np.asarray(mdp.to_dense().P), R, gamma, sol.v, terminal=mdp.terminal)
    assert_within_bound(sol, exact)
    np.testing.assert_allclose(sol.v[:-3], exact[:-3].astype(float), np.finfo(precision).eps ** 0.5)


@pytest.mark.slow
def test_what_cannot_be_proved_at_gamma_one():
    mdp = MDP([[[0.9, 0.1]], [[0, 1]]], [-1.0, 0], terminal=[1])
    sols = jax.vmap(lambda radius: jaxdp.solve(mdp, 1.0, risk=risk.L1(radius)))(
        np.array([0.1, 0.3])
    )
    assert sols.v[0, 0] == pytest.approx(-20, rel=1e-4)
    assert sols.status.tolist() == [Status.CONVERGED, Status.UNSETTLED]
    with pytest.raises(ConvergenceError, match="may go on for ever"):
        sols.check()
    lake = jaxdp.problems.gridworld(["S..", ".H.", "..G"], slip=0.2)
    assert_within_bound(jaxdp.solve(lake, 1.0, risk=risk.Entropic(1.0)), [1])


@pytest.mark.slow
def test_optimistic_average_reward(precision):
    """The estimate has two classes, but the optimist's chain has one."""
    rng = np.random.default_rng(0)
    P, R = families.multichain(rng, 6, 3), rng.random((6, 3))
    measure = risk.L1(rng.uniform(0.1, 0.5, (6, 3)), optimistic=True, anywhere=True)
    sol, v = jaxdp.solve_average(MDP(P, R), risk=measure), np.zeros(6)
    for _ in range(2000):
        gains = action_values(measure, P, R, 1, v)[0].max(1) - v
        v = v + gains / 2 - gains[0] / 2
    assert np.ptp(gains) < 1e-15
    assert abs(sol.gain - float(gains[0])) <= sol.error_bound < np.finfo(precision).eps ** 0.5
    with pytest.raises(ConvergenceError, match="UNSETTLED"):
        jaxdp.solve_average(MDP(P, R), risk=measure.replace(anywhere=False))


def test_a_finite_horizon(precision):
    rng, measure = np.random.default_rng(0), risk.KL(0.05)
    (P, R), v = uneven(rng, 12), rng.normal(size=12)
    sol = jaxdp.backward_induction(
        MDP(P, R), 20, 0.95, final_value=v, risk=measure, temperature=0.1
    )
    for _ in range(20):
        v = 0.1 * np.logaddexp.reduce(action_values(measure, P, R, 0.95, v)[0] / 0.1, 1)
    assert (
        float(abs(np.array(sol.v[0]) - v).max())
        <= sol.error_bound
        < np.finfo(precision).eps ** 0.5 * float(abs(v).max())
    )


def test_dead_ends():
    mdp = MDP([[[0.9, 0.1], [1, 0]], [[0, 1], [0, 1]]], [[5, 1], [-np.inf] * 2], dead_ends=True)
    assert_within_bound(jaxdp.solve(mdp, 0.5, risk=risk.L1(0.5)), [2, -np.inf])
    with pytest.raises(ValueError, match="must be pessimistic"):
        jaxdp.solve(mdp, 0.5, risk=risk.L1(0.5, optimistic=True))


@pytest.mark.parametrize("name", ["L1", "Interval", "CVaR", "KL", "Entropic"])
@pytest.mark.slow
def test_derivatives_against_finite_differences(name, float64):
    rng = np.random.default_rng(0)
    P, R, weights = families.dense(rng, 5, 2), rng.random((5, 2, 5)), rng.random(5)
    inputs = jax.tree.map(np.asarray, (MEASURES[name](P), np.log(P), R, 0.9))
    direction = jax.tree.map(lambda x: x * rng.normal(size=x.shape), inputs)

    def moved(t):
        return jax.tree.map(lambda x, dx: x + t * dx, inputs, direction)

    def ours(t):
        measure, logits, R, gamma = moved(t)
        return weights @ jaxdp.solve(MDP(jax.nn.softmax(logits), R), gamma, risk=measure).v

    def exact(t):
        measure, logits, R, gamma = moved(t)
        return weights @ values(measure, scipy.special.softmax(logits, -1), R, gamma, np.zeros(5))

    h = 1e-5
    assert jax.grad(ours)(0.0) == pytest.approx(float(exact(h) - exact(-h)) / (2 * h), rel=1e-6)
    if name == "KL":
        curvature = float(exact(h) - 2 * exact(0) + exact(-h)) / h**2
        assert jax.jacfwd(jax.jacfwd(ours))(0.0) == pytest.approx(curvature, rel=1e-4)


def test_slopes_at_kinks_and_at_no_risk():
    def slopes(kind, *places):
        return jax.vmap(jax.grad(lambda x: one_step(kind(x), z4 + 100)))(jnp.array(places))

    at_zero, at_kink = slopes(risk.L1, 0.0, 0.2)
    assert at_zero == pytest.approx(-2) and round(float(at_kink), 3) in (-2, -1.5)
    assert_close(slopes(risk.Entropic, 0.0, 1e-5), np.full(2, -(p4 @ z4**2 - 2.3**2) / 2))
    at_zero, saturated = slopes(risk.KL, 0.0, 5.0)
    assert not np.isfinite(at_zero) and saturated == 0


def test_a_measure_of_ones_own():
    class MeanAndWorst(risk.Measure):
        caution: float

        def __call__(self, z, p):
            return (1 - self.caution) * p @ z + self.caution * jnp.where(p > 0, z, jnp.inf).min()

    P, R = families.random_mdp()
    exact = values(risk.Interval(0.8 * P, 1 + 0 * P), P, R, 0.9, np.zeros(6))
    assert_within_bound(jaxdp.solve(MDP(P, R), 0.9, risk=MeanAndWorst(0.2)), exact)


def test_a_measure_that_sorts_a_short_row():
    class Spectral(risk.Measure):
        level: float

        def __call__(self, z, p):
            order = jnp.argsort(z)
            return jnp.diff(jnp.minimum(jnp.cumsum(p[order]) / self.level, 1), prepend=0) @ z[order]

    mdp = jaxdp.problems.forest()
    exact = values(risk.CVaR(0.5), np.asarray(mdp.to_dense().P), mdp.R, 0.9, np.zeros(3))
    assert_within_bound(jaxdp.solve(mdp.replace(R=mdp.R), 0.9, risk=Spectral(0.5)), exact)
    trap = MDP([[[0.9, 0.1]], [[0, 1]]], [[1.0], [-np.inf]], dead_ends=True)
    with pytest.raises(ValueError, match="fear the worst"):
        jaxdp.solve(trap, 0.5, risk=Spectral(0.5))


def test_the_answer_is_the_same_in_any_storage():
    twice = MDP(jaxdp.Sparse(np.tile([0, 0, 1, 1], (2, 1, 1)), np.full((2, 1, 4), 0.25)), [0, 0])
    assert jaxdp.q_values(twice, [0, 1], 1.0, risk=risk.Linf(0.1))[0, 0] == pytest.approx(0.4)
    P, R = np.tile([0.5, 0.5, 0], (3, 1, 1)), np.tile([10.0, 0, 5], (3, 1, 1))
    for mdp in MDP(P, R), MDP(P, R).to_sparse():
        for v, answer in ([0, 100, 50], 10), ([0, 100, 1], 8):
            found = jaxdp.q_values(mdp, v, 1.0, risk=risk.L1(1, anywhere=True))
            assert found[0, 0] == pytest.approx(answer)


def test_other_rewards_and_transitions_in_each_step():
    rng, measure, v = np.random.default_rng(0), risk.CVaR(0.3), np.zeros(6)
    P, R = map(np.array, zip(*map(families.random_mdp, range(4)), strict=True))
    mdp = MDP(P[0], rng.random((6, 3, 6)))
    sol = jaxdp.backward_induction(mdp, 4, rewards=R, transitions=P, risk=measure)
    for t in reversed(range(4)):
        v = action_values(measure, P[t], R[t], 1, v)[0].max(1)
    assert_close(sol.v[0], v.astype(float))


def test_errors_name_the_place():
    P, R = families.random_mdp()
    mdp, radii, upper = MDP(P, R), np.ones((6, 3)), P + 0.1
    radii[4, 1], upper[2, 0, 3] = np.nan, -1
    for measure, message in [
        (risk.L1(-1), "the radius is -1; it must be 0 or more"),
        (risk.KL(radii), "state 4, action 1: the radius is nan"),
        (risk.Linf(0.3, 0.4), "optimistic must be True or False"),
        (risk.CVaR(0), "the level is 0"),
        (risk.Entropic(np.inf), "the aversion is inf"),
        (risk.L1(np.ones(5)), r"radius must be one number, or have shape \(6,\) or \(6, 3\)"),
        (risk.Interval(P, upper), "state 2, action 0, next state 3: no probability lies between"),
        (risk.Interval(P + 0.1, P + 0.2), "state 0, action 0: the lower bounds sum to more than 1"),
        (risk.Interval(P / 4, P / 2), "the upper bounds sum to less than 1"),
        (risk.Interval(0, 1), "the shape of the stored probabilities"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxdp.bellman(mdp, np.zeros(6), 0.9, risk=measure)
    jaxdp.bellman(mdp.replace(mask=radii > 0), np.zeros(6), 0.9, risk=risk.KL(radii))
    with pytest.raises(ValueError, match="the radius is -1"):
        jaxdp.solve(mdp, 0.9, risk=risk.L1(-1))
    with pytest.raises(TypeError, match="must be a measure"):
        jaxdp.solve(mdp, 0.9, risk=0.1)
    with pytest.raises(ValueError, match="takes no risk"):
        jaxdp.solve_average(mdp, multichain=True, risk=risk.L1(0.1))
