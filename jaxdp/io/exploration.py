"""A model from its rules, by visiting every state that they lead to."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from jaxdp.core.inputs import count, is_rounded_zero
from jaxdp.io.columns import unlisted
from jaxdp.io.named import Named
from jaxdp.model.mdp import MDP

MAX_STATES = 1_000_000
OUTCOMES_PER_STATE = 20  # of the limit, or of the default one if that is larger
RULE = "a list of (probability, next state, reward), with a hashable next state such as a tuple"

Outcome = tuple[float, Any, float]


def explore(
    outcomes: Callable[[Any, Any], Iterable[Outcome]],
    start: Hashable,
    actions: Callable[[Any], Iterable[Any]] | Iterable[Any],
    *,
    max_states: int = MAX_STATES,
    terminal_value: Any = None,
    dead_ends: bool = False,
    normalize: bool = False,
) -> MDP:
    """The model of the states that can be reached from `start`, which is number 0.

    The rules are plain Python. States and actions are any hashable values; see `labels`.

    >>> def toss(heads, action):
    ...     return [(0.5, heads + 1, -1), (0.5, 0, -1)]
    >>> coin = jaxdp.explore(toss, 0, lambda heads: ["toss"] if heads < 2 else [])
    >>> round(float(jaxdp.solve(coin, 1.0).v[0]), 2)
    -6.0

    Args:
        outcomes: `outcomes(state, action)` lists `(probability, next state, reward)`.
        start: Any state.
        actions: `actions(state)` lists those allowed; a state with none is terminal. A plain list
            stands for the same in every state.
        max_states: Refuse to go past this many, or past 20 times as many outcomes (20 million at
            the least).
        terminal_value: A number, a function of the state, or a mapping from states.
        dead_ends, normalize: As in `MDP`. A dead end is a state whose every action pays -inf.
    """
    if not callable(actions):
        actions = (lambda listed: lambda _: listed)(list(actions))
    named = _visit(outcomes, start, actions, count(max_states, "max_states", 1))
    if callable(terminal_value):
        pairs = zip(named.states, named.final.tolist(), strict=True)
        terminal_value = [terminal_value(state) if is_end else 0.0 for state, is_end in pairs]
    return named.model(terminal_value, dead_ends, normalize, start=0)


def _visit(
    outcomes: Callable[..., Any], start: Any, actions: Callable[..., Any], most: int
) -> Named:
    """Breadth first. What can wait is checked on the arrays, since this loop takes all the time."""
    if not _is_hashable(start):
        raise TypeError(f"start is {start!r}, but a state must be hashable; use a tuple")
    states, numbers, action_numbers = [start], {start: 0}, dict[Any, int]()
    here, action, ends, there = (array("q") for _ in range(4))
    p, rewards = array("d"), array("d")
    most_outcomes = OUTCOMES_PER_STATE * max(most, MAX_STATES)

    for s, state in enumerate(states):
        allowed = actions(state)
        if isinstance(allowed, str):
            raise TypeError(f"actions({state!r}) is {allowed!r}; it must list them: [{allowed!r}]")
        for choice in () if allowed is None else allowed:
            if not _is_hashable(choice):
                raise TypeError(f"state {state!r} has the action {choice!r}; make that a tuple")
            listed = outcomes(state, choice)
            for outcome in () if listed is None else listed:
                try:
                    chance, following, reward = outcome
                    if chance == 0:
                        continue
                    number = numbers.setdefault(following, len(states))
                    p.append(chance)
                    rewards.append(reward)
                except (TypeError, ValueError) as error:
                    raise ValueError(
                        f"outcomes({state!r}, {choice!r}) lists {outcome!r}; it must give {RULE}"
                    ) from error
                there.append(number)
                if number == len(states):
                    states.append(following)
                    if number >= most:
                        raise _too_many(f"{most:,} states", following)
            here.append(s)
            action.append(action_numbers.setdefault(choice, len(action_numbers)))
            ends.append(len(there))
            if len(there) + len(here) > most_outcomes:
                raise _too_many(f"{most_outcomes:,} outcomes, from {s + 1:,} states", state)

    if not here:
        raise ValueError(f"the start, {start!r}, has no action, so there is nothing to decide")
    lengths = np.diff(ends, prepend=0)
    owners, choices = np.asarray(here), np.asarray(action)
    named = Named(
        states,
        list(action_numbers),
        owners.repeat(lengths),
        choices.repeat(lengths),
        np.asarray(there),
        np.where(is_rounded_zero(np.asarray(p)), 0, p),
        np.asarray(rewards),
        unlisted(len(states), owners),
    )
    _check(named, owners, choices, lengths)
    return named


def _is_hashable(value: Any) -> bool:
    try:
        return hash(value) is not None
    except TypeError:
        return False


def _too_many(amount: str, last: Any) -> ValueError:
    return ValueError(
        f"the rules lead to more than {amount}, such as {last!r}; if some part of the state grows "
        "without end, or is a float that never repeats, cap or round it; or raise max_states="
    )


def _check(named: Named, owners: np.ndarray, choices: np.ndarray, lengths: np.ndarray) -> None:
    def call(state: int, action: int) -> str:
        return f"outcomes({named.states[state]!r}, {named.actions[action]!r})"

    for i in np.flatnonzero(lengths == 0)[:1]:
        raise ValueError(
            f"{call(owners[i], choices[i])} lists nothing that can happen; it must give {RULE}, "
            "and an action that isn't allowed is left out of actions(state)"
        )
    pairs = np.sort(owners * len(named.actions) + choices)
    for pair in pairs[1:][pairs[1:] == pairs[:-1]][:1]:
        state, action = divmod(pair, len(named.actions))
        raise ValueError(
            f"actions({named.states[state]!r}) lists {named.actions[action]!r} twice; list it once"
        )
    p, rewards = named.probabilities, named.rewards
    for i in np.flatnonzero(~((p >= 0) & (p < math.inf) & (rewards < math.inf)))[:1]:
        raise ValueError(
            f"{call(named.here[i], named.action[i])} lists the probability {p[i]:.7g} and the "
            f"reward {rewards[i]:.7g}; a probability is from 0 to 1, and a reward is finite, or "
            "-inf to forbid the action"
        )
