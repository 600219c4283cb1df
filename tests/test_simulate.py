"""Sampled paths follow the model and the policy."""

import jax
import numpy as np
import pytest

from jaxdp import MDP, simulate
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
