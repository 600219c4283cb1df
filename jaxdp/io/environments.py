"""Gymnasium environments that publish their transition table."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxdp.core.inputs import is_rounded_zero
from jaxdp.core.optional import require
from jaxdp.io.outcomes import Outcomes, from_listed
from jaxdp.io.wrappers import Outcome, Table, is_number, through_wrappers
from jaxdp.model.mdp import MDP


def from_gymnasium(env: Any, **options: Any) -> MDP:
    """The model in an environment's table `P`.

    States and actions keep their numbers. One terminal state is added after the last, and every
    `terminated` transition leads there. `mdp.start` is the start distribution, if there is one.

    The outermost table is used, with what the wrappers around it do to rewards, actions, endings
    and the numbers of states. One that depends on chance or on the past is refused. Step limits
    are not part of the model.

    Args:
        env: The environment, or its registered name.
        **options: Those of `MDP`, such as `terminal_value=`.
    """
    layers = [require("gymnasium").make(env) if isinstance(env, str) else env]
    while layers[-1] is not getattr(layers[-1], "unwrapped", layers[-1]):
        layers.append(layers[-1].env)
    depth = _owner(layers, "P")
    given = getattr(layers[depth], "P", None)
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise ValueError(
            f"{type(layers[-1]).__name__} has no transition table: env.unwrapped.P[s][a] must list "
            "(probability, next state, reward, terminated), as in FrozenLake, CliffWalking and "
            "Taxi; describe other environments with jaxdp.from_function"
        )
    if depth == len(layers) - 1:
        _warn_of_other_rules(layers[-1])
    end = len(given)
    table, start = through_wrappers(_table(given), end, _start(layers), layers[: depth + 1])

    rows = [(*pair, *outcome) for pair, outcomes in table.items() for outcome in outcomes]
    states, actions, p, successors, rewards, ended = map(np.array, zip(*rows, strict=True))
    A = actions.max() + 1
    outcomes = Outcomes((end + 1, A), states * A + actions, np.where(ended, end, successors), p)
    P, kept = outcomes.with_rewards(rewards)
    options = {"start": None if start is None else np.append(start, 0)} | options
    terminal = np.arange(end + 1) == end
    R = outcomes.expected(rewards)
    return from_listed(P, R, outcomes.listed, terminal=terminal, outcome_rewards=kept, **options)


def _owner(layers: list[Any], name: str) -> int:
    """The outermost layer that has an attribute of its own, not just that of one inside it."""
    owner = len(layers) - 1
    for depth in reversed(range(owner)):
        value = getattr(layers[depth], name, None)
        if value is not None and value is not getattr(layers[owner], name, None):
            owner = depth
    return owner


def _start(layers: list[Any]) -> Any:
    name = "initial_state_distrib"
    return getattr(layers[_owner(layers, name)], name, getattr(layers[-1], "isd", None))


def _warn_of_other_rules(env: Any) -> None:
    """Warn where `step` is known to do more than draw from the table."""
    steps = [kind.__module__ for kind in type(env).__mro__ if "step" in vars(kind)]
    is_overridden = any(".toy_text." in module for module in steps[1:])
    if is_overridden or getattr(env, "fickle_passenger", False):
        warnings.warn(
            f"{type(env).__name__}.step has rules of its own; the model is the table P alone",
            stacklevel=3,
        )


def _table(given: Any) -> Table:
    return {
        (state, action): [_outcome(x, state, action, len(given)) for x in outcomes]
        for state, actions in _items(given)
        for action, outcomes in _items(actions)
        if len(outcomes)
    }


def _outcome(listed: Any, state: Any, action: Any, S: int) -> Outcome:
    place = f"P[{state!r}][{action!r}] lists"
    if len(listed) != 4 or (listed[0] < 0 and not is_rounded_zero(np.asarray(listed[0] * 1.0))):
        raise ValueError(f"{place} {listed}, not (probability, next state, reward, terminated)")
    p, successor, reward, ended = listed
    is_state = is_number(successor, S)
    if not (is_number(state, S) and is_number(action, np.inf) and (ended or is_state)):
        raise ValueError(
            f"{place} {listed}, but states must be numbered 0 to {S - 1}, and actions from 0; "
            "for other labels use jaxdp.from_table"
        )
    return Outcome(
        max(float(p), 0.0), int(successor if is_state else state), float(reward), bool(ended)
    )


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
