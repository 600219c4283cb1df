"""Pictures, on Matplotlib. Each function draws on `ax` or a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxdp.core.optional import require
from jaxdp.driver.solution import Solution
from jaxdp.problems.grids import MOVES, read_map

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_NUMBERED = 16  # a grid with a longer side gets a colour bar in place of numbers
NO_CHOICE = ["G", "H", "#"]  # terminal cells, whose value of 0 would only stretch the colours
INK = "#30363f"
OUTLINES = {"S": INK, "x": "#d9480f", "H": "#d9480f", "T": "#f5b400", "G": "#f5b400"}


def grid(
    layout: str | Sequence[str] | tuple[int, int],
    values: Solution | ArrayLike | None = None,
    policy: ArrayLike | None = None,
    *,
    arrows: str = "^>v<o",
    fmt: str = ".2f",
    ax: "Axes | None" = None,
) -> "Axes":
    """Values as colours and numbers, and a policy as arrows, on a grid.

    Args:
        layout: A gridworld's map, or (rows, columns).
        values: One for each cell, or a `Solution`, which brings its policy, ties included.
        policy: Int `[S]`, bool `[S, A]`, or probabilities `[S, A]`, which set the arrows' lengths.
        arrows: Each action's direction; `o` stays. Gymnasium's FrozenLake has "<v>^".
        fmt: The format of the numbers.
    """
    cells = _cells(layout)
    if isinstance(values, Solution):
        if policy is None:
            policy = values.optimal_actions if values.mixed is None else values.probs
        values = values.v
        if values.shape == (cells.size + 1,) and values[-1] == 0:  # an importer's terminal state
            values, policy = values[:-1], np.asarray(policy)[: cells.size]
    numbers = _on_cells(values, cells)
    weights = None if policy is None else _arrow_weights(policy, cells.size, arrows)

    side = min(0.75, 9 / max(cells.shape))
    ax = _axes(ax, figsize=(side * cells.shape[1] + 0.6, side * cells.shape[0] + 0.6))
    shades = ax.imshow(numbers, cmap="GnBu", alpha=0.55)
    _draw_cells(ax, cells)
    numbered = values is not None and max(cells.shape) <= MOST_NUMBERED
    if numbered:
        for r, c in np.argwhere(~np.isnan(numbers)):
            text = format(numbers[r, c], "z" + fmt)
            ax.text(c, r + 0.3 * (weights is not None), text, ha="center", va="center", size=9)
    elif values is not None:
        ax.figure.colorbar(shades, ax=ax, shrink=0.8)
    if weights is not None:
        weights[np.isin(cells, NO_CHOICE).ravel()] = 0
        _draw_arrows(ax, weights.reshape(*cells.shape, -1), arrows, numbered)
    return ax


def convergence(
    solutions: Solution | Mapping[str, Solution],
    reference: ArrayLike | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """The residual of each traced iterate, or its greatest distance from `reference` values.

    `solutions` is one that was solved with `trace=`, or several under their labels.
    """
    named = {"": solutions} if isinstance(solutions, Solution) else solutions
    curves = [_errors(solution, reference) for solution in named.values()]
    ax = _axes(ax)
    lines = [ax.plot(curve, marker=".")[0] for curve in curves]
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="iteration", ylabel="Bellman residual" if reference is None else "greatest error")
    ax.locator_params("x", integer=True)
    if named is solutions:
        _legend(ax, lines, list(named))
    return ax


def values(
    solution: Solution | ArrayLike,
    states: ArrayLike | None = None,
    *,
    labels: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The value against the state.

    `states` gives each state's place on the axis. With N places and N * Z states, as in an
    `Exogenous` model, each shock gets a line. So does each row of a batch or a finite horizon.
    """
    v = solution.v if isinstance(solution, Solution) else solution
    return _against_state(np.asarray(v), states, labels, ax, "value", "default")


