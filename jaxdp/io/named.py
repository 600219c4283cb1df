"""From outcomes whose states and actions have labels to a model that keeps those."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxdp.core.status import NO_ACTION_REMEDY
from jaxdp.io.columns import item, tidy, unlisted
from jaxdp.io.labels import Labels, as_index, labelled
from jaxdp.io.outcomes import Outcomes, from_listed
from jaxdp.model.checks import SUM_TOLERANCE
from jaxdp.model.mdp import MDP

FEW_PAIRS = 1 << 20  # up to here every action has the same number in every state
MOST_WASTE = 4  # and beyond it too, unless that makes the arrays this many times larger


@dataclasses.dataclass
class Named:
    """Outcome i goes from state `here[i]` by `action[i]` to `there[i]`; all are numbers of labels.

    Attributes:
        final: Which states are terminal. After those with labels there may be one more.
        batch, member: The labels of a batch's models, and the number of each outcome's.
        rows: Where the user finds each outcome, if that is a row of a table.
        renumbers: Whether a state may number its own actions, where that saves much memory.
    """

    states: Any
    actions: Any
    here: np.ndarray
    action: np.ndarray
    there: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    final: np.ndarray
    batch: Any = None
    member: np.ndarray | None = None
    rows: Any = None
    renumbers: bool = True

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Each outcome's action number, and `Labels.choices`."""
        S, A = len(self.final), max(len(self.actions), 1)
        if self.renumbers and S * A > FEW_PAIRS:  # as when the action is "go to that state"
            pairs, pair = np.unique(self.here * A + self.action, return_inverse=True)
            owner = pairs // A
            slot = np.arange(len(pairs)) - np.searchsorted(owner, owner)
            if MOST_WASTE * (slot.max() + 1) < A:
                choices = np.full((S, slot.max() + 1), -1)
                choices[owner, slot] = pairs % A
                return slot[pair], choices
        return self.action, np.broadcast_to(np.arange(A), (S, A))

    @cached_property
    def labels(self) -> Labels:
        """What the model's numbers stand for."""
        return Labels(self.states, self.actions, self._slots[1][: len(self.states)], self.batch)

    @cached_property
    def outcomes(self) -> Outcomes:
        """The same outcomes, by the model's pairs."""
        slot, choices = self._slots
        shape, pairs = choices.shape, self.here * choices.shape[1] + slot
        if self.member is not None:
            shape, pairs = (len(self.batch), *shape), self.member * choices.size + pairs
        return Outcomes(shape, pairs, self.there, self.probabilities)

    def ending(self, terminal_value: Any) -> dict[str, Any]:
        """The arguments of `MDP` for the terminal states, whose values may come under labels."""
        values = _terminal_values(terminal_value, self.states, self.final)
        return {"terminal": self.final if self.final.any() else None, "terminal_value": values}

    def model(self, terminal_value: Any, dead_ends: bool, normalize: bool, **options: Any) -> MDP:
        """The model, in which a pair with no outcome is forbidden."""
        R = self.outcomes.expected(self.rewards)
        self._refuse_incomplete(R, dead_ends, normalize)
        P, kept = self.outcomes.with_rewards(self.rewards)
        options |= self.ending(terminal_value) | {"dead_ends": dead_ends, "normalize": normalize}
        mdp = from_listed(P, R, self.outcomes.listed, outcome_rewards=kept, **options)
        return labelled(mdp, self.labels)

    def _refuse_incomplete(self, R: np.ndarray, dead_ends: bool, normalize: bool) -> None:
        """The model's own rules, for every member of a batch and in the user's terms."""

        def name(*place: Any) -> str:
            member = [f"model {item(self.batch, i)!r}, " for i in place[:-1]]
            return f"{''.join(member)}state {item(self.states, place[-1])!r}"

        allowed, totals = ~np.isneginf(R), self.outcomes.sums
        for place in np.argwhere(~allowed.any(-1) & ~self.final & (not dead_ends))[:1]:
            raise ValueError(f"{name(*place)} has no allowed action; {NO_ACTION_REMEDY}")
        off = totals == 0 if normalize else abs(totals - 1) > SUM_TOLERANCE
        off &= allowed & ~self.final[:, None]
        for *place, slot in np.argwhere(off)[:1]:
            where, entry = "", "outcome"
            if self.rows is not None:
                own, entry = self.rows[self.outcomes.pairs == off.argmax()], "row"
                listed = ", ".join(map(str, own[:10])) + ", ..." * (len(own) > 10)
                where = f"row{'s' * (len(own) > 1)} {listed}: "
            action = item(self.actions, self.labels.choices[place[-1], slot])
            raise ValueError(
                f"{where}the probabilities of {name(*place)}, action {action!r} sum to "
                f"{totals[*place, slot]:.7g}, not 1; look for a missing, repeated or misspelt "
                f"{entry}, or for counts and rounded figures pass normalize=True"
            )


def terminal_flags(terminal: Any, states: Any, here: np.ndarray) -> np.ndarray:
    """From labels; or from True, for all states that no outcome starts from."""
    if isinstance(terminal, bool) or terminal is None:
        return unlisted(len(states), here) & bool(terminal)
    flags = np.zeros(len(states), bool)
    if isinstance(terminal, tuple) and not terminal:
        return flags
    states = as_index(states)
    is_one = np.isscalar(terminal) or (isinstance(terminal, tuple) and terminal in states)
    has_bools = states.inferred_type == "boolean"
    for label in map(tidy, [terminal] if is_one else terminal):
        if isinstance(label, bool | np.bool_) != has_bools or label not in states:
            raise ValueError(
                f"terminal lists {label!r}, which is not a state; "
                f"it takes their labels, such as {item(states, -1)!r}"
            )
        flags[states.get_loc(label)] = True
    return flags


def with_an_end(
    final: np.ndarray, here: np.ndarray, there: np.ndarray, ended: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The terminal flags and next states, where the outcomes that have `ended` lead to one more.

    A state that is seen only as an episode ends is terminal too. An outcome that ends in a terminal
    state stays there, to be paid what that is worth.
    """
    S = len(final)
    final = final | (unlisted(S, here, there[~ended]) & ~unlisted(S, there))
    return np.append(final, True), np.where(ended & ~final[there], S, there)


def _terminal_values(values: Any, states: Any, final: np.ndarray) -> Any:
    """One for each state, if they come under labels, as in a dict or a pandas Series."""
    if not hasattr(values, "items"):
        return values
    states, by_state = as_index(states), [0.0] * len(final)
    for label, value in values.items():
        if tidy(label) not in states or not final[s := states.get_loc(tidy(label))]:
            raise ValueError(
                f"terminal_value lists {label!r}, which is not a terminal state; "
                "correct it, or make that state terminal too"
            )
        by_state[s] = value
    return by_state
