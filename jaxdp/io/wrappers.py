"""What Gymnasium's wrappers make of a transition table, found by playing it through them."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

# Gymnasium's own wrappers that only watch, or limit the steps.
ONLOOKERS = re.compile(
    "Wrapper|TimeLimit|OrderEnforcing|PassiveEnvChecker|Autoreset|Record.*|Render.*|HumanRendering"
)
TRIAL_STEPS, LONGEST_TRIAL = 4000, 300  # in all and in an episode, to see if the past matters


class Outcome(NamedTuple):
    """An entry of `P[state][action]`."""

    probability: float
    successor: int
    reward: float
    ended: bool


Table = dict[tuple[int, int], list[Outcome]]


class Step(NamedTuple):
    """An action as the table got it, its outcome, and what the wrappers made of that."""

    action: int
    outcome: Outcome
    number: int  # the observation, if that is a number; or else the next state
    reward: float
    ended: bool


def is_number(value: Any, limit: float) -> bool:
    """Whether a value is an integer from 0 up to `limit`."""
    return isinstance(value, int | np.integer) and bool(0 <= value < limit)


def through_wrappers(table: Table, S: int, start: Any, layers: list[Any]) -> tuple[Table, Any]:
    """The table and the start as seen from the first of `layers`; they describe the last."""
    wrappers = [layer for layer in layers[:-1] if not _only_watches(layer)]
    if not wrappers:
        return table, start
    player = Player(table, wrappers, layers[-1])
    with player.in_control():
        actions = player.actions()
        firsts = [player.reset(state) for state in range(S)]
        steps = {(s, a): player.outcomes(s, a) for s in range(S) for a in actions}
        player.confirm({pair: listed for pair, listed in steps.items() if listed})

    entered = {
        (x.outcome.successor, x.number) for row in steps.values() for x in row if not x.ended
    }
    numbers = np.array(firsts)
    if any(firsts[state] != number for state, number in entered):  # `reset` has ideas of its own
        numbers, start = np.array([dict(entered).get(state, state) for state in range(S)]), None
    if sorted(numbers) != list(range(S)) or any(numbers[s] != number for s, number in entered):
        player.refuse(f"their observations are not the {S} states, numbered from 0")

    def seen(x: Step) -> Outcome:
        return Outcome(x.outcome.probability, numbers[x.outcome.successor], x.reward, x.ended)

    table = {(numbers[s], a): list(map(seen, row)) for (s, a), row in steps.items()}
    return table, None if start is None else np.asarray(start)[np.argsort(numbers)]


def _only_watches(wrapper: Any) -> bool:
    kind = type(wrapper)
    return kind.__module__.startswith("gymnasium.") and bool(ONLOOKERS.fullmatch(kind.__name__))


class StandIn:
    """Takes an environment's place inside its wrappers, and moves as it is told to."""

    def __init__(self, table: Table, env: Any) -> None:
        self._table, self._env = table, env
        self.np_random = np.random.default_rng(0)
        self.at, self.index = 0, 0
        self.taken: list[tuple[int, Outcome | None]] = []
        # Gymnasium's own tables keep the state in `s`, where wrappers may read it.
        kinds = type(env.unwrapped).__mro__
        self.shows_state = hasattr(env.unwrapped, "s") or any(
            ".toy_text." in x.__module__ for x in kinds
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not self.shows_state and not name.endswith("_space"):
            raise ValueError(f"they read env.{name}, and the state is not kept in env.unwrapped.s")
        return getattr(self._env, name)

    def move(self, state: int, action: int | None = None) -> None:
        self.at = state
        if self.shows_state:
            vars(self._env.unwrapped).update(s=state, lastaction=action)

    def reset(self, **_: Any) -> tuple[int, dict[str, Any]]:
        self.move(self.at)
        return self.at, {"prob": 1}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        listed = self._table.get((self.at, int(action)))
        outcome = listed[self.index % len(listed)] if listed else None
        self.taken.append((int(action), outcome))
        p, successor, reward, ended = outcome or (1.0, self.at, 0.0, False)
        self.move(successor, int(action))
        return successor, reward, ended, False, {"prob": p}


class Player:
    """Copies of some wrappers, outermost first, around a stand-in for the table's environment."""

    def __init__(self, table: Table, wrappers: list[Any], env: Any) -> None:
        self.table, self.wrappers, self.env = table, wrappers, env
        self.stand_in = StandIn(table, env)
        self.outer: Any = self.stand_in

    def refuse(self, reason: str, cause: Exception | None = None) -> NoReturn:
        names = ", ".join(type(wrapper).__name__ for wrapper in self.wrappers)
        raise ValueError(
            f"the wrappers ({names}) can't be put in a table: {reason}; leave out the one at "
            "fault, or give the outermost a table P of its own that includes what they do"
        ) from cause

    @contextlib.contextmanager
    def in_control(self) -> Iterator[None]:
        """Play, and then leave the caller's environment as it was."""
        base = self.env.unwrapped
        before = dict(vars(base))
        try:
            shared = base if self.stand_in.shows_state else self.stand_in
            for wrapper in reversed(self.wrappers):
                self.outer = copy.deepcopy(wrapper, {id(base): shared, id(wrapper.env): self.outer})
            yield
        except Exception as error:
            self.refuse(str(error) if type(error) is ValueError else repr(error), error)
        finally:
            vars(base).clear()
            vars(base).update(before)

    def actions(self) -> range:
        """The actions that the outermost wrapper takes."""
        space = self.wrappers[0].action_space
        if space == self.env.action_space:
            return range(1 + max(action for _, action in self.table))
        if not is_number(getattr(space, "n", None), np.inf) or getattr(space, "start", 0) != 0:
            raise ValueError(f"their actions, {space}, are not numbered from 0")
        return range(space.n)

    def reset(self, state: int) -> int:
        """Start an episode in a state, and give its number."""
        self.stand_in.at = state
        observation, _ = self.outer.reset()
        self.stand_in.move(state)
        return _number(observation, state)

    def step(self, action: int, index: int) -> Step | None:
        """Take an action, with the outcome that has this index; None if the table has none."""
        self.stand_in.index, self.stand_in.taken = index, []
        observation, reward, ended, *_ = self.outer.step(action)
        if len(self.stand_in.taken) != 1:
            raise ValueError(f"one of their steps took {len(self.stand_in.taken)} of the table's")
        action, outcome = self.stand_in.taken[0]
        if outcome is None:
            return None
        number = _number(observation, outcome.successor)
        return Step(action, outcome, number, float(reward), bool(ended))

    def outcomes(self, state: int, action: int) -> list[Step]:
        """Every outcome of a pair, each as the first step of an episode."""

        def first_step(index: int) -> Step | None:
            self.reset(state)
            return self.step(action, index)

        first = first_step(0)
        count = len(self.table[state, first.action]) if first else 0
        return [step for step in map(first_step, range(count)) if step]

    def confirm(self, steps: dict[tuple[int, int], list[Step]]) -> None:
        """Play long episodes, in which each step must go as it did when it was the first."""
        rng = np.random.default_rng(0)
        choices: dict[int, list[tuple[int, int, Step]]] = {}
        for (state, action), listed in steps.items():
            choices.setdefault(state, []).extend((action, *x) for x in enumerate(listed))
        played = 0
        while played < TRIAL_STEPS:
            self.reset(state := list(choices)[rng.integers(len(choices))])
            for left in reversed(range(rng.integers(LONGEST_TRIAL) + 1)):
                options = [x for x in choices[state] if left and not x[2].ended] or choices[state]
                action, index, expected = options[rng.integers(len(options))]
                if self.step(action, index) != expected:
                    raise ValueError(
                        f"action {action} in state {state} depends on chance or on earlier steps"
                    )
                played, state = played + 1, expected.outcome.successor
                if expected.ended or state not in choices:
                    break


def _number(observation: Any, state: int) -> int:
    """An observation that isn't one integer can't be mistaken for a state's number."""
    is_integer = (
        isinstance(observation, int | np.integer | np.ndarray) and np.ndim(observation) == 0
    )
    return int(observation) if is_integer and np.asarray(observation).dtype.kind in "iu" else state
