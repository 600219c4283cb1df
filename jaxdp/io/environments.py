"""Gymnasium environments that publish their transition table."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxdp.core.optional import require
from jaxdp.io.outcomes import Outcomes
from jaxdp.model.mdp import MDP


def from_gymnasium(env: Any) -> MDP:
    """The model in `env.unwrapped.P`, given an environment or its registered name.

    States and actions keep their numbers. One terminal state is added after the last, and every
    `terminated` transition leads there. `mdp.start` is the start distribution, if there is one.
    A `RewardWrapper` is applied; other wrappers, step limits among them, are not in the table.
    """
    if isinstance(env, str):
        env = require("gymnasium").make(env)
    inner = getattr(env, "unwrapped", env)
    table = getattr(inner, "P", None)
    if not isinstance(table, Mapping | list | tuple) or not table:
        raise ValueError(
            f"{type(inner).__name__} has no transition table: env.unwrapped.P[s][a] must list "
            "(probability, next state, reward, terminated), as in FrozenLake, CliffWalking and "
            "Taxi; describe other environments with jaxdp.from_function"
        )
    end = len(table)
    states, actions, p, successors, rewards = map(np.array, zip(*_rows(table), strict=True))
    A = actions.max() + 1
    outcomes = Outcomes((end + 1, A), states * A + actions, successors, p.astype(float))
    R = outcomes.expected(_wrapped(env, rewards))
    start = getattr(inner, "initial_state_distrib", getattr(inner, "isd", None))
    return MDP(
        outcomes.transitions(),
        R,
        terminal=np.arange(end + 1) == end,
        start=None if start is None else np.append(start, 0),
    )


def _rows(table: Any) -> Iterable[tuple[int, int, float, int, float]]:
    S = len(table)
    for state, actions in _items(table):
        for action, outcomes in _items(actions):
            is_pair = _is_below(state, S) and _is_below(action, np.inf)
            for outcome in outcomes:
                if len(outcome) != 4 or outcome[0] < 0:
                    raise ValueError(
                        f"P[{state!r}][{action!r}] lists {outcome}, "
                        "not (probability, next state, reward, terminated)"
                    )
                p, successor, reward, ended = outcome
                if not (is_pair and (ended or _is_below(successor, S))):
                    raise ValueError(
                        f"P[{state!r}][{action!r}] lists {outcome}, but states must be numbered 0 "
                        f"to {S - 1}, and actions from 0; for other labels use jaxdp.from_table"
                    )
                yield int(state), int(action), p, S if ended else int(successor), reward


def _is_below(number: Any, limit: float) -> bool:
    return isinstance(number, (int, np.integer)) and bool(0 <= number < limit)


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, Mapping) else enumerate(table)


def _wrapped(env: Any, rewards: np.ndarray) -> np.ndarray:
    """The rewards as they come out of the wrappers."""
    if env is getattr(env, "unwrapped", env):
        return rewards
    rewards = _wrapped(env.env, rewards)
    if callable(getattr(type(env), "reward", None)):
        return np.array([env.reward(reward) for reward in rewards], float)
    return rewards
