"""Finding, on the host, a numbering of the states in which every move is short."""

import math
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from jaxdp.core.inputs import as_indices
from jaxdp.core.tree import Tree, static
from jaxdp.model.moves import Block, Moves

LEAST_STATES = 65  # fewer are as soon eliminated in full
WIDEST, MOST_ENTRIES = 512, 1 << 25  # of a band; elimination stores four numbers for each entry
GUESSED_WIDTH, GUESSED_ENTRIES = 128, 1 << 21  # memory is set aside even for a wrong guess
MOST_HUBS, HUB_DEGREE = 8, 8  # a hub has this many times the usual number of neighbours
FIRST_STEPS = 16  # of a search from one state, which shows most models without a band at once


class Band(Tree):
    """With the states in `order`, no move goes further than `width`, unless to or from a hub.

    It is only a hint: whatever relies on it checks it against the chain at hand.

    Attributes:
        order: None for the model's own.
        hubs: A few states that many others lead to, such as an end or a new start.
        is_sure: Whether it holds for any probabilities, even of successors that now have none.
        is_guess: Whether the moves weren't known when the model was built.
    """

    order: Array | None = None
    hubs: Array | None = None
    width: int = static(default=1)
    is_sure: bool = static(default=False)
    is_guess: bool = static(default=False)

    @classmethod
    def of(cls, states: int, width: int, order: Any = None, hubs: Any = ()) -> "Band | None":
        """The band, if it is narrow enough to be of use."""
        if width > _widest(states):
            return None
        # Widths come in a few sizes, since each one is compiled for.
        step = 1 if width <= 1 else 4 if width <= 16 else 16
        return cls(order, hubs if len(hubs) else None, max(-(-width // step), 1) * step)

    @classmethod
    def guess(cls, states: int) -> "Band | None":
        """For moves that aren't known yet: people tend to number neighbours alike."""
        width = min(GUESSED_WIDTH, max(GUESSED_ENTRIES // states, 1), _widest(states))
        return cls(width=width, is_guess=True) if width > 0 else None

    def on_device(self, batch: tuple[int, ...]) -> "Band":
        """The same band from NumPy's arrays, for each member of a batch."""
        return jax.tree.map(lambda x: as_indices(np.tile(x, (*batch, 1)), "band"), self)


def _widest(states: int) -> int:
    return min(WIDEST, states // 4, MOST_ENTRIES // states) if states >= LEAST_STATES else -1


def find_band(moves: Moves) -> Band | None:
    """The band of the moves of all actions, and of all members of a batch."""
    S = moves.size
    if _widest(S) < 0 or _spreads(moves):
        return None
    width = int(abs(moves.entries.successors - moves.sources).max(initial=0))
    # No numbering does much better than this for a square grid.
    band = Band.of(S, width) if width <= 1.5 * math.sqrt(S) else _renumbered(moves.graph)
    return band and band.replace(is_sure=_holds(band, moves))


def _holds(band: Band, moves: Moves) -> bool:
    S = moves.size
    place = np.arange(S) if band.order is None else np.argsort(band.order)
    is_hub = np.isin(np.arange(S), [] if band.hubs is None else band.hubs)

    def holds_for(block: Block) -> bool:
        here, there = moves.state(block.pairs)[:, None], block.successors.clip(0, S - 1)
        is_short = abs(place[there] - place[here]) <= band.width
        return bool((is_short | is_hub[here] | is_hub[there]).all())

    return all(map(holds_for, moves.blocks))


def _spreads(moves: Moves) -> bool:
    """Whether a few steps lead to more states than any band allows."""
    S = moves.size
    seen, frontier = np.zeros(S, bool), np.array([S // 3])
    for steps in range(1, FIRST_STEPS):
        seen[frontier] = True
        successors, is_live = moves.after(moves.rows[frontier])
        ahead = np.unique(successors[is_live])
        frontier = ahead[~seen[ahead]]
        if len(frontier) > 2 * steps * _widest(S) + MOST_HUBS:
            return True
    return False


def _renumbered(graph: scipy.sparse.csr_array) -> Band | None:
    """Cuthill and McKee's order, of the graph without its hubs."""
    S, graph = graph.shape[0], graph.astype(bool)
    graph += graph.T

    degree = np.diff(graph.indptr)
    (busy,) = np.nonzero(degree > HUB_DEGREE * max(np.median(degree), 3))
    hubs = busy[np.argsort(degree[busy], kind="stable")[-MOST_HUBS:]]
    # Without self-loops, the search starts at an end.
    is_other, numbers = ~np.isin(np.arange(S), hubs), np.arange(S, dtype=graph.indices.dtype)
    graph.data = is_other.repeat(degree) & is_other.take(graph.indices)
    graph.data &= numbers.repeat(degree) != graph.indices
    graph.eliminate_zeros()

    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    degree, place = np.diff(graph.indptr), np.empty_like(order)
    place[order] = numbers
    own, width = (
        int((x.repeat(degree) - x.take(graph.indices)).max(initial=0)) for x in (numbers, place)
    )
    return Band.of(S, own, None, hubs) if own <= width else Band.of(S, width, order, hubs)
