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


def _widest(states: int) -> int:
    return min(WIDEST, states // 4, MOST_ENTRIES // states) if states >= LEAST_STATES else -1


def find_band(successors: Any, probabilities: Any, spill: Any = None) -> Band | None:
    """The band of the moves `[..., S, A, K]` of all actions, and of all members of a batch."""
    *batch, S, _, _ = np.shape(successors)
    if _widest(S) < 0:
        return None
    if not _is_at_hand(successors):
        return Band.guess(S)
    successors = np.asarray(successors)
    p = np.asarray(probabilities) if _is_at_hand(probabilities) else np.True_
    p = np.broadcast_to(p, successors.shape)
    first = (0,) * len(batch)
    if _spreads(successors[first], p[first]):
        return None

    parts = [(np.arange(S, dtype=np.int32)[:, None, None], successors, p)]
    if spill is not None and _is_at_hand(spill):
        spill = jax.device_get(spill)
        parts.append((spill.states[..., None], spill.successors, spill.probabilities))
    moves = [(s, np.where((p > 0) & (to >= 0) & (to < S), to, s)) for s, to, p in parts]
    width = max(int(abs(to - s).max(initial=0)) for s, to in moves)
    # No numbering does much better than this for a square grid.
    band = Band.of(S, width) if width <= 1.5 * math.sqrt(S) else _renumbered(moves, S)
    band = band and band.replace(is_sure=all(_holds(band, s, to, S) for s, to, _ in parts))
    return jax.tree.map(lambda x: as_indices(np.tile(x, (*batch, 1)), "band"), band)


def _is_at_hand(tree: Any) -> bool:
    return all(
        not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
        for x in jax.tree.leaves(tree)
    )


def _holds(band: Band, here: np.ndarray, there: np.ndarray, S: int) -> bool:
    place = np.arange(S) if band.order is None else np.argsort(band.order)
    is_hub = np.isin(np.arange(S), [] if band.hubs is None else band.hubs)
    there = there.clip(0, S - 1)
    is_short = abs(place[there] - place[here]) <= band.width
    return bool((is_short | is_hub[here] | is_hub[there]).all())


def _spreads(successors: np.ndarray, p: np.ndarray) -> bool:
    """Whether a few steps lead to more states than any band allows."""
    S = len(successors)
    seen, frontier = np.zeros(S, bool), np.array([S // 3])
    for steps in range(1, FIRST_STEPS):
        seen[frontier] = True
        ahead = np.unique(successors[frontier][p[frontier] > 0].clip(0, S - 1))
        frontier = ahead[~seen[ahead]]
        if len(frontier) > 2 * steps * _widest(S) + MOST_HUBS:
            return True
    return False


def _renumbered(moves: list[tuple[np.ndarray, np.ndarray]], S: int) -> Band | None:
    """Cuthill and McKee's order, of the graph without its hubs."""
    here = np.concatenate([np.broadcast_to(s, to.shape).ravel() for s, to in moves])
    there = np.concatenate([to.ravel() for _, to in moves])
    graph = scipy.sparse.csr_array((np.ones(len(here), bool), (here, there)), (S, S))
    graph = graph + graph.T

    degree = np.diff(graph.indptr)
    busiest = np.argsort(degree, kind="stable")[-MOST_HUBS:]
    hubs = busiest[degree[busiest] > HUB_DEGREE * max(np.median(degree), 3)]
    if len(hubs):
        others = scipy.sparse.diags_array(~np.isin(np.arange(S), hubs), dtype=bool)
        graph = others @ graph @ others

    order = reverse_cuthill_mckee(graph.tocsr(), symmetric_mode=True)
    (here, there), place = graph.nonzero(), np.argsort(order)
    own, width = (int(abs(x).max(initial=0)) for x in (here - there, place[here] - place[there]))
    return Band.of(S, own, None, hubs) if own <= width else Band.of(S, width, order, hubs)
