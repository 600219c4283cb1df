"""Gridworlds, from a text map."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.sparse import Sparse
from jaxdp.problems.parameters import numpy_promotion, probability, real

CELLS = {
    ".": "open",
    "F": "open",  # as in Gymnasium's maps
    "S": "start",
    "#": "wall",
    "x": "penalty",
    "T": "target",
    "H": "hole",
    "G": "goal",
}
MOVES = {"^": (-1, 0), ">": (0, 1), "v": (1, 0), "<": (0, -1), "o": (0, 0)}  # rows, columns


@numpy_promotion()
def gridworld(
    layout: str | Sequence[str],
    *,
    step: ArrayLike = 0.0,
    target: ArrayLike = 1.0,
    penalty: ArrayLike = -1.0,
    bump: ArrayLike = 0.0,
    slip: ArrayLike = 0.0,
    stay: bool = False,
) -> MDP:
    """A walk on a map. States go row by row; actions are up, right, down, left and perhaps stay.

    Args:
        layout: Rows of cells, in a list or separated by white space: `.` open, `S` start,
            `#` wall, `T` target, `x` penalty, and the terminal `G` goal and `H` hole. Walls
            keep their state numbers, as terminal states that are never entered.
        step: The reward of every step, to which one of the next three may be added.
        target: For a step that ends in `T` or `G`.
        penalty: For a step that ends in `x` or `H`.
        bump: For a move into a wall or the edge, which leaves the agent where it is.
        slip: The probability that a move goes sideways instead, half to each side.
        stay: Add the fifth action, which never slips.
    """
    cells = read_map(layout)
    step, bump, slip = real(step, "step"), real(bump, "bump"), probability(slip, "slip")
    target, penalty = real(target, "target"), real(penalty, "penalty")

    def are(kinds: str) -> NDArray[np.bool_]:
        return np.isin(cells, list(kinds)).ravel()

    # The moves that each action may make: the one intended, then those to each side.
    outcomes = np.array([[0, 1, 3], [1, 2, 0], [2, 3, 1], [3, 0, 2], [4, 4, 4]])[: 4 + bool(stay)]
    p = np.array([1, 0, 0]) + slip * np.array([-1, 0.5, 0.5])
    if isinstance(slip, np.ndarray) and slip == 0:
        outcomes, p = outcomes[:, :1], p[:1]

    numbers = np.arange(cells.size, dtype=np.int32).reshape(cells.shape)
    padded = np.pad(np.where(cells == "#", -1, numbers), 1, constant_values=-1)
    neighbours = [np.roll(padded, np.negative(move), (0, 1))[1:-1, 1:-1] for move in MOVES.values()]
    reached = np.stack(neighbours, -1).reshape(cells.size, -1)
    rewards = np.where(reached < 0, 1, 0) * bump + step
    rewards += (reached >= 0) * (target * are("TG") + penalty * are("xH"))[reached]
    successors = np.where(reached < 0, numbers.reshape(-1, 1), reached)[:, outcomes]
    return MDP(
        Sparse(successors, np.ones(successors.shape) * p),
        (rewards[:, outcomes] * p).sum(-1),
        terminal=are("GH#") if are("GH#").any() else None,
        outcome_rewards=OutcomeRewards.of(rewards[:, outcomes]) if len(p) > 1 else None,
        start=are("S") / are("S").sum() if are("S").any() else None,
    )


def read_map(layout: str | Sequence[str]) -> NDArray[np.str_]:
    """A map's characters, as an array `[rows, columns]`."""
    rows = layout.split() if isinstance(layout, str) else layout
    if not np.iterable(rows) or not all(isinstance(row, str) for row in rows) or not any(rows):
        raise ValueError(f"a map must be rows of text, such as ['S.#', '..G'], not {layout!r}")
    for r, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"row {r} of the map has {len(row)} cells, but row 0 has {len(rows[0])}"
            )
        if unknown := set(row) - CELLS.keys():
            c = min(map(row.index, unknown))
            legend = ", ".join(f"{symbol!r} {kind}" for symbol, kind in CELLS.items())
            raise ValueError(f"row {r}, column {c} of the map is {row[c]!r}; use {legend}")
    return np.array([list(row) for row in rows])
