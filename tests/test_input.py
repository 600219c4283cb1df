"""Bad input is refused, with the place, the number and the remedy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxdp
from jaxdp import MDP, Exogenous, Sparse, Status
from tests.families import assert_close, random_mdp

P, R = random_mdp()
FIRST, UNIFORM = np.zeros(6, int), np.full((6, 3), 1 / 3)
NEXT, CERTAIN = np.array([[0, 1], [2, 0], [2, 1]])[..., None], np.ones((3, 2, 1))


def edited(array, place, value):
    array = np.array(array)
    array[place] = value
    return array


def line(step, events=(0,), probabilities=(1.0,), states=3):
    return jaxdp.from_function(step, states, 2, events, probabilities)


BAD_MODELS = {
    r"state 2 has no allowed action.*terminal=": lambda: MDP(P, edited(R, 2, -np.inf)),
    r"state 3 has no allowed action": lambda: MDP(P, R, mask=edited(R > 0, 3, False)),
    r"state 2, action 1.*NaN": lambda: MDP(P, edited(R, (2, 1), np.nan)),
    r"state 2, action 1.* inf": lambda: MDP(P, edited(R, (2, 1), np.inf)),
    r"state 2, action 1.*next state 0 is NaN": lambda: MDP(edited(P, (2, 1, 0), np.nan), R),
    r"state 0, action 0.*sum to 0\.9.*normalise.*17 more": lambda: MDP(0.9 * P, R),
    r"state 0, action 0.*sum to 1\.001": lambda: MDP(1.001 * P, R),
    r"state 4, action 2.*next state 1 is -0\.5": lambda: MDP(
        edited(P, (4, 2), [1.5, -0.5, 0, 0, 0, 0]), R
    ),
    r"\[a, s, s'\].*from_arrays": lambda: MDP(P.transpose(1, 0, 2), R),
    r"\[s, s', a\].*from_arrays": lambda: MDP(P.transpose(0, 2, 1), R),
    r"Markov chain": lambda: MDP(P[:, 0], R),
    r"P must have shape": lambda: MDP(np.zeros((0, 3, 0)), np.zeros((0, 3))),
    r"R must have shape \(6, 3\).*transposed": lambda: MDP(P, R.T),
    r"inside vmap": lambda: MDP(P, np.stack([R, R])),
    r"R must be an array of real numbers": lambda: MDP(P, R + 1j),
    r"P must be an array of real numbers": lambda: MDP(P.astype(str), R),
    r"mask must have shape \(6, 3\)": lambda: MDP(P, R, mask=np.ones(6, bool)),
    r"terminal must be 6 bools, or states from 0 to 5": lambda: MDP(P, R, terminal=[6]),
    r"state 1, action 0.*next state 3 .*subtract 1": lambda: MDP(
        Sparse(NEXT + 1, CERTAIN), R[:3, :2]
    ),
    r"state 0, action 0.*next state -1": lambda: MDP(Sparse(NEXT - 1, CERTAIN), R[:3, :2]),
    r"successors\[2, 1, 0\] is 4294967296": lambda: Sparse(edited(NEXT, (2, 1), 2**32), CERTAIN),
    r"successors must be integers": lambda: Sparse(NEXT + 0.5, CERTAIN),
    r"both have shape \[S, A, K\]": lambda: Sparse(NEXT[..., 0], CERTAIN),
    r"multiple of 3 rows": lambda: Sparse.from_scipy(scipy.sparse.eye(4, 3)),
    r"shock must have shape \[Z, Z\]": lambda: Exogenous(UNIFORM),
    r"2 levels need 2 actions": lambda: MDP(Exogenous(np.eye(3)), R),
    r"state 0, action 0.*out of range": lambda: MDP(Exogenous(np.eye(3), np.full((6, 3), 2)), R),
    r"state 2, action 1.*off the grid": lambda: line(lambda s, a, _: (s + a, 0.0)),
    r"1 events need as many probabilities": lambda: line(
        lambda s, *_: (s, 0.0), probabilities=[0.5, 0.5]
    ),
    r"must be 1 integers, not float": lambda: line(lambda s, *_: (s / 2, 0.0)),
    r"states must be a positive int": lambda: line(None, states=(3, 0)),
    r"more than the limit": lambda: line(None, states=(10**6, 10**6)),
    r"at least one model": lambda: jaxdp.stack([]),
    r"model 1 is MDP\(5 states": lambda: jaxdp.stack([MDP(P, R), MDP(*random_mdp(S=5))]),
}
BAD_CALLS = {
    r"gamma must lie in \[0, 1\], not 1\.1": lambda mdp: jaxdp.solve(mdp, 1.1),
    r"gamma must lie in \[0, 1\], not -0\.1": lambda mdp: jaxdp.solve(mdp, -0.1),
    r"gamma must lie in \[0, 1\], not nan": lambda mdp: jaxdp.solve(mdp, np.nan),
    r"not 1\.000000001": lambda mdp: jaxdp.solve(mdp, 1 + 1e-9),
    r"gamma must be one number.*vmap": lambda mdp: jaxdp.solve(mdp, [0.5, 0.9]),
    r"temperature must be positive.*-1": lambda mdp: jaxdp.solve(mdp, 0.9, temperature=-1),
    r"tol .*0 or more": lambda mdp: jaxdp.solve(mdp, 0.9, tol=-1e-3),
    r"max_iterations must be 0 or more": lambda mdp: jaxdp.solve(mdp, 0.9, max_iterations=-1),
    r"trace must be a whole number": lambda mdp: jaxdp.solve(mdp, 0.9, trace=2.5),
    r"the trace.*TB": lambda mdp: jaxdp.solve(mdp, 0.9, trace=10**12),
    r"v0 must have one value for each of 6": lambda mdp: jaxdp.solve(mdp, 0.9, v0=np.zeros(5)),
    r"v0 is NaN at state 4": lambda mdp: jaxdp.value_iteration(
        mdp, 0.9, v0=edited(R[:, 0], 4, np.nan)
    ),
    r"sweeps must be a whole number, 1 or more": lambda mdp: jaxdp.truncated_policy_iteration(
        mdp, 0.9, sweeps=0
    ),
    r"horizon must be a whole number": lambda mdp: jaxdp.backward_induction(mdp, -1),
    r"action 3 in state 2.*0 to 2": lambda mdp: jaxdp.evaluate(mdp, edited(FIRST, 2, 3), 0.9),
    r"action -1 in state 2": lambda mdp: jaxdp.evaluate(mdp, edited(FIRST, 2, -1), 0.9),
    r"action 1 in state 5.*forbidden": lambda mdp: jaxdp.evaluate(mdp, FIRST + 1, 0.9),
    r"action 1 in state 5, where": lambda mdp: jaxdp.evaluate(mdp, UNIFORM, 0.9),
    r"state 0 sum to 2": lambda mdp: jaxdp.evaluate(mdp, 2 * np.eye(3)[FIRST], 0.9),
    r"policy must be 6 integer actions": lambda mdp: jaxdp.evaluate(mdp, np.zeros(6), 0.9),
    r"not None": lambda mdp: jaxdp.evaluate(mdp, None, 0.9),
    r"start sum to 6": lambda mdp: jaxdp.occupancy(mdp, FIRST, 0.9, np.ones(6)),
    r"need a horizon": lambda mdp: jaxdp.occupancy(mdp, FIRST, 0.9, 0, per_step=True),
    r"batch of shape \(2,\).*vmap": lambda mdp: jaxdp.solve(jaxdp.stack([mdp, mdp]), 0.9),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model(message):
    with pytest.raises(ValueError, match=message):
        BAD_MODELS[message]()


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](MDP(P, edited(R, (5, 1), -np.inf)))


def test_wrong_types():
    with pytest.raises(TypeError, match=r"MDP\(P, R\)"):
        jaxdp.solve((P, R), 0.9)
    with pytest.raises(TypeError, match=r"'max_iter'.*max_iterations"):
        jaxdp.solve(MDP(P, R), 0.9, max_iter=3)


def test_a_concrete_model_is_checked_inside_jit_too():
    with pytest.raises(ValueError, match=r"sum to 0\.9"):
        jax.jit(lambda gamma: jaxdp.solve(MDP(0.9 * P, R), gamma))(0.9)


def test_a_model_that_jax_rebuilt_is_checked_again():
    mdp = jax.tree.map(lambda x: 0.9 * x, MDP(P, R))
    with pytest.raises(ValueError, match=r"sum to 0\.9"):
        jaxdp.solve(mdp, 0.9)


def test_traced_indices_out_of_range_fail_their_member(float64):
    successors = np.stack([NEXT, NEXT + 1, NEXT - 1, NEXT + 2**32, NEXT])
    policies = edited(np.zeros((5, 3), int), (4, 0), 2**32)

    def evaluate(successors, policy):
        return jaxdp.evaluate(MDP(Sparse(successors, CERTAIN), R[:3, :2]), policy, 0.9)

    sol = jax.vmap(evaluate)(successors, policies)
    assert sol.status.tolist() == [0, *[Status.BAD_SUCCESSOR] * 3, Status.BAD_POLICY]
    assert np.isnan(sol.v[1:]).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_rewards_by_state_or_by_transition(wrap):
    rewards = wrap(lambda P, R: MDP(P, R).R)
    assert_close(rewards(P, R[:, 0]), R[:, [0, 0, 0]])
    certain = edited(P, (0, 0), np.eye(6)[1])
    detailed = np.random.default_rng(0).normal(size=P.shape)
    expected = edited((certain * detailed).sum(-1), (1, 1), -np.inf)
    detailed[0, 0, 2] = detailed[1, 1, 3] = -np.inf  # only the second can happen
    assert_close(rewards(certain, detailed), expected)


def test_terminal_states_by_flag_or_by_number_and_whatever_their_rows():
    flags = np.isin(np.arange(6), (1, 4))
    for terminal in (flags, flags.astype(int), [1, 4], jnp.array([4, 1])):
        mdp = MDP(edited(P, 1, np.nan), edited(R, 4, -np.inf), terminal=terminal)
        np.testing.assert_array_equal(mdp.terminal, flags)


def test_a_model_is_an_immutable_pytree():
    mdp = MDP(P, R, mask=R > 0.1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        mdp.R = R
    assert_close(jax.tree.leaves(mdp), [P, np.where(R > 0.1, R, -np.inf)])
    np.testing.assert_array_equal(mdp.mask, R > 0.1)
    assert_close(mdp.replace(R=2 * R).R, np.where(R > 0.1, 2 * R, -np.inf))
    assert (mdp.num_states, mdp.num_actions) == (6, 3)
