"""Pictures, on Matplotlib. Each function draws on `ax` or a new figure, and returns the axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxdp.core.optional import require
from jaxdp.driver.solution import Solution
from jaxdp.model.function import Grid
from jaxdp.problems.grids import MOVES, read_map

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_NUMBERED = 16  # a grid with a longer side gets a colour bar in place of numbers
NO_CHOICE = ["G", "H", "#"]  # terminal cells, whose value of 0 would only stretch the colours
MOST_LINES = 10  # Matplotlib has this many colours
INK, PALE = "#30363f", "#9aa5b1"
OUTLINES = {"S": INK, "x": "#d9480f", "H": "#d9480f", "T": "#f5b400", "G": "#f5b400"}


def grid(
    layout: str | Sequence[str] | tuple[int, int],
    values: Solution | ArrayLike | None = None,
    policy: ArrayLike | None = None,
    *,
    arrows: str | None = None,
    fmt: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Values as colours and numbers, and a policy as arrows, on a grid.

    Args:
        layout: A gridworld's map, the `desc` of Gymnasium's FrozenLake, or (rows, columns).
        values: One for each cell, or a `Solution`, which brings its policy. Other actions that tie
            with it are drawn pale: at gamma 1, following those may never arrive.
        policy: Int `[S]`, bool `[S, A]`, or probabilities `[S, A]`, which set the arrows' lengths.
        arrows: Each action's direction, "^>v<o" by default; `o` stays. A `desc` has "<v>^".
        fmt: The format of the numbers; by default ".2f", or "d" for integers.
        ax: Where to draw; by default, on a new figure.
    """
    is_desc = getattr(layout, "dtype", None) == np.dtype("S1")
    cells, arrows = _cells(layout), ("<v>^" if is_desc else "^>v<o") if arrows is None else arrows
    chosen = None
    if isinstance(values, Solution):
        if policy is None and values.mixed is None:
            chosen = np.asarray(values.probs) > 0
            policy = values.optimal_actions | chosen
        policy, values = values.probs if policy is None else policy, values.v
    if (given := np.asarray(values)).shape == (cells.size + 1,) and given[-1] == 0:
        values = given[:-1]  # an importer's terminal state
    if np.asarray(policy).shape[:1] == (cells.size + 1,):
        policy, chosen = (None if x is None else np.asarray(x)[:-1] for x in (policy, chosen))
    numbers = _on_cells(values, cells)
    write = _formatter(fmt or ("d" if given.dtype.kind in "iub" else ".2f"))
    weights = None if policy is None else _arrow_weights(policy, cells.size, arrows)

    side = min(0.75, 9 / max(cells.shape))
    ax = _axes(ax, figsize=(side * cells.shape[1] + 0.6, side * cells.shape[0] + 0.6))
    shades = ax.imshow(numbers, cmap="GnBu", alpha=0.55)
    _draw_cells(ax, cells)
    numbered = values is not None and max(cells.shape) <= MOST_NUMBERED
    if numbered:
        for r, c in np.argwhere(~np.isnan(numbers)):
            text = write(numbers[r, c])
            ax.text(c, r + 0.3 * (weights is not None), text, ha="center", va="center", size=9)
    elif values is not None:
        ax.figure.colorbar(shades, ax=ax, shrink=0.8)
    if weights is not None:
        weights[np.isin(cells, NO_CHOICE).ravel()] = 0
        weights = weights.reshape(*cells.shape, -1)
        colours = np.where(
            weights > 0 if chosen is None else chosen.reshape(weights.shape), INK, PALE
        )
        _draw_arrows(ax, weights, colours, arrows, numbered)
    return ax


