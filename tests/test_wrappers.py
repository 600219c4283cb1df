"""A model from Gymnasium is the environment that the user would step through."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp

gym = pytest.importorskip("gymnasium")
wrappers = gym.wrappers


def lake(**options):
    return gym.make("FrozenLake-v1", **options)


class CostlyHoles(gym.RewardWrapper):
    def reward(self, reward):
        return reward - (self.unwrapped.desc.flat[self.unwrapped.s] == b"H")


class Shaped(gym.Wrapper):
    """Pays for progress, ends the episode in the second row, and charges for going up."""

    def reset(self, **options):
        self.last, info = self.env.reset(**options)
        return self.last, info

    def step(self, action):
        state, reward, ended, *rest = self.env.step(action)
        reward, self.last = reward + state - self.last - 0.5 * (action == 3), state
        return state, reward, ended or state == 6, *rest


class Tiring(gym.Wrapper):
    def reset(self, **options):
        self.steps = 0
        return self.env.reset(**options)

    def step(self, action):
        state, reward, *rest = self.env.step(action)
        self.steps += 1
        return state, reward - (self.steps > 50), *rest


def with_a_closure(env):
    return wrappers.TransformReward(env, lambda reward: reward + env.unwrapped.s)


def renumbered(env):
    return wrappers.TransformObservation(env, lambda s: (s + 3) % 16, env.observation_space)


WRAPPED = {
    "reads the state": CostlyHoles,
    "closes over the environment": with_a_closure,
    "overrides step": Shaped,
    "fewer actions": lambda env: wrappers.TransformAction(
        env, lambda a: [2, 1][a], gym.spaces.Discrete(2)
    ),
    "other numbers": renumbered,
    "several": lambda env: wrappers.ClipReward(renumbered(Shaped(CostlyHoles(env))), -2, 2),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_every_real_step_is_an_outcome_of_the_model(name):
    env, rng = WRAPPED[name](lake()), np.random.default_rng(0)
    state, _ = env.reset(seed=0)
    mdp = jax.device_get(jaxdp.from_gymnasium(env))
    assert env.unwrapped.s == 0 and mdp.start[state] == 1
    assert mdp.num_actions == env.action_space.n
    successors, p = mdp.P.successors, mdp.P.probabilities
    paid = mdp.outcome_rewards.values
    assert_allclose((p * paid).sum(-1), mdp.R, atol=1e-5)
    for action in rng.integers(mdp.num_actions, size=3000):
        following, reward, ended, truncated, _ = env.step(action)
        same = (successors[state, action] == (16 if ended else following)) & (p[state, action] > 0)
        assert reward in paid[state, action][same]
        state = env.reset()[0] if ended or truncated else following


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (Tiring, "Tiring.*on chance or on earlier steps"),
        (wrappers.NormalizeReward, "on chance or on earlier steps"),
        (lambda env: wrappers.StickyAction(env, 0.1), "on chance or on earlier steps"),
        (lambda env: wrappers.TransformObservation(env, lambda s: s // 4, None), "not the 16"),
    ],
)
def test_a_wrapper_that_no_table_describes_is_refused(wrap, message):
    env = wrap(lake())
    with pytest.raises(ValueError, match=message):
        jaxdp.from_gymnasium(env)
    assert not hasattr(env.unwrapped, "s")


def test_observations_that_are_not_numbers_change_nothing():
    one_hot = jaxdp.from_gymnasium(wrappers.FlattenObservation(lake()))
    assert_allclose(one_hot.R, jaxdp.from_gymnasium(lake()).R)


def test_the_outermost_table_is_the_model():
    env = gym.Wrapper(CostlyHoles(lake()))
    env.P = lake(is_slippery=False).unwrapped.P
    mdp = jaxdp.from_gymnasium(wrappers.TransformReward(env, lambda reward: 3 * reward))
    assert mdp.P.width == 1
    assert (mdp.R.min(), mdp.R.max()) == (0, 3)


def test_rules_outside_the_table_get_a_warning():
    with pytest.warns(UserWarning, match="rules of its own"):
        jaxdp.from_gymnasium(gym.make("Taxi-v4", fickle_passenger=True))


def test_an_episode_wins_or_loses_and_visits_weigh_the_rewards():
    """On the large lake, one move may end in the goal or in a hole."""
    mdp, right = jaxdp.from_gymnasium(lake(map_name="8x8")), np.full(65, 2)
    keys = jax.random.split(jax.random.key(1), 1000)
    returns = np.asarray(jax.vmap(lambda k: jaxdp.simulate(k, mdp, right, 62, 50).total())(keys))
    value = (jaxdp.occupancy(mdp, right, 1.0, 62, horizon=50) * mdp.R).sum()
    assert set(returns) == {0, 1}
    assert value == pytest.approx(0.5) and abs(returns.mean() - 0.5) < 0.06


def test_options_go_to_the_model():
    mdp = jaxdp.from_gymnasium("FrozenLake-v1", terminal_value=-2, dead_ends=True, normalize=True)
    assert mdp.terminal_value[-1] == -2 and mdp.dead_ends and mdp.normalize
