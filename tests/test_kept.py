"""A model keeps what it was given: its own arrays, the rewards of outcomes, and what is allowed."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import jaxdp
from jaxdp import MDP, Exogenous, Sparse, problems
from tests.families import assert_close, quick_jit, random_mdp

KEY = jax.random.key(0)
P, R = random_mdp(S=4, A=2)
PAID = np.arange(32.0).reshape(P.shape)
FIRST = np.zeros(4, int)


# Its own arrays


def aligned(values):
    """A copy at an address that JAX would use as it is."""
    values = np.asarray(values, jax.dtypes.canonicalize_dtype(np.asarray(values).dtype))
    raw = np.zeros(values.nbytes + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def stepping(own):
    events, p, moves, pay = map(own, (np.arange(2), [0.25, 0.75], [3, 0, 1, 2], R))

    shift, move = own(1), jax.jit(lambda state: jnp.asarray(moves)[state])

    def step(state, action, event):
        following = jax.lax.cond(event > 0, move, lambda state: (state + shift) % 4, state)
        return following, jnp.asarray(pay)[state, action] + event

    return jaxdp.from_function(step, 4, 2, events, p)


SUCCESSORS = np.indices(P.shape)[2]
OWNERS = {
    "dense": lambda own: MDP(
        own(P),
        own(PAID),
        mask=own(R > 0.2),
        terminal=own([False, False, False, True]),
        terminal_value=own(R[:, 0]),
        start=own(P[0, 0]),
    ),
    "masked twice": lambda own: MDP(P, own(np.where(np.eye(4, 2), -np.inf, R)), mask=own(R > 0)),
    "sparse": lambda own: MDP(Sparse(own(SUCCESSORS), own(P)), own(R), reward_error=own(R)),
    "exogenous": lambda own: MDP(Exogenous(own(np.eye(2)), own(np.ones((4, 2), int))), own(R)),
    "arrays": lambda own: jaxdp.from_arrays(own(P), own(PAID), "sas"),
    "pairs": lambda own: jaxdp.from_pairs(
        own(np.arange(4)), own(FIRST), own(P[:, 0]), own(R[:, 0])
    ),
    "function": stepping,
}


@pytest.mark.parametrize("name", OWNERS)
def test_the_callers_arrays_may_be_reused(name, precision):
    buffers = []

    def own(values):
        buffers.append(aligned(values))
        return buffers[-1]

    def snapshot():
        tabulated = mdp.to_sparse() if name == "function" else None
        return [np.array(x) for x in jax.tree.leaves((mdp, tabulated))]

    mdp = OWNERS[name](own)
    before = snapshot()
    for buffer in buffers:
        buffer[...] = 0
    for old, new in zip(before, snapshot(), strict=True):
        assert_array_equal(old, new)


# Probabilities as they are typed


def test_a_probability_that_rounds_below_zero_is_zero(precision):
    one, a, b = np.array([1, 0.8, 0.2], precision)
    row = np.array([a, b, one - a - b])
    assert row[2] < 0
    rows, v, here = np.tile(row, (3, 1, 1)), np.array([1, 1, -1e30]), np.zeros(3, int)
    table = {"s": np.repeat(range(3), 3), "a": 0, "next": np.tile(range(3), 3), "r": 0}
    models = [
        MDP(rows, here),
        MDP(Sparse(np.indices(rows.shape)[2], rows), here),
        MDP(Exogenous(rows[:, 0]), here),
        jaxdp.from_function(lambda s, a, event: (event, 0), 3, 1, np.arange(3), row),
        jaxdp.from_table(table | {"p": np.tile([0.8, 0.2, 1 - 0.8 - 0.2], 3)}),
        jax.jit(lambda p: MDP(Sparse(np.indices(p.shape)[2], p), here))(rows),
    ]
    assert_close(jaxdp.bellman(jax.jit(MDP)(rows, here), 1, 1.0), np.ones(3), precision)
    for mdp in models:
        assert_close(jaxdp.bellman(mdp, v, 1.0), np.ones(3), precision)
    three = MDP(np.ones((1, 3, 1)), [[1, 1, 1e30]])
    assert_close(jaxdp.bellman(three, 0, 1.0, row[None]), np.ones(1), precision)
    assert_close(jaxdp.occupancy(models[0], here, 1, row, horizon=1)[:, 0], row, precision)
    problems.inventory(demand=(0.8, 0.2, 1 - 0.8 - 0.2))
    with pytest.raises(ValueError, match="probabilities must be numbers from 0 to 1"):
        MDP(rows + np.array([1e-5, 0, -1e-5]), here)


# The rewards of outcomes


def walk(mdp, policy=FIRST, steps=200, **options):
    path = quick_jit(lambda mdp: jaxdp.simulate(KEY, mdp, policy, 0, steps, **options))(mdp)
    return jax.device_get(path)


def by_step():
    def step(state, action, event):
        return event, 8.0 * state + 4 * action + event

    return jaxdp.from_function(step, 4, 2, np.arange(4), lambda *pair: jnp.asarray(P)[pair])


def by_table():
    s, a, following = (x.ravel() for x in np.indices(P.shape))
    return jaxdp.from_table({"s": s, "a": a, "next": following, "p": P.ravel(), "r": PAID.ravel()})


def member(mdps):
    return jax.tree.map(lambda x: x[-1], jaxdp.stack(mdps))


PAYERS = {
    "dense": lambda: MDP(P, PAID),
    "traced": lambda: jax.jit(MDP)(P, PAID),
    "dense to sparse": lambda: MDP(P, PAID).to_sparse(),
    "matrices": lambda: jaxdp.from_arrays(
        list(map(scipy.sparse.csr_array, P.swapaxes(0, 1))), PAID.swapaxes(0, 1), "ass"
    ),
    "table": by_table,
    "function": by_step,
    "tabulated": lambda: pickle.loads(pickle.dumps(by_step().to_dense())),
    "split": lambda: jaxdp.split_states(by_table()),
    "replaced": lambda: MDP(P[::-1], PAID).replace(P=P).replace(start=0),
    "stacked": lambda: member([MDP(P, R), MDP(P, PAID)]),
}


@pytest.mark.parametrize("name", PAYERS)
def test_a_step_pays_the_reward_of_its_outcome(name):
    mdp = PAYERS[name]()
    states, actions, rewards, _ = walk(mdp, np.full((4, 2), 0.5))
    assert_array_equal(rewards, PAID[states[:-1], actions, states[1:]])
    assert_close(mdp.R, (P * PAID).sum(-1))


def test_two_prizes_with_one_next_state_even_in_a_long_row():
    states, following = np.r_[np.zeros(102, int), 1:100], np.r_[0, 0, 0:100, np.zeros(99, int)]
    p, paid = (
        np.r_[0.25, 0.25, np.full(100, 0.005), np.ones(99)],
        np.r_[-1, -2, 0:100, np.zeros(99)],
    )
    mdp = jaxdp.from_table({"s": states, "a": 0, "next": following, "p": p, "r": paid})
    assert mdp.P.spill is not None
    for form in mdp, mdp.to_dense():
        path = walk(form, np.zeros(100, int))
        moves = path.states[1:] > 0
        assert_array_equal(path.rewards[moves], path.states[1:][moves])
        assert set(path.rewards[~moves]) == {-2, -1, 0}


def test_ready_made_problems_pay_by_outcome():
    lost = walk(problems.gridworld("..T", slip=0.5, bump=-1), np.ones(3, int))
    assert set(lost.rewards) == {-1, 0, 1}
    for mdp in problems.gambler(6), problems.inventory(), problems.queue(3):
        means = (mdp.P.probabilities * mdp.outcome_rewards.values).sum(-1)
        assert_close(means[mdp.mask], mdp.R[mdp.mask])


def test_mean_rewards_follow_new_transitions_or_a_warning_says_that_they_dont():
    mdp, Ps = MDP(P, PAID), np.stack([P[::-1], P[:, ::-1]])
    v = (Ps[1] * PAID).sum(-1).max(1)
    v = (Ps[0] * (PAID + v)).sum(-1).max(1)
    assert_close(jaxdp.backward_induction(mdp, 2, transitions=Ps).v[0], v)
    states, actions, rewards, _ = walk(mdp, steps=2, transitions=Ps)
    assert_array_equal(rewards, PAID[states[:-1], actions, states[1:]])
    with pytest.warns(UserWarning, match="keeps only its mean reward"):
        other = mdp.replace(P=Sparse(SUCCESSORS[..., :1], np.ones((4, 2, 1))))
    assert_close(walk(other).rewards, np.full(200, mdp.R[0, 0]))
    assert_close(walk(mdp.replace(R=np.ones(4))).rewards, np.ones(200))


def test_solvers_carry_no_rewards_of_outcomes():
    sizes = [x.shape for x in jax.tree.leaves(MDP(P, PAID).model())]
    assert sizes.count(P.shape) == 1


# What is allowed


WEALTH, WAGES = np.arange(6.0), np.array([0.5, 9, 2.5, 0.5])
SPENT = WEALTH[:, None] + WAGES[:, None, None] - WEALTH
UTILITY = np.where(SPENT > 0, np.sqrt(abs(SPENT)), -np.inf)


def best_life(rewards):
    v = np.zeros(6)
    for R in rewards[::-1]:
        v = (R + v).max(1)
    return v


@pytest.mark.parametrize("mask", [None, np.tile(WEALTH != 2, (6, 1))], ids=["free", "masked"])
def test_each_age_has_its_own_budget_within_the_mask(mask):
    allowed = UTILITY if mask is None else np.where(mask, UTILITY, -np.inf)

    @quick_jit
    def live(mdp, rewards):
        sol = jaxdp.backward_induction(mdp, 4, rewards=rewards)
        visits = jaxdp.occupancy(mdp, sol.policy, 1, 0, horizon=4, per_step=True, rewards=rewards)
        path = jaxdp.simulate(KEY, mdp, sol.policy, 0, 4, rewards=rewards)
        return sol.v[0], (visits * jnp.where(visits > 0, rewards, 0)).sum(), path.total()

    young, v = MDP(Exogenous([[1.0]]), UTILITY[0], mask=mask), best_life(allowed)
    assert_close(live(young, UTILITY), (v, v[0], v[0]))
    assert_close(young.replace(R=UTILITY[2]).R, allowed[2])
    assert_array_equal(young.replace(R=np.zeros((6, 6))).mask, young.mask)
    batch = jaxdp.stack([young, MDP(young.P, UTILITY[0])])
    assert_close(batch.replace(R=UTILITY[[2, 2]]).R, np.stack([allowed[2], UTILITY[2]]))


def test_a_row_is_checked_at_the_step_that_allows_it():
    unusable = np.broadcast_to(np.eye(6), (6, 6, 6)) * (UTILITY[0] > -np.inf)[..., None]
    with pytest.raises(ValueError, match=r"at step 1, state 0, action 1.*sum to 0"):
        jaxdp.backward_induction(MDP(unusable, UTILITY[0]), 4, rewards=UTILITY)


def test_a_dead_end_matters_only_at_its_own_age():
    rewards = np.where(SPENT > 1, UTILITY, -np.inf)
    mdp = MDP(Exogenous([[1.0]]), rewards[1], dead_ends=True)
    v = jaxdp.backward_induction(mdp, 4, rewards=rewards).v[0]
    assert_close(v, best_life(rewards))
    assert np.isneginf(v).tolist() == [True] + [False] * 5


def test_pairs_that_are_not_listed_stay_forbidden_except_in_terminal_states():
    pairs = jaxdp.from_pairs([0, 0, 1], [0, 1, 0], np.eye(3)[[1, 2, 2]], [1, 2, 3], terminal=[2])
    table = {"s": [0, 0, 1], "a": [0, 1, 0], "next": [1, 2, 2], "p": 1, "r": [1, 2, 3]}
    for mdp in pairs, jaxdp.from_table(table, terminal=True):
        assert mdp.R.tolist() == [[1, 2], [3, -np.inf], [0, 0]]
        new = mdp.replace(R=[[-np.inf, 5], [5, 5], [0, 0]])
        assert new.mask.tolist() == [[False, True], [True, False], [True, True]]