def convergence(
    solutions: Solution | Mapping[str, Solution],
    reference: ArrayLike | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """The residual of each traced iterate.

    Args:
        solutions: One that was solved with `trace=`, or several under their labels.
        reference: Draw each iterate's greatest distance from these values instead.
        ax: Where to draw; by default, on a new figure.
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
    states: Grid | ArrayLike | tuple[int, int] | None = None,
    *,
    labels: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The value against the state.

    Args:
        solution: Or its values. Each row of a batch or of a finite horizon gets a line, and more
            than ten lines become a heat map.
        states: Each state's place on the axis. With N places and N * Z states, as in an `Exogenous`
            model, each shock gets a line. A `Grid` of two dimensions, its shape, or places `[S, 2]`
            make a heat map.
        labels: One for each line.
        ax: Where to draw; by default, on a new figure.
    """
    v = np.asarray(solution.v if isinstance(solution, Solution) else solution, float)
    curves = _Curves.of(v, states, labels, solution)
    if curves.is_map:
        ax, image = curves.heat_map(ax, cmap="viridis")
        ax.figure.colorbar(image, ax=ax, label="value")
        return ax
    return curves.lines(ax, "value", "default")


def policy(
    solution: Solution | ArrayLike,
    states: Grid | ArrayLike | tuple[int, int] | None = None,
    actions: ArrayLike | Sequence[str] | None = None,
    *,
    labels: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The action against the state.

    Args:
        solution: Or its policy.
        actions: Each action's height, or its name.
        states, labels, ax: As in `values`.
    """
    chosen = np.asarray(solution.policy if isinstance(solution, Solution) else solution)
    if chosen.dtype.kind not in "iu":
        raise ValueError(f"a policy must be integer actions here, not {chosen.dtype}")
    given = np.arange(max(chosen.max(), 0) + 1) if actions is None else np.asarray(actions)
    if chosen.max() >= len(given):
        raise ValueError(f"the policy takes action {chosen.max()}, beyond the end of actions")
    is_named = given.dtype.kind not in "iuf" or given.ndim > 1
    heights = np.arange(len(given)) if is_named else given
    curves = _Curves.of(np.where(chosen < 0, np.nan, heights[chosen]), states, labels, solution)

    if not curves.is_map:
        axis = (ax := curves.lines(ax, "action", "steps-mid")).yaxis
    elif is_named or (actions is None and len(given) <= MOST_LINES):  # a colour for each action
        colours = require("matplotlib").colormaps["viridis"].resampled(len(given))
        ax, image = curves.heat_map(ax, cmap=colours, vmin=-0.5, vmax=len(given) - 0.5)
        axis = ax.figure.colorbar(image, ax=ax, label="action").ax.yaxis
    else:
        ax, image = curves.heat_map(ax, cmap="viridis")
        axis = ax.figure.colorbar(image, ax=ax, label="action").ax.yaxis
    if is_named:
        _name_ticks(axis, list(actions))  # type: ignore[arg-type]
    elif heights.dtype.kind in "iu":
        axis.set_major_locator(require("matplotlib.ticker").MaxNLocator("auto", integer=True))
    return ax


def _axes(ax: "Axes | None", **figure: Any) -> "Axes":
    return ax or require("matplotlib.pyplot").subplots(layout="constrained", **figure)[1]


def _legend(ax: "Axes", lines: Sequence[Any], labels: Sequence[Any]) -> None:
    for text in ax.legend(lines, list(map(str, labels)), frameon=False).get_texts():
        text.set_parse_math(False)  # "$1 to $2" is a label, not a formula


def _cells(layout: Any) -> NDArray[np.str_]:
    if getattr(layout, "ndim", None) == 2:  # a letter in each entry
        layout = ["".join(row) for row in layout.astype(str)]
    is_shape = np.shape(layout) == (2,) and np.asarray(layout).dtype.kind == "i"
    return np.full(layout, ".") if is_shape else read_map(layout)


def _formatter(fmt: str) -> Callable[[float], str]:
    def write(x: float) -> str:
        if not np.isfinite(x):
            return str(x)
        text = format(round(x) if fmt.endswith("d") else x, fmt)
        return format(0.0, fmt) if x < 0 and fmt[-1] != "d" and text == format(-0.0, fmt) else text

    try:
        write(1.0)
    except ValueError as error:
        raise ValueError(f"fmt must be a format such as '.2f' or 'd', not {fmt!r}") from error
    return write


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


def _draw_arrows(
    ax: "Axes", weights: NDArray[Any], colours: NDArray[Any], arrows: str, above_numbers: bool
) -> None:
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
    colour = colours[rows, columns, actions].tolist() or INK
    ax.quiver(x, y, right, down, width=0.04, color=colour, minshaft=1.5, **in_cells, **head)
    circle = require("matplotlib.patches").Circle
    for r, c, action in np.argwhere(shown & stays):
        radius = 0.4 * reach * weights[r, c, action]
        centre, colour = tuple(tails[r, c, ::-1]), colours[r, c, action]
        ax.add_artist(circle(centre, radius, color=colour, fill=False, lw=1.5))


def _errors(solution: Solution, reference: Any) -> NDArray[Any]:
    if solution.trace is None:
        raise ValueError("the solution has no trace; solve with trace=, the iterations to record")
    if solution.status.ndim:
        raise ValueError("pick one member of the batch: jax.tree.map(lambda x: x[i], solution)")
    errors = np.asarray(solution.trace.residual)
    if reference is not None:
        errors = abs(np.asarray(solution.trace.v) - np.asarray(reference)).max(1)
    return errors[: int(solution.iterations) + 1]


class _Curves(NamedTuple):
    """`y[i, j]` lies at `x[i]` on curve j. The curves are `rows`, and have `names` or `places`."""

    x: NDArray[Any]
    y: NDArray[Any]
    rows: str
    names: Any = None
    places: NDArray[Any] | None = None

    @classmethod
    def of(cls, y: NDArray[Any], states: Any, labels: Any, source: Any) -> "_Curves":
        y = np.atleast_1d(y)
        S, states = y.shape[-1], states.shape if isinstance(states, Grid) else states
        if isinstance(states, tuple) and len(states) == 2 and states[0] * states[1] == y.size:
            states = np.indices(states).reshape(2, -1).T
        x = np.arange(S) if states is None or np.isscalar(states) else np.asarray(states)
        if x.shape == (y.size, 2):
            (across, i), (up, j) = (np.unique(column, return_inverse=True) for column in x.T)
            table = np.full((len(across), len(up)), np.nan)
            table[i, j] = y.ravel()
            return cls(across, table, "state[1]", places=up)
        if x.ndim != 1 or not x.size or S % len(x):
            raise ValueError(
                f"states must be a place for each of the {S} states, or for each level of an "
                f"exogenous model, not an array of shape {x.shape}; for states in two dimensions, "
                "draw one step or member at a time"
            )
        curves = y.reshape(-1, len(x), S // len(x)).swapaxes(0, 1).reshape(len(x), -1)
        if labels is not None and len(labels) != curves.shape[1]:
            raise ValueError(f"there are {curves.shape[1]} lines, but {len(labels)} labels")
        rows = "shock" if y.ndim == 1 else "row"
        if isinstance(source, Solution) and y.ndim == 2 and S == len(x):
            rows = "member" if source.status.ndim else "step"
        return cls(x, curves, rows, labels)

    @property
    def is_map(self) -> bool:
        return self.places is not None or self.y.shape[1] > MOST_LINES

    def lines(self, ax: "Axes | None", name: str, drawstyle: str) -> "Axes":
        ax = _axes(ax)
        lines = ax.plot(self.x, self.y, drawstyle=drawstyle)
        ax.set(xlabel="state", ylabel=name)
        if self.x.dtype.kind in "iu":
            ax.locator_params("x", integer=True)
        if self.names is not None:
            _legend(ax, lines, self.names)
        elif len(lines) > 1:
            _legend(ax, lines, [f"{self.rows} {j}" for j in range(len(lines))])
        return ax

    def heat_map(self, ax: "Axes | None", **colours: Any) -> tuple["Axes", Any]:
        ax, is_numeric = _axes(ax), self.x.dtype.kind in "iuf"
        order = np.argsort(self.x, kind="stable") if is_numeric else np.arange(len(self.x))
        across = self.x[order] if is_numeric else order
        up = np.arange(self.y.shape[1]) if self.places is None else self.places
        image = ax.pcolormesh(across, up, self.y[order].T, shading="nearest", **colours)
        ax.set(xlabel="state" if self.places is None else "state[0]", ylabel=self.rows)
        ax.locator_params("x", integer=across.dtype.kind in "iu")
        ax.locator_params("y", integer=up.dtype.kind in "iu")
        for axis, names in (ax.xaxis, None if is_numeric else self.x), (ax.yaxis, self.names):
            if names is not None:
                _name_ticks(axis, names)
        return ax, image


def _name_ticks(axis: Any, names: Any) -> None:
    """Names for the places 0, 1, ..., or for as many as can be read."""
    places = range(0, len(names), -(-len(names) // MOST_NUMBERED))
    axis.set_ticks(places, [str(names[i]) for i in places], parse_math=False)
