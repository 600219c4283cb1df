"""Models from logged steps, against pandas, and from rules, against closed forms."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxdp
from jaxdp import explore, from_samples
from tests.families import assert_close, assert_within_bound
from tests.oracles import Exact, long_run


def random_log(S, A, steps, seed=0):
    rng = np.random.default_rng(seed)
    here = np.append(np.arange(S), rng.integers(S, size=steps - S))
    there = (here + rng.integers(4, size=steps)) % S
    return pd.DataFrame(
        {"s": here, "a": rng.integers(A, size=steps), "r": rng.normal(size=steps), "t": there}
    )


def columns(log):
    return log.s, log.a, log.r, log.t


@pytest.mark.parametrize("size", [(5, 3, 2000), (40, 3, 400), (40, 30, 60)], ids=str)
def test_shares_means_and_counts(size, float64):
    log = random_log(*size)
    mdp = from_samples(*columns(log), num_actions=size[1])
    counts, means = np.zeros((*size[:2], size[0])), np.full(size[:2], -np.inf)
    np.add.at(counts, (log.s, log.a, log.t), 1)
    for pair, mean in log.groupby(["s", "a"]).r.mean().items():
        means[pair] = mean
    assert isinstance(mdp.P, jaxdp.Sparse)
    np.testing.assert_array_equal(mdp.counts, counts.sum(-1))
    assert_close(mdp.R, means, "float64")
    assert_close(mdp.to_dense().P * mdp.counts[..., None], counts, "float64")


def test_labels_of_every_kind():
    log = random_log(5, 2, 200)
    numbered = jaxdp.solve(from_samples(*columns(log)), 0.9).v
    for name in (
        "s{}".format,
        lambda s: (s // 2, s % 2),
        lambda s: 10**12 + 7 * s,
        lambda s: s - 2.5,
    ):
        states, following = ([name(s) for s in column] for column in (log.s, log.t))
        mdp = from_samples(states, np.array(["rest", "work"])[log.a], log.r, following)
        frame = jaxdp.to_frame(mdp, jaxdp.solve(mdp, 0.9))
        assert_close(np.array([frame.value.to_dict()[name(s)] for s in range(5)]), numbered)
        assert set(frame.action) <= {"rest", "work"}
    rows = np.column_stack(np.divmod(log.s, 2)), np.column_stack(np.divmod(log.t, 2))
    assert jaxdp.labels(from_samples(rows[0], log.a, log.r, rows[1])).states[3] == (1, 1)


def test_episodes_and_states_without_steps():
    steps = [0, 0, 1], [0, 0, 0], [1.0, 3.0, 5.0], [1, 2, 0]
    mdp = from_samples(*steps, terminated=[False, True, True], num_states=4)
    assert jaxdp.solve(mdp, 1.0).v.tolist() == pytest.approx([4.5, 5, 0, -np.inf, 0], rel=1e-5)
    assert set(jaxdp.to_frame(mdp, jaxdp.solve(mdp, 1.0)).index) == {0, 1, 2, 3}
    with pytest.raises(
        ValueError, match=r"enters state 2, but has no step.*terminal=\[2\].*prior="
    ):
        from_samples(*steps)
    assert from_samples(*steps, terminal=[2]).terminal.tolist() == [False, False, True]


def test_a_simulated_log_gives_the_model_back():
    mdp, keys = jaxdp.problems.forest(), jax.random.split(jax.random.key(0), 500)
    path = jax.vmap(lambda key: jaxdp.simulate(key, mdp, np.tile([0.8, 0.2], (3, 1)), 0, 200))(keys)
    found = from_samples(path.states[:, :-1], path.actions, path.rewards, path.states[:, 1:])
    assert_close((found.to_dense().P, found.R), (mdp.to_dense().P, mdp.R), factor=100)


@pytest.mark.slow
def test_a_prior(precision):
    log = random_log(12, 3, 30)
    counts = np.full((12, 3, 12), 0.25)
    np.add.at(counts, (log.s, log.a, log.t), 1)
    P = counts / counts.sum(-1, keepdims=True)
    for prior in np.full(counts.shape, 0.25), 0.25:
        mdp = from_samples(*columns(log), prior=prior)
        assert_close(mdp.to_dense().P, P, precision)
        assert mdp.mask.all() and (mdp.R[mdp.counts == 0] == 0).all()
    sol = jaxdp.solve(mdp, 0.99999)
    assert Exact(P, np.asarray(mdp.R), 0.99999).error(sol.v) <= sol.error_bound < 1e-3 * sol.v.max()
    assert_close(
        jaxdp.stationary(mdp, sol.policy), long_run(P[np.arange(12), sol.policy])[0], precision
    )


def test_a_prior_keeps_a_large_model_sparse():
    log = random_log(100_000, 2, 300_000)
    mdp = from_samples(log.s, log.a, np.ones(len(log)), log.t, prior=1e-5)
    assert sum(x.nbytes for x in jax.tree.leaves(mdp)) < 20e6
    assert_within_bound(jaxdp.solve(mdp, 0.5), np.full(100_000, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, np.nan]}, r"rewards\[1\] is nan"),
        ({"actions": [0]}, r"actions has shape \(1,\), but rewards has \(2,\)"),
        ({"next_states": [1, 2], "num_states": 2}, r"next_states\[1\] is 2, but num_states=2"),
        ({"states": ["a", None], "next_states": ["a", "a"]}, "row 1: 'states' is empty"),
        ({"terminated": [0, 2]}, "row 1: 'terminated' is 2"),
        ({"prior": -1}, "prior must be counts"),
        ({"rewards": []}, "no steps"),
    ],
)
def test_a_bad_log(changes, message):
    log = {"states": [0, 1], "actions": [0, 0], "rewards": [1, 2], "next_states": [1, 0]}
    with pytest.raises(ValueError, match=message):
        from_samples(**log | changes)


# Rules


def test_a_dice_game_by_its_rules():
    """Roll up to three times, and keep one roll: the values are 3.5, 4.25 and 14 / 3."""

    def outcomes(state, action):
        left, face = state
        if action == "keep":
            return [(1, "over", face), (0, "never", 0)]
        return ((1 / 6, (left - 1, x), 0) for x in range(1, 7))

    def actions(state):
        return [] if state == "over" else ["roll"] * (state[0] > 0) + ["keep"] * (state[1] > 0)

    mdp = explore(outcomes, (3, 0), actions)
    sol = jaxdp.solve(mdp, 1.0)
    frame = jaxdp.to_frame(mdp, sol).to_dict()
    assert_within_bound(sol, [14 / 3])
    assert mdp.num_states == 20 and mdp.start[0] == 1 and jaxdp.labels(mdp).states[0] == (3, 0)
    assert [frame["action"][2, face] for face in (4, 5)] == ["roll", "keep"]
    assert pd.isna(frame["action"]["over"])
    for worth in {"over": 2}, lambda state: 2:
        assert explore(outcomes, (3, 0), actions, terminal_value=worth).terminal_value.max() == 2


def test_states_with_actions_of_their_own():
    """Each of 3,000 stops has two of 3,000 actions, so each numbers its own."""
    mdp = explore(lambda s, to: [(1, to, -1)], 0, lambda s: [s + 1, s + 2] * (s < 3000))
    sol = jaxdp.solve(mdp, 1.0)
    assert mdp.num_actions == 2
    assert_within_bound(sol, [-1500])
    assert jaxdp.to_frame(mdp, sol).action[2] == 4


def test_the_limit():
    def walk(n):
        return lambda s, _: [(1, min(s + 1, n), 0)]

    assert explore(walk(9), 0, ["go"], max_states=10).num_states == 10
    for rule in walk(10), lambda s, _: ((1, x, 0) for x in itertools.count()):
        with pytest.raises(ValueError, match=r"more than 10 states, such as 10.*max_states="):
            explore(rule, 0, ["go"], max_states=10)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([(0.5, "a", 0)], "state 'a', action 'go' sum to 0.5"),
        ([(1, ["a"], 0)], r"outcomes\('a', 'go'\) lists \(1, \['a'\], 0\).*hashable"),
        ([("a", 1)], r"lists \('a', 1\); it must give a list of \(probability"),
        ([], "lists nothing that can happen"),
        ([(1.5, "a", 0), (-0.5, "a", 0)], r"outcomes\('a', 'go'\) lists the probability -0.5"),
        ([(1, "a", np.nan)], "the reward nan"),
    ],
)
def test_bad_rules(listed, message):
    with pytest.raises(ValueError, match=message):
        explore(lambda *_: listed, "a", ["go"])


@pytest.mark.parametrize("blank", [-1, np.nan, None])
def test_a_step_that_has_ended_needs_no_next_state(blank):
    mdp = jaxdp.from_samples([0, 1], [0, 0], [1, 2], [1, blank], terminated=[0, 1])
    assert np.allclose(jaxdp.solve(mdp, 0.5).v, [2, 2, 0])


def test_an_episode_that_ends_in_a_prize():
    log = [0, 1], [0, 0], [0, 0], [1, 2]
    mdp = jaxdp.from_samples(*log, terminated=[0, 1], terminal_value={2: 10.0})
    sol = jaxdp.solve(mdp, 0.5)
    assert np.allclose(sol.v[:3], [2.5, 5, 10])
    assert str(jaxdp.to_frame(mdp, sol).action.tolist()) == "[0, 0, <NA>]"
