"""Models from Gymnasium, QuantEcon, pymdptoolbox, pairs and other layouts."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp


def arrays(mdp):
    """P[s, a, s'] and R of a small model, without the compilation that `to_dense` takes."""
    P = mdp.P
    if isinstance(P, jaxdp.Sparse):
        places = np.eye(mdp.num_states)[np.asarray(P.successors)]
        P = np.einsum("sak,sakn->san", np.asarray(P.probabilities), places)
    return np.asarray(P), np.asarray(mdp.R)


def random_model(S=5, A=3, seed=0):
    """P[s, a, s'] with some zeros, a reward for each transition, and its expectation."""
    rng = np.random.default_rng(seed)
    P = rng.random((S, A, S)) * (rng.permuted(np.tile(np.arange(S), (S, A, 1)), axis=2) < 3)
    P /= P.sum(-1, keepdims=True)
    rewards = rng.normal(size=P.shape)
    return P, rewards, (P * rewards).sum(-1)


def assert_solves_to(mdp, gamma, v, slack=1e-9):
    solution = jaxdp.solve(mdp, gamma)
    assert np.abs(np.asarray(solution.v, float) - v).max() <= solution.error_bound + slack
    return solution


# Gymnasium


@pytest.mark.parametrize(
    ("name", "discounted", "total"),
    [
        ("FrozenLake-v1", 0.5420259320, 14 / 17),
        ("CliffWalking-v1", -12.2478977001, -13),
        ("Taxi-v4", 6.3274643149, 7.93),
    ],
)
@pytest.mark.slow
def test_gymnasium_values(name, discounted, total):
    env = pytest.importorskip("gymnasium").make(name)
    mdp = jaxdp.from_gymnasium(env)
    assert (mdp.num_states, mdp.num_actions) == (env.observation_space.n + 1, env.action_space.n)
    for gamma, expected in (0.99, discounted), (1.0, total):
        solution = jaxdp.solve(mdp, gamma)
        value = np.average(np.asarray(solution.v, float), weights=np.asarray(mdp.start, float))
        assert abs(value - expected) <= solution.error_bound + 1e-9
        assert value == pytest.approx(expected, rel=1e-3)


def test_frozen_lake_within_its_step_limit(float64):
    pytest.importorskip("gymnasium")
    mdp = jaxdp.from_gymnasium("FrozenLake-v1")
    assert mdp.start @ jaxdp.backward_induction(mdp, 100).v[0] == pytest.approx(0.7441902878, 1e-9)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4"])
def test_a_policy_earns_its_value_in_the_environment(name):
    env = pytest.importorskip("gymnasium").make(name, max_episode_steps=10_000)
    mdp = jaxdp.from_gymnasium(env)
    solution = jaxdp.solve(mdp, 1.0)
    policy, returns = solution.policy.tolist(), np.zeros(1000)
    env.reset(seed=0)
    for episode in range(len(returns)):
        (state, _), terminated = env.reset(), False
        while not terminated:
            state, reward, terminated, truncated, _ = env.step(policy[state])
            returns[episode] += reward
            assert not truncated
    assert abs(returns.mean() - mdp.start @ solution.v) < 4 * returns.std() / len(returns) ** 0.5


def test_reward_wrappers_apply_from_the_inside_out():
    gymnasium = pytest.importorskip("gymnasium")
    env = gymnasium.make("FrozenLake-v1")
    wrap = gymnasium.wrappers.TransformReward
    wrapped = wrap(wrap(env, lambda r: r - 1), lambda r: 10 * r)
    plain = jaxdp.from_gymnasium(env.unwrapped).R
    assert_allclose(jaxdp.from_gymnasium(wrapped).R[:-1], 10 * (plain[:-1] - 1), rtol=1e-6)


def test_repeated_successors_add_up_and_termination_counts():
    table = {0: {0: [(1 / 3, 0, 0, False), (1 / 3, 0, 0, False), (1 / 3, 0, 1, True)]}}
    mdp = jaxdp.from_gymnasium(SimpleNamespace(P=table))
    assert mdp.start is None
    assert_solves_to(mdp, 0.9, [5 / 6, 0])


def test_an_environment_without_a_table():
    env = pytest.importorskip("gymnasium").make("CartPole-v1")
    with pytest.raises(ValueError, match="CartPoleEnv has no transition table"):
        jaxdp.from_gymnasium(env)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({0: {0: [(1.0, 1, 0, False)]}}, r"P\[0\]\[0\] lists .* numbered 0 to 0"),
        ({0: {0: [(1.0, -1, 0, False)]}}, "numbered 0 to 0"),
        ({(0, 0): {0: [(1.0, (0, 0), 0, False)]}}, "from_table"),
        ([[[(1.0, 0, 0)]]], r"not \(probability, next state, reward, terminated\)"),
        ([[[(1.5, 0, 0, False), (-0.5, 0, 0, False)]]], r"lists \(-0.5, .*not \(probability"),
        ({0: {0: [(0.5, 0, 0, False)]}}, "state 0, action 0: the probabilities sum to 0.5"),
    ],
)
def test_bad_environment_tables(table, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_gymnasium(SimpleNamespace(P=table))


# Pairs and QuantEcon


@pytest.mark.parametrize("matrix", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_pairs_in_any_order(matrix):
    P, _, R = random_model()
    listed = np.random.default_rng(0).permutation(np.delete(np.arange(15), [0, 4, 5]))
    s, a = np.divmod(listed, 3)
    mdp = jaxdp.from_pairs(s.astype(np.uint8), a.tolist(), matrix(P[s, a]), R[s, a])
    assert isinstance(mdp.P, jaxdp.Sparse) == (matrix is not np.asarray)
    assert_array_equal(np.flatnonzero(~mdp.mask), [0, 4, 5])
    assert_allclose(arrays(mdp)[0][s, a], P[s, a], rtol=1e-6)
    assert_allclose(mdp.R[s, a], R[s, a], rtol=1e-6)


@pytest.mark.parametrize("matrix", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([1, 0, 0], [0, 0, 0], r"\(state 0, action 0\) is repeated, at positions 1 and 2"),
        ([0, 0, 0], [0, 1, 2], "state 1 has no allowed action"),
        ([1, 2, 2], [0, 0, 1], r"states\[1\] is 2.*numbered from 1, subtract 1"),
        ([0, -1, 1], [0, 0, 1], r"states\[1\] is -1"),
        ([0, 1, 1], [0, 0, -1], r"actions\[2\] is -1"),
        ([0, 1, 1], [0, 0, 10**12], r"actions\[2\] is 1000000000000"),
        ([0, 1, 1.5], [0, 0, 1], "states must be integers"),
        ([0, 1], [0, 0, 1], "states must have one entry for each of the 3 rows"),
    ],
)
def test_bad_pairs(matrix, states, actions, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_pairs(states, actions, matrix(np.full((3, 2), 0.5)), np.ones(3))


def test_a_terminal_state_needs_no_pair():
    mdp = jaxdp.from_pairs([0], [0], scipy.sparse.csr_array([[0.0, 1]]), [1], terminal=[1])
    assert_solves_to(mdp, 0.9, [1, 0])


def test_a_large_ring_with_one_long_row_stays_small():
    S = 200_000
    states = np.arange(S)
    ring = scipy.sparse.csr_array((np.ones(S), (states, (states + 1) % S)))
    P = scipy.sparse.vstack([ring, scipy.sparse.csr_array(np.full((1, S), 1 / S))])
    mdp = jaxdp.from_pairs(np.append(states, 0), np.append(0 * states, 1), P, np.ones(S + 1))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 10e6
    assert_allclose(jaxdp.bellman(mdp, jnp.full(S, 10.0), 0.9), 10, rtol=1e-4)


def test_pairs_may_be_traced():
    P, _, R = random_model()
    s, a = np.divmod(np.arange(14, 0, -1), 3)
    v = np.arange(5.0)

    def total(rows, rewards):
        return jaxdp.q_values(jaxdp.from_pairs(s, a, rows, rewards), v, 0.5)[s, a] @ (s + 1.0)

    assert jax.jit(total)(P[s, a], R[s, a]) == pytest.approx((R + P @ v / 2)[s, a] @ (s + 1), 1e-5)
    sparse = scipy.sparse.csr_array(P[s, a])
    assert_allclose(jax.jit(jax.grad(lambda R: total(sparse, R)))(R[s, a]), s + 1)
    with pytest.raises(ValueError, match="can't be traced"):
        jax.jit(jaxdp.from_pairs)(s, a, P[s, a], R[s, a])


@pytest.mark.parametrize("form", [{}, {"sa_pair": True}, {"sa_pair": True, "sparse": True}])
def test_quantecon_random_models(precision, form):
    markov = pytest.importorskip("quantecon.markov")
    for seed in range(3):
        ddp = markov.random_discrete_dp(16, 6, 0.95, k=4, random_state=seed, **form)
        theirs = ddp.solve("policy_iteration")
        mdp = jaxdp.from_quantecon(ddp)
        assert isinstance(mdp.P, jaxdp.Sparse) == ("sparse" in form)
        assert_array_equal(assert_solves_to(mdp, ddp.beta, theirs.v).policy, theirs.sigma)


def test_quantecon_growth_model(float64):
    """The figures are from QuantEcon's lecture on discrete dynamic programming."""
    markov = pytest.importorskip("quantecon.markov")
    stock, stored = np.ogrid[:16, :6]
    R = np.where(stored <= stock, np.sqrt(abs(stock - stored)), -np.inf)
    harvest = np.arange(16) - stored[..., None]
    Q = np.tile((harvest >= 0) & (harvest <= 10), (16, 1, 1)) / 11
    s, a = np.nonzero(np.isfinite(R))
    for ddp in markov.DiscreteDP(R, Q, 0.9), markov.DiscreteDP(R[s, a], Q[s, a], 0.9, s, a):
        solution = assert_solves_to(jaxdp.from_quantecon(ddp), 0.9, ddp.solve().v)
        assert_allclose(solution.v[::15], [19.01740221695992, 23.277617618874903], rtol=1e-7)
        assert_array_equal(solution.policy, [0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5, 5])


def test_quantecon_needs_its_model():
    with pytest.raises(ValueError, match="needs a DiscreteDP, not a tuple"):
        jaxdp.from_quantecon((1, 2))


# Layouts and pymdptoolbox


def sparse_list(array):
    return [scipy.sparse.csr_matrix(block) for block in array]


def object_array(array):
    blocks = np.empty(len(array), object)
    for i, block in enumerate(array):
        blocks[i] = block
    return blocks


CONTAINERS = [
    np.asarray,
    np.ndarray.tolist,
    tuple,
    object_array,
    sparse_list,
    lambda array: object_array(sparse_list(array)),
]


@pytest.mark.parametrize("A", [3, 5])
@pytest.mark.parametrize(
    ("layouts", "axes"),
    [
        (["sas", "s,a,s'", "SAN", "state, action, next_state"], (0, 1, 2)),
        (["ass", "a,s,s'", "asn", "[a, s, s']", "AxSxS", "action state next", "ass'"], (1, 0, 2)),
        (["ssa", "s s' a", "sna", "s, s_next, a"], (0, 2, 1)),
        (["s',s,a", "nsa", "s'sa"], (2, 0, 1)),
    ],
)
def test_layouts(layouts, axes, A):
    P, rewards, R = random_model(A=A)
    given = P.transpose(axes), rewards.transpose(axes)
    cases = [(*given, layout) for layout in layouts]
    cases += [(f(given[0]), g(given[1]), layouts[0]) for f in CONTAINERS for g in CONTAINERS]
    for case in cases:
        for ours, expected in zip(arrays(jaxdp.from_arrays(*case)), (P, R), strict=True):
            assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("container", CONTAINERS)
def test_rewards_by_state_and_by_pair(container):
    P, _, R = random_model()
    P = container(P.transpose(1, 0, 2))
    for given in R, R.tolist(), scipy.sparse.csr_matrix(R):
        assert_allclose(jaxdp.from_arrays(P, given, "ass").R, R, rtol=1e-6)
    for given in R[:, 0], tuple(R[:, 0]):
        assert_allclose(jaxdp.from_arrays(P, given, "ass").R, R[:, [0, 0, 0]], rtol=1e-6)


def test_layouts_may_be_traced_or_batched():
    P, rewards, R = random_model()
    build = jax.jit(lambda P, R: jaxdp.from_arrays(list(P), R, layout="ass"))
    mdp = build(P.transpose(1, 0, 2), rewards.transpose(1, 0, 2))
    assert_allclose(mdp.P, P, rtol=1e-6)
    assert_allclose(mdp.R, R, atol=1e-6)
    batch = jaxdp.from_arrays(np.stack([P.transpose(0, 2, 1)] * 2), np.stack([R, -R]), "ssa")
    assert_allclose(batch.P[1], P, rtol=1e-6)
    assert_allclose(batch.R[1], -R, rtol=1e-6)


def test_bad_arrays():
    P, rewards, R = random_model()
    P, rewards = P.transpose(1, 0, 2), rewards.transpose(1, 0, 2)
    empty_row = P * (np.arange(5) != 2)[:, None]
    for arguments, message in [
        ((P, R, "sss"), "layout must name the three axes"),
        ((P, R, "sas"), r"shape \(3, 5, 5\), which doesn't fit layout='sas'"),
        ((P, R.T, "ass"), r"not \(3, 5\).*pass R.T"),
        (([P[0], P[1, :4]], R, "ass"), r"P\[1\] has shape \(4, 5\)"),
        ((sparse_list(P)[0], R, "ass"), "from_pairs"),
        ((sparse_list(empty_row), rewards, "ass"), "state 2, action 0: the probabilities sum to 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxdp.from_arrays(*arguments)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("example", ["forest", "rand"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_pymdptoolbox_examples(example, is_sparse):
    examples = pytest.importorskip("mdptoolbox.example")
    solvers = pytest.importorskip("mdptoolbox.mdp")
    np.random.seed(0)
    P, R = getattr(examples, example)(*(16, 6)[: 1 + (example == "rand")], is_sparse=is_sparse)
    mdp = jaxdp.from_arrays(P, R, layout="ass")
    assert isinstance(mdp.P, jaxdp.Sparse) == is_sparse
    # Its own solvers no longer run on SciPy's matrices.
    dense = (np.array([x.toarray() if scipy.sparse.issparse(x) else x for x in X]) for X in (P, R))
    theirs = solvers.PolicyIteration(*dense, 0.9)
    theirs.run()
    assert_array_equal(assert_solves_to(mdp, 0.9, theirs.V).policy, theirs.policy)


# Optional packages


def test_importing_loads_no_optional_package():
    code = "import sys, jaxdp; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(run.stdout.split())
    assert "jaxdp.io.tables" in loaded
    assert not loaded & {"pandas", "gymnasium", "matplotlib", "quantecon", "mdptoolbox", "optax"}


@pytest.mark.parametrize(
    ("package", "call"),
    [("pandas", lambda: jaxdp.from_table({})), ("gymnasium", lambda: jaxdp.from_gymnasium("Taxi"))],
)
def test_a_missing_package_is_named(monkeypatch, package, call):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}"):
        call()
