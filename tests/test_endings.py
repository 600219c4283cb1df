"""Terminal values, dead ends and rows of counts, in every kind of model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxdp
from jaxdp import MDP, Exogenous, Sparse, Status
from tests.families import assert_close, moves, quick_jit
from tests.test_settings import strictly

# Five levels by two shocks. Level 0 is ruin, level 1 leads only there, and level 4 is the end.
N, Z, A = 5, 2, 3
S = N * Z
LEVELS = np.repeat([[0, 0, 0], [0, 0, 0], [1, 2, 3], [4, 2, 0], [4, 4, 4]], Z, 0)
COUNTS = np.array([[3.0, 1], [2, 6]])
SUCCESSORS = LEVELS[..., None] * Z + np.arange(Z)
SHOCK_OF = np.repeat(np.arange(S)[:, None] % Z, A, 1)
R = -np.random.default_rng(0).uniform(1, 2, (S, A))
R[:Z], R[Z : 2 * Z, 0] = -np.inf, -np.inf
ENDS, WORTH = np.arange(S) >= S - Z, np.r_[np.full(S - Z, np.nan), 30.0, -4.0]
RECKLESS = np.array([0, 0, 1, 1, 2, 2, 0, 2, 0, 0])
CAREFUL = np.array([0, 0, 1, 1, 2, 2, 0, 0, 0, 0])


def as_dense(counts):
    return (counts[SHOCK_OF][..., None] * np.eye(S)[SUCCESSORS]).sum(2)


def build(kind, counts=COUNTS, worth=WORTH):
    options = {"terminal_value": worth, "dead_ends": True, "normalize": True}
    if kind == "function":
        levels, rewards, counts = map(jnp.asarray, (LEVELS, R, counts))

        def step(state, action, shock):
            return Z * levels[state, action] + shock, rewards[state, action]

        options["terminal"] = lambda state: state >= S - Z
        return jaxdp.from_function(step, S, A, np.arange(Z), lambda s, _: counts[s % Z], **options)
    P = {
        "dense": as_dense,
        "sparse": lambda counts: Sparse(SUCCESSORS, counts[SHOCK_OF]),
        "exogenous": lambda counts: Exogenous(counts, LEVELS),
    }[kind]
    return MDP(P(counts), R, terminal=ENDS, **options)


KINDS = "dense", "sparse", "exogenous", "function"
BOTH = {"dead_ends": True, "normalize": True}


def q_of(v, gamma, counts=COUNTS, worth=WORTH):
    P = as_dense(counts / counts.sum(1, keepdims=True))
    v = np.where(ENDS, worth, v)
    ruin = (P @ np.isneginf(v) > 0) & (gamma > 0)
    q = np.where(ruin, -np.inf, R + gamma * P @ np.where(np.isneginf(v), 0, v))
    return np.where(ENDS[:, None], v[:, None], q)


def sweeps(gamma, steps=300, policy=None, temperature=None, **model):
    """The values with 0, 1, ... steps to go."""
    rows = [np.where(ENDS, model.get("worth", WORTH), 0)]
    for _ in range(steps):
        q = q_of(rows[-1], gamma, **model)
        v = q.max(1) if policy is None else q[np.arange(S), policy]
        if temperature:
            v = np.where(ENDS, v, temperature * np.logaddexp.reduce(q / temperature, axis=1))
        rows.append(v)
    return np.array(rows)


def assert_bounded(sol, v):
    assert sol.converged and sol.error_bound < 0.02
    np.testing.assert_allclose(np.asarray(sol.v, float), v, 1e-13, float(sol.error_bound))


@pytest.mark.parametrize(
    ("kind", "precision"), [("dense", "float32"), ("sparse", "float64")], indirect=["precision"]
)
@pytest.mark.slow
def test_the_optimum_at_any_gamma(kind, precision):
    mdp, solve = build(kind), quick_jit(jaxdp.solve)
    for gamma in 0.0, 0.9, 1.0:
        sol, v = solve(mdp, gamma), sweeps(gamma)[-1]
        assert_bounded(sol, v)
        assert_close(sol.q, q_of(v, gamma), precision)
        assert_close(sweeps(gamma, policy=np.asarray(sol.policy))[-1], v, precision)
    assert np.isneginf(sol.v).tolist() == [True] * 4 + [False] * 6


def test_a_policy_is_doomed_where_it_risks_a_dead_end():
    mdp, evaluate = build("exogenous"), quick_jit(lambda *args: jaxdp.evaluate(*args, 0.9))
    for policy in CAREFUL, RECKLESS:
        probs = np.where(np.arange(S)[:, None] < Z, np.nan, np.eye(A)[policy])
        sol, v = evaluate(mdp, probs), sweeps(0.9, policy=policy)[-1]
        assert_bounded(sol, v)
        assert_close(sol.q, q_of(v, 0.9))
        np.testing.assert_array_equal(sol.policy, policy)


def test_a_soft_textbook_run_from_a_policy_that_risks_ruin():
    options = {"policy0": RECKLESS, "temperature": 0.5, "trace": 2, "v0": np.ones(S)}
    sol = quick_jit(lambda mdp: jaxdp.policy_iteration(mdp, 0.9, **options))(build("function"))
    assert_bounded(sol, sweeps(0.9, temperature=0.5)[-1])
    assert_close(sol.probs.sum(1), np.ones(S))
    assert_close(sol.trace.v[0], np.r_[[-np.inf] * 4, np.ones(4), 30, -4])


@pytest.mark.parametrize("kind", KINDS)
def test_steps_and_finite_horizons(kind):
    @quick_jit
    def run(mdp):
        v = jaxdp.backward_induction(mdp, 4, 0.9, keep_q=True)
        return v, jaxdp.q_values(mdp, v.v[1], 0.9), jaxdp.bellman(mdp, v.v[1], 0.9)

    (sol, q, value), v = run(build(kind)), sweeps(0.9, 4)[::-1]
    assert_bounded(sol, v)
    assert_close((sol.q[0], q, value), (*[q_of(v[1], 0.9)] * 2, v[0]))


def slopes_by_differences(value, *arrays):
    def slope(i, place):
        step = [np.zeros(x.shape) for x in arrays]
        step[i][place] = 1e-6
        up, down = (value(*map(move, arrays, step)) for move in (np.add, np.subtract))
        return (up - down) / 2e-6

    return [
        np.reshape([slope(i, place) for place in np.ndindex(x.shape)], x.shape)
        for i, x in enumerate(arrays)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_derivatives_in_counts_terminal_values_and_gamma(kind, float64):
    """One kind takes the infinite horizon, which is slow to compile."""
    steps = 100 if kind == "dense" else 3

    def ours(counts, worth, gamma):
        mdp = build(kind, counts, worth)
        if kind == "dense":
            return jaxdp.solve(mdp, gamma).v[4:].sum()
        return jaxdp.backward_induction(mdp, steps, gamma).v[0, 4:].sum()

    def theirs(counts, worth, gamma):
        return sweeps(gamma, steps, counts=counts, worth=worth)[-1, 4:].sum()

    point = COUNTS, WORTH, np.array(0.8)
    found = quick_jit(lambda c, w, g: jax.grad(ours, (0, 1, 2))(c, w, g))(*point)
    assert_close(found, slopes_by_differences(theirs, *point), "float64", factor=100)


def test_a_bad_member_fails_alone_under_strict_settings(float64):
    def values(worth):
        mdp = MDP(as_dense(COUNTS), R, terminal=ENDS, terminal_value=worth, **BOTH)
        return jaxdp.backward_induction(mdp, 3)

    def everything(worth):
        mdp, key = build("sparse", worth=worth), jax.random.key(0)
        path, visits = jaxdp.simulate(key, mdp, CAREFUL, 4, 3), jaxdp.occupancy(mdp, CAREFUL, 1, 4)
        solved = jaxdp.solve(mdp, 1.0)
        return solved.v[4] + jaxdp.evaluate(mdp, CAREFUL, 0.9).q[4, 2] + path.total() + visits[4, 2]

    with strictly():
        sol = quick_jit(jax.vmap(values))(np.array([2.0, np.inf]))
        jax.eval_shape(jax.vmap(jax.grad(everything)), np.ones(2))
    assert sol.status.tolist() == [0, Status.BAD_VALUES]
    assert_close(sol.v[0, 0], sweeps(1, 3, worth=2.0)[-1], "float64")


def test_paths_and_visits_stop_at_an_end_or_in_ruin():
    mdp, keys = build("sparse"), jax.random.split(jax.random.key(0), 4000)
    paths = quick_jit(jax.vmap(lambda key, *args: jaxdp.simulate(key, *args, 2), (0, *[None] * 3)))
    for start in 4, 6, 9:  # two steps from an end, one, and none
        totals = np.asarray(paths(keys, mdp, CAREFUL, start).total(0.9))
        assert abs(totals.mean() - sweeps(0.9, 2, CAREFUL)[-1, start]) < totals.std() / 15 + 1e-3
    _, actions, rewards, alive = paths(keys, mdp, RECKLESS, 7)
    assert (actions == np.array([2, -1])).all() and (alive == np.array([True, False])).all()
    assert np.isneginf(rewards[:, 1]).all()
    assert np.isneginf(paths(keys, mdp, RECKLESS, 7).total(1e-30)).all()

    expected = np.zeros((S, A))
    expected[4, 2], expected[6, 0], expected[7, 2] = 1, 0.9 * 0.75, 0.9 * 0.25
    for horizon in None, 5:
        visits = quick_jit(lambda m, T=horizon: jaxdp.occupancy(m, RECKLESS, 0.9, 4, horizon=T))
        assert_close(visits(mdp), expected)


def test_the_options_survive_every_change_of_form():
    mdp, v = build("sparse"), np.arange(S, dtype=float)
    plain = MDP(mdp.P, np.zeros((S, A)))
    forms = [
        mdp.replace(R=R),
        mdp.replace(P=as_dense(7 * COUNTS)),
        mdp.to_dense().to_sparse(),
        build("function").to_dense(),
        jaxdp.split_states(mdp),
    ]
    for form in forms:
        assert_close(jaxdp.q_values(form, v, 0.9), q_of(v, 0.9))
    both = jax.vmap(lambda mdp: jaxdp.q_values(mdp, v, 0.9))(jaxdp.stack([plain, mdp]))
    assert_close(both, np.stack([0.9 * plain.to_dense().P @ v, q_of(v, 0.9)]))
    later = np.stack([as_dense(COUNTS[::-1])] * 2)
    sol = jaxdp.backward_induction(mdp, 2, transitions=later)
    assert_bounded(sol, sweeps(1, 2, counts=COUNTS[::-1])[::-1])


def test_importers_pass_the_options_on():
    counts, v, (s, a) = as_dense(COUNTS), np.arange(S, dtype=float), np.nonzero(R > -np.inf)
    options = {"terminal": ENDS, "terminal_value": WORTH, **BOTH}
    here, action, there = np.nonzero(counts * (R > -np.inf)[..., None] * ~ENDS[:, None, None])
    table = {"s": here, "a": action, "next": there, "p": counts[here, action, there]}
    models = [
        jaxdp.from_arrays(counts.swapaxes(0, 1), R, "ass", **options),
        jaxdp.from_pairs(s, a, scipy.sparse.csr_array(counts[s, a]), R[s, a], **options),
        jaxdp.from_table(
            table | {"r": R[here, action]}, terminal=[8, 9], terminal_value={8: 30, 9: -4}, **BOTH
        ),
    ]
    for mdp in models:
        assert_close(jaxdp.q_values(mdp, v, 0.9), q_of(v, 0.9))


def test_counts_in_long_rows_and_in_a_batch():
    counts = np.eye(80) + 0.0
    counts[3] = np.arange(80)
    spilled = MDP(scipy.sparse.csr_array(counts), np.zeros(80), normalize=True)
    assert spilled.P.spill is not None
    assert_close(spilled.to_dense().P[:, 0], counts / counts.sum(1, keepdims=True))
    batch = MDP(np.full((2, 3, 1, 3), 0.333), np.ones((2, 3, 1)), normalize=True)
    assert_close(batch.P, np.full((2, 3, 1, 3), 1 / 3), factor=0.01)


def test_a_huge_pit_that_is_avoided_costs_no_digits():
    mdp = MDP(
        moves([[1, 2], [1, 1], [2, 2]]), [-0.1, 0, 0], terminal=[1, 2], terminal_value=[0, -1e9, 1]
    )
    np.testing.assert_allclose(jaxdp.solve(mdp, 0.9).v, [0.8, -1e9, 1], rtol=1e-3)


FORK = moves([[1, 2], [1, 1], [2, 2]])


def test_rewards_by_state_may_not_hide_a_prize():
    rewards = np.array([[-1.0, -1, -1], [-1, 0, 0], [-1, -1, 50], [-1, -9, 0], [0, 1, 0]])
    q = jax.vmap(lambda R: jaxdp.q_values(MDP(FORK, R, terminal=[1, 2]), 0, 1.0))(rewards)
    assert np.isnan(q).all((1, 2)).tolist() == [False, False, True, True, True]
    for R in rewards[:2]:
        MDP(FORK, R, terminal=[1, 2])
    for R in rewards[2:]:
        with pytest.raises(ValueError, match=r"is terminal.*terminal_value=R"):
            MDP(FORK, R, terminal=[1, 2])
        mdp = MDP(FORK, R, terminal=[1, 2], terminal_value=R)
        assert_close(jaxdp.bellman(mdp, 0, 1.0), np.r_[R[0] + R[1:].max(), R[1:]])
        mdp.replace(R=R - [1, 0, 0])
        with pytest.raises(ValueError, match="is terminal"):
            mdp.replace(R=2 * R)


def test_a_state_that_replace_makes_terminal_may_not_hide_one_either():
    def ended(R):
        return MDP(FORK, R).replace(start=0).replace(terminal=[1, 2])

    plain, prize = np.array([[-1.0, -1, -1], [-1, -1, 50]])
    assert_close(jaxdp.solve(ended(plain), 1.0).v, np.array([-1.0, 0, 0]))
    with pytest.raises(ValueError, match=r"R\[2\] is 50.*terminal_value=R"):
        ended(prize)
    with pytest.raises(ValueError, match="is terminal"):
        jax.jit(lambda: ended(prize).R)()
    stuck = MDP(FORK, plain, mask=np.arange(3)[:, None] == [2, 2], dead_ends=True)
    assert stuck.replace(terminal=[2]).terminal[2]
    q = jax.vmap(lambda R: jaxdp.q_values(ended(R), 0, 1.0))(np.stack([plain, prize]))
    assert np.isnan(q).all((1, 2)).tolist() == [False, True]


def test_a_wall_may_have_any_reward():
    world, R = jaxdp.problems.gridworld(".#. ..G"), np.array([-1.0, 7, -1, -1, -2, -1])
    assert_close(jax.jit(lambda R: world.replace(R=R).R)(R), world.replace(R=R).R)
    with pytest.raises(ValueError, match=r"R\[5\] is 7"):
        world.replace(R=np.where(world.terminal, 7, R))


REFUSED = {
    "needs terminal states": lambda: MDP(FORK, np.zeros(3), terminal_value=1),
    r"terminal_value must have shape \(10,\)": lambda: build("dense", worth=[1, 2]),
    "terminal_value is -inf at state 8.*dead_ends": lambda: build("dense", worth=-np.inf),
    "state 0 has no allowed action.*dead_ends=True": lambda: build("dense").replace(
        dead_ends=False
    ),
    "dead_ends must be True or False": lambda: MDP(FORK, np.zeros(3), dead_ends=[0]),
    "no part in the average": lambda: jaxdp.solve_average(build("dense")),
    "may be a dead end": lambda: jaxdp.solve_average(build("dense").replace(terminal_value=None)),
    "next state 0 is -3": lambda: build("dense", counts=-COUNTS),
    "sum to 0, not 1": lambda: build("sparse", counts=0 * COUNTS),
    r"sum to 4.*normalize=True": lambda: MDP(4 * FORK, np.zeros(3)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_meaning_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
