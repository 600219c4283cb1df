"""Finding, on the host, an order of the states in which news travels far in one sweep.

Strongly connected components come after all that they lead to. Within one, states follow a search
backward from a way out, so that few moves lead to a later state.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse import csgraph

from jaxdp.core.tree import Tree, static
from jaxdp.model.moves import Moves, graph_of
from jaxdp.xla import thresholds

LEAST_STATES = 256  # with fewer, passes over the whole model cost next to nothing
MOST_ENTRIES = 1 << 30  # they are counted in 32 bits
LEAST_DEPTH, LARGEST_SHARE = 8, 0.9  # of a layered model: in components, and of its entries
WALK = 24  # steps, in which random walks spread over a model that needs no order
MOST_RESCANS = 256  # for each move: SciPy's depth-first search rereads a row after every child
MOST_LEVELS = 1 << 14  # a GPU launches kernels for each


class Rows(Tree):
    """The entries that may happen, by place.

    Attributes:
        first_pair: Place i has the pairs from `first_pair[i]` up to `first_pair[i + 1]`.
        pairs: Each is s * A + a.
        first_entry: Likewise, the entries of each pair.
        entries, owners: Where each is stored, and the number of its pair in `pairs`.
    """

    first_pair: Array
    pairs: Array
    first_entry: Array
    entries: Array
    owners: Array


class Order(Tree):
    """The states of a sparse P, in the order of a sweep. A state's *place* is its position in it.

    It is only a hint: a result that used it is checked against the whole model.

    Attributes:
        places: The inverse of `states`.
        first_place: Stage i has the places from `first_place[i]` up to `first_place[i + 1]`. It is
            a component with a cycle, or a run of states with none.
        has_cycle: Which stages do.
        rows: None where the padded rows will do: the model isn't layered, and is one stage.
        is_layered: Whether the components form a long chain, and none holds nearly all the model.
        widest: 0 on a CPU. For a GPU, each stage is a level: components that don't lead to one
            another. This is then at least the number of entries of any state.
        shapes: Those of the stored successors. With others, the rows mean nothing.
    """

    states: Array
    places: Array
    first_place: Array
    has_cycle: Array
    rows: Rows | None
    is_layered: bool = static()
    widest: int = static()
    shapes: tuple[tuple[int, ...], ...] = static()

    def all_rows(self) -> Rows:
        """The `rows`; or else those of the padded arrays, without what has spilled from them."""
        if self.rows is not None:
            return self.rows
        (L, K), S = self.shapes[0], len(self.states)
        count = functools.partial(jnp.arange, dtype=jnp.int32)
        pairs = (self.states[:, None] * (L // S) + count(L // S)[None]).ravel()
        entries = (pairs[:, None] * K + count(K)[None]).ravel()
        return Rows(count(S + 1) * (L // S), pairs, count(L + 1) * K, entries, count(L * K) // K)


def find_order(moves: Moves) -> Order | None:
    """The order, if the model is large, and news needs many steps to cross it."""
    S, stored = moves.size, sum(block.successors.size for block in moves.blocks)
    if S < LEAST_STATES or stored > MOST_ENTRIES or _mixes(moves) or not len(moves.sources):
        return None
    # SciPy numbers a component after all those that it leads to. The tests check that.
    count, labels = csgraph.connected_components(moves.graph, connection="strong")
    here, there = moves.sources, moves.entries.successors
    own, onward = labels.take(here), labels.take(there)
    loads = np.bincount(own, here != there, count)
    is_layered = loads.max() <= LARGEST_SHARE * loads.sum() and _is_deep(own, onward, count)

    has_cycle, levels = np.bincount(labels) > 1, None
    if not thresholds.on_cpu():
        levels = _levels(graph_of(onward, own, count)) if is_layered else None
        if levels is None:
            return None

    states = np.empty(S, np.int32)
    states[labels] = np.arange(S, dtype=np.int32)
    if count < S:
        states = _with_cycles(
            states[:count], labels, has_cycle, here, there, own == onward, is_layered
        )
    if levels is not None:
        has_cycle, labels = np.bincount(levels, has_cycle) > 0, levels[labels]
        states = states[np.argsort(labels[states], kind="stable")]
    places = np.empty_like(states)
    places[states] = np.arange(S, dtype=np.int32)

    widest, stages = 0, (np.array([0, S], np.int32), np.array([True, False]))
    if is_layered:
        stages = _stages(np.bincount(labels), has_cycle, joins=levels is None)
        widest = 0 if levels is None else 1 << int(np.bincount(here).max()).bit_length()
    rows = _rows(moves, states) if is_layered or not moves.is_padded else None
    order: Any = (states, places, *stages, rows, bool(is_layered), widest, moves.shapes)
    return jax.device_put(Order(*order))


def suits(order: Order | None, moves: Moves, used: np.ndarray) -> bool:
    """Whether it lists every pair that is used, and no other with a move that may hide more."""
    if moves.size < LEAST_STATES:
        return True
    rows = None if order is None else order.rows
    is_listed = np.full(used.size, rows is None)
    if rows is not None:
        is_listed[np.asarray(rows.pairs)] = True
    if (used.ravel() & ~is_listed).any():
        return False
    pairs, successors, is_live = moves.blocks[0]
    ignored = np.flatnonzero((is_listed & ~used.ravel()).take(pairs))
    return not (is_live[ignored] & (successors[ignored] != moves.state(pairs[ignored, None]))).any()


def _is_deep(own: np.ndarray, onward: np.ndarray, count: int) -> bool:
    """Whether moves lead down a chain of components, and not just, as from walls, into one."""
    below = np.full(count + 1, -1, own.dtype)  # the last entry stands for none
    np.maximum.at(below, own, np.where(onward < own, onward, -1))
    for _ in range(LEAST_DEPTH.bit_length() - 1):
        below = below[below]
    return bool((below >= 0).any())


def _mixes(moves: Moves) -> bool:
    """Whether a few random steps from one state spread over a quarter of all, or more.

    n walkers that are spread over m states meet in about n^2 / 2m places.
    """
    (S, A), rng = moves.rows.shape, np.random.default_rng(0)
    count = 8 * math.isqrt(S)
    walkers = np.full(count, S // 3)
    for _ in range(WALK):
        successors, is_live = moves.after(moves.rows[walkers, rng.integers(A, size=count)])
        step = np.arange(count), (is_live * rng.random(is_live.shape)).argmax(1)
        walkers = np.where(is_live[step], successors[step], walkers)
    return len(np.unique(walkers)) >= S / 4 * -math.expm1(-4 * count / S)


def _with_cycles(
    member: np.ndarray,
    labels: np.ndarray,
    has_cycle: np.ndarray,
    here: np.ndarray,
    there: np.ndarray,
    is_inner: np.ndarray,
    is_layered: bool,
) -> np.ndarray:
    """The states in order, given a member of each component, and which moves stay within one."""
    exits = here[~is_inner]
    member[labels[exits]] = exits
    roots = member[has_cycle]
    # Each root leads on to the next, so that one search visits all.
    ends = np.append(there[is_inner], roots[:-1]), np.append(here[is_inner], roots[1:])
    found = _searched(graph_of(*ends, len(labels)), roots[0], is_layered)
    sizes = np.bincount(labels)
    states = member.repeat(sizes)
    states[has_cycle.repeat(sizes)] = found[np.argsort(labels[found], kind="stable")]
    return states


def _searched(graph: scipy.sparse.csr_array, root: int, depth_first: bool) -> np.ndarray:
    """In reverse postorder, only the moves that close a cycle go backward. Else, nearest first."""
    if (
        not depth_first
        or np.square(np.diff(graph.indptr), dtype=float).sum() > MOST_RESCANS * graph.nnz
    ):
        return csgraph.breadth_first_order(graph, root, return_predecessors=False)
    preorder, parents = csgraph.depth_first_order(graph, root)
    numbers, number = np.arange(len(preorder)), np.empty(graph.shape[0], int)
    number[preorder] = numbers
    # A state is finished with its last descendant: its last child's last child, and so on.
    last = numbers.copy()
    last[number[parents[preorder[1:]]]] = numbers[1:]
    while not np.array_equal(further := last.take(last), last):
        last = further
    return preorder[np.argsort(-last, kind="stable")]


def _levels(backward: scipy.sparse.csr_array) -> np.ndarray | None:
    """The longest way from each component to a closed one, given who leads to each."""
    backward = scipy.sparse.triu(backward, 1, "csr")
    waiting = np.bincount(backward.indices, minlength=backward.shape[0])
    levels, ready = np.zeros_like(waiting), np.flatnonzero(waiting == 0)
    for level in range(MOST_LEVELS):
        levels[ready] = level
        before, counts = np.unique(backward[ready].indices, return_counts=True)
        waiting[before] -= counts
        if not len(ready := before[waiting[before] == 0]):
            return levels
    return None


def _stages(sizes: np.ndarray, has_cycle: np.ndarray, joins: bool) -> tuple[np.ndarray, np.ndarray]:
    """From the components or levels in turn. Those without a cycle may be joined."""
    begins = np.flatnonzero(has_cycle | np.append(True, has_cycle[:-1]) | (not joins))
    first_place = np.append((sizes.cumsum() - sizes)[begins], sizes.sum()).astype(np.int32)
    return _padded(first_place), _padded(np.append(has_cycle[begins], False))


def _rows(moves: Moves, states: np.ndarray) -> Rows:
    S, (stored, pairs, _) = moves.size, moves.entries
    starts = np.append(0, np.bincount(moves.sources, minlength=S).cumsum())
    rows = scipy.sparse.csr_array((stored, pairs, starts), (S, moves.rows.size))[states]
    is_first = np.append(True, rows.indices[1:] != rows.indices[:-1])
    first_entry = np.flatnonzero(np.append(is_first, True))
    counts = np.append(0, is_first).cumsum(dtype=np.int32)

    pairs = _padded(rows.indices.take(first_entry[:-1]))
    first_entry = np.pad(first_entry, (0, len(pairs) + 1 - len(first_entry)), "edge")
    entries, owners = _padded(rows.data), _padded(counts[1:] - 1, len(pairs))
    arrays: Any = counts.take(rows.indptr), pairs, first_entry, entries, owners
    return Rows(*(x.astype(np.int32, copy=False) for x in arrays))


def _padded(values: np.ndarray, fill: int | None = None) -> np.ndarray:
    """Lengths come in a few sizes, since each one is compiled for."""
    step = 1 << max(len(values).bit_length() - 4, 0)
    return np.pad(
        values, (0, -len(values) % step), constant_values=values[-1] if fill is None else fill
    )
