"""Sampled paths follow the model and the policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdp import MDP, Sparse, from_function, simulate
from tests.families import moves, random_mdp, random_policy
from tests.oracles import Exact

PATHS, STEPS = 4000, 60


def paths(mdp, policy, start, steps=STEPS):
    keys = jax.random.split(jax.random.key(0), PATHS)
    return jax.device_get(jax.vmap(lambda key: simulate(key, mdp, policy, start, steps))(keys))


def assert_frequencies(counts, probabilities):
    draws = counts.sum(-1, keepdims=True)
    spread = np.sqrt(draws * probabilities * (1 - probabilities))
    assert (abs(counts - draws * probabilities) <= 5 * spread + (probabilities > 0)).all()


def test_paths_follow_the_model_and_earn_the_policys_value(precision):
    (P, R), start, terminal = random_mdp(), np.array([0.5, 0, 0.2, 0.3, 0, 0]), np.arange(6) == 4
    P[..., 1] = 0
    P /= P.sum(-1, keepdims=True)
    policy = random_policy(np.random.default_rng(0), R)
    path = paths(MDP(P, R, terminal=terminal), policy, start)

    here, there = path.states[:, :-1], path.states[:, 1:]
    steps = here[path.alive], path.actions[path.alive], there[path.alive]
    counts = np.zeros(P.shape)
    np.add.at(counts, steps, 1)
    assert_frequencies(counts, P)
    assert_frequencies(counts.sum(-1), policy)
    assert_frequencies(np.bincount(path.states[:, 0], minlength=6), start)
    np.testing.assert_allclose(path.rewards[path.alive], R[steps[:2]], rtol=1e-6)

    np.testing.assert_array_equal(path.alive, here != 4)
    assert (there[~path.alive] == 4).all()
    assert (path.actions[~path.alive] == -1).all()
    assert not path.rewards[~path.alive].any()

    returns, value = (
        np.asarray(path.total(0.8)),
        Exact(P, R, 0.8, terminal).of(policy).astype(float),
    )
    assert abs(returns.mean() - start @ value) < 4 * returns.std() / PATHS**0.5


@pytest.mark.parametrize(("width", "is_random"), [(3, False), (7, True), (300, False), (300, True)])
def test_a_long_path_from_a_table_begins_as_a_short_one_from_the_rows(width, is_random, float64):
    rng, S = np.random.default_rng(0), 300 if width == 300 else 3000
    p = rng.dirichlet(np.ones(width), (S, 3)) * (rng.random((S, 3, width)) < 0.6)
    p[..., width // 2] += 0.1
    P = p if width == S else Sparse(rng.integers(S, size=p.shape), p)
    R = rng.random(p.shape if width == S else (S, 3))
    mdp = MDP(P, R, normalize=True, terminal=np.arange(S) % 20 == 1)
    policy = rng.dirichlet(np.ones(3), S) if is_random else rng.integers(3, size=S)
    short, long = (paths(mdp, policy, 0, steps) for steps in (2, 200))
    np.testing.assert_array_equal(short.states, long.states[:, :3])
    np.testing.assert_array_equal(short.actions, long.actions[:, :2])
    np.testing.assert_array_equal(short.rewards, long.rewards[:, :2])


def test_a_long_row_keeps_its_small_entries():
    K, steps = 40_001, 100_000
    p, successors = np.r_[0.999, np.full(K - 1, 0.001 / (K - 1))], np.minimum(np.arange(K), 1)
    mdp = MDP(Sparse(*(np.tile(x, (2, 1, 1)) for x in (successors, p))), np.zeros(2))
    rare = simulate(jax.random.key(0), mdp, [0, 0], 0, steps).states.sum()
    assert_frequencies(np.array([rare, steps - rare]), np.array([0.001, 0.999]))


def test_only_the_steps_taken_count_in_a_derivative():
    def earned(scale):
        def step(cake, kept, gift):
            return jnp.minimum(kept + gift, 5), scale * jnp.log(1.0 + cake - kept)

        cake = from_function(step, 6, 6, np.arange(2), [0.5, 0.5], allowed=lambda s, a: a <= s)
        policy = np.tri(6) / np.arange(1, 7)[:, None]
        return simulate(jax.random.key(0), cake, policy, 5, 40).total()

    value, slope = jax.value_and_grad(earned)(1.0)
    assert value > 0 and np.isclose(slope, value)


def test_a_batch_of_policies_makes_no_table_for_each():
    mdp = MDP(np.full((300, 2, 300), 1 / 300), np.zeros(300))
    run = jax.vmap(lambda policy: simulate(jax.random.key(0), mdp, policy, 0, 100))
    program = jax.jit(run).lower(np.zeros((200, 300), int)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * mdp.P.nbytes


def test_no_steps():
    P, _ = random_mdp()
    mdp = MDP(P, P, dead_ends=True)
    path = simulate(jax.random.key(0), mdp, np.zeros((0, 6), int), 2, 0)
    assert path.states.tolist() == [2] and path.total() == 0


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_a_policy_that_varies_with_time(as_probabilities):
    mdp = MDP(moves([[0, 1], [1, 2], [2, 0]]), [[0, 1], [0, 2], [0, 4]])
    policy = np.repeat([[1], [0], [1], [1]], 3, 1)
    path = simulate(jax.random.key(0), mdp, np.eye(2)[policy] if as_probabilities else policy, 0, 4)
    assert path.states.tolist() == [0, 1, 1, 2, 0]
    assert path.actions.tolist() == [1, 0, 1, 1]
    assert path.total() == 7
    assert path.total(0.5) == 2


def test_a_bad_start_raises_or_fails_its_member():
    mdp, key, policy = MDP(*random_mdp()), jax.random.PRNGKey(0), np.zeros(6, int)
    with pytest.raises(ValueError, match="start must be a state from 0 to 5, not 6"):
        simulate(key, mdp, policy, 6, 3)
    path = jax.vmap(lambda start: simulate(key, mdp, policy, start, 3))(np.array([5, 6, -1]))
    assert path.states[:, 0].tolist() == [5, -1, -1]
    assert np.isnan(path.total()).tolist() == [False, True, True]