def policy(
    solution: Solution | ArrayLike,
    states: ArrayLike | None = None,
    actions: ArrayLike | None = None,
    *,
    labels: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The action against the state, laid out as in `values`; `actions` gives each one's height."""
    chosen = np.asarray(solution.policy if isinstance(solution, Solution) else solution)
    if chosen.dtype.kind not in "iu":
        raise ValueError(f"a policy must be integer actions here, not {chosen.dtype}")
    if actions is not None and chosen.max() >= np.size(actions):
        raise ValueError(f"the policy takes action {chosen.max()}, beyond the end of actions")
    heights = chosen if actions is None else np.asarray(actions)[chosen]
    ax = _against_state(
        np.where(chosen < 0, np.nan, heights), states, labels, ax, "action", "steps-mid"
    )
    ax.locator_params("y", integer=heights.dtype.kind in "iu")
    return ax


def _axes(ax: "Axes | None", **figure: Any) -> "Axes":
    return ax or require("matplotlib.pyplot").subplots(layout="constrained", **figure)[1]


def _legend(ax: "Axes", lines: Sequence[Any], labels: Sequence[Any]) -> None:
    for text in ax.legend(lines, list(map(str, labels)), frameon=False).get_texts():
        text.set_parse_math(False)  # "$1 to $2" is a label, not a formula


def _cells(layout: Any) -> NDArray[np.str_]:
    is_shape = np.shape(layout) == (2,) and np.asarray(layout).dtype.kind == "i"
    return np.full(layout, ".") if is_shape else read_map(layout)


def _on_cells(values: Any, cells: NDArray[np.str_]) -> NDArray[Any]:
    """The values laid out like the map, with NaN where there is nothing to show."""
    values = np.full(cells.shape, np.nan) if values is None else np.asarray(values, float)
    if values.shape not in (cells.shape, (cells.size,)):
        raise ValueError(
            f"the grid has {cells.size} cells, but the values have shape {values.shape}"
        )
    return np.where(np.isin(cells, NO_CHOICE), np.nan, values.reshape(cells.shape))


def _arrow_weights(policy: Any, S: int, arrows: str) -> NDArray[Any]:
    """The length of each state's arrows, `[S, A]`, with 1 for the longest."""
    policy, A = np.asarray(policy), len(arrows)
    if not arrows or not set(arrows) <= MOVES.keys():
        raise ValueError(f"arrows must be one of {''.join(MOVES)} for each action, not {arrows!r}")
    if policy.shape == (S,) and policy.dtype.kind in "iu" and policy.max() < A:
        policy = policy[:, None] == np.arange(A)
    if policy.ndim != 2 or len(policy) != S or policy.shape[1] > A:
        raise ValueError(
            f"policy must be {S} actions or an array [{S}, actions], with a direction in "
            f"arrows={arrows!r} for each action, not {policy.dtype}{list(policy.shape)}"
        )
    top = policy.max(1, keepdims=True)
    return policy / np.where(top > 0, top, 1)


def _draw_cells(ax: "Axes", cells: NDArray[np.str_]) -> None:
    """Walls, the lines between cells, and the cells that the map marks."""
    rows, columns = cells.shape
    walls = require("matplotlib.colors").ListedColormap([INK])
    ax.imshow(np.where(cells == "#", 1, np.nan), cmap=walls)
    if max(cells.shape) <= MOST_NUMBERED:
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, "white", linewidth=1)
        ax.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, "white", linewidth=1)
    square = require("matplotlib.patches").Rectangle
    for r, c in np.argwhere(np.isin(cells, list(OUTLINES))):
        colour, ends = OUTLINES[cells[r, c]], cells[r, c] in "GH"
        ax.add_artist(square((c - 0.45, r - 0.45), 0.9, 0.9, color=colour, fill=ends, lw=1.8))
        if ends and max(cells.shape) <= MOST_NUMBERED:
            ax.text(c, r, cells[r, c], ha="center", va="center", color="white", weight="bold")
    ax.set(xticks=[], yticks=[])


def _draw_arrows(ax: "Axes", weights: NDArray[Any], arrows: str, above_numbers: bool) -> None:
    """From `weights[row, column, action]`. A cell's arrows share a tail, and are centred as one."""
    lift, reach = (0.12, 0.29) if above_numbers else (0, 0.42)
    moves = np.array([MOVES[arrow] for arrow in arrows])[: weights.shape[-1]]
    tips = reach * weights[..., None] * moves
    middles = (tips.max(2, initial=0) + tips.min(2, initial=0)) / 2
    tails = np.moveaxis(np.indices(weights.shape[:2]), 0, -1) - middles - (lift, 0)
    shown, stays = weights > 0.05, ~moves.any(1)

    rows, columns, actions = np.nonzero(shown & ~stays)
    (y, x), (down, right) = tails[rows, columns].T, tips[rows, columns, actions].T
    in_cells: dict[str, Any] = {"angles": "xy", "units": "xy", "scale_units": "xy", "scale": 1}
    head: dict[str, Any] = {"headwidth": 4, "headlength": 3.5, "headaxislength": 3.2}
    ax.quiver(x, y, right, down, width=0.04, color=INK, minshaft=1.5, **in_cells, **head)
    circle = require("matplotlib.patches").Circle
    for r, c, action in np.argwhere(shown & stays):
        radius = 0.4 * reach * weights[r, c, action]
        ax.add_artist(circle(tuple(tails[r, c, ::-1]), radius, color=INK, fill=False, lw=1.5))


def _errors(solution: Solution, reference: Any) -> NDArray[Any]:
    if solution.trace is None:
        raise ValueError("the solution has no trace; solve with trace=, the iterations to record")
    if solution.status.ndim:
        raise ValueError("pick one member of the batch: jax.tree.map(lambda x: x[i], solution)")
    errors = np.asarray(solution.trace.residual)
    if reference is not None:
        errors = abs(np.asarray(solution.trace.v) - np.asarray(reference)).max(1)
    return errors[: int(solution.iterations) + 1]


def _against_state(
    y: NDArray[Any], states: Any, labels: Any, ax: "Axes | None", name: str, drawstyle: str
) -> "Axes":
    y = np.atleast_1d(y)
    x = np.arange(y.shape[-1]) if states is None else np.asarray(states)
    if x.ndim != 1 or not x.size or y.shape[-1] % len(x):
        raise ValueError(
            f"states must be a place for each of the {y.shape[-1]} states, or for each level of "
            f"an exogenous model, not an array of shape {x.shape}"
        )
    curves = y.reshape(-1, len(x), y.shape[-1] // len(x)).swapaxes(0, 1).reshape(len(x), -1)
    if labels is not None and len(labels) != curves.shape[1]:
        raise ValueError(f"there are {curves.shape[1]} lines, but {len(labels)} labels")
    ax = _axes(ax)
    lines = ax.plot(x, curves, drawstyle=drawstyle)
    ax.set(xlabel="state", ylabel=name)
    ax.locator_params("x", integer=x.dtype.kind in "iu")
    if labels is not None:
        _legend(ax, lines, labels)
    return ax
