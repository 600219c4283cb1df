"""The graph of a sparse model on the host, where its band and its order are found."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse


class Block(NamedTuple):
    """Rows of one length: row i lists entries of the pair `pairs[i]`, which is s * A + a."""

    pairs: Any
    successors: Any
    probabilities: Any


class Entries(NamedTuple):
    """The entries that may happen, by pair. `stored` are their places in the blocks, end to end."""

    stored: np.ndarray
    pairs: np.ndarray
    successors: np.ndarray


@dataclasses.dataclass
class Moves:
    """Every move that the storage lists, and which of them may happen.

    Attributes:
        blocks: In place of probabilities, they hold whether those may be positive.
        rows: `[S, A]`, each pair's row in the first block.
    """

    blocks: list[Block]
    rows: np.ndarray

    @classmethod
    def of(cls, blocks: list[Block], rows: Any) -> "Moves | None":
        """None unless the successors are known. Probabilities that aren't may be anything."""
        if not is_at_hand((rows, [(block.pairs, block.successors) for block in blocks])):
            return None

        def on_host(pairs: Any, successors: Any, p: Any) -> Block:
            shape, width = np.shape(successors), np.shape(successors)[-1]
            is_live = np.asarray(p) > 0 if is_at_hand(p) else np.ones(shape, bool)
            pairs = np.broadcast_to(pairs, shape[:-1]).ravel()
            return Block(
                pairs, *(np.reshape(x, (-1, width)) for x in (np.asarray(successors), is_live))
            )

        return cls([on_host(*block) for block in blocks], np.asarray(rows))

    @property
    def size(self) -> int:
        """The number of states."""
        return len(self.rows)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those of the blocks."""
        return tuple(block.successors.shape for block in self.blocks)

    @property
    def is_padded(self) -> bool:
        """Whether every pair has a row of its own in the first block."""
        return len(self.blocks[0].pairs) == self.rows.size

    def state(self, pairs: np.ndarray) -> np.ndarray:
        """Whose pairs these are."""
        return pairs // self.rows.shape[1]

    def only(self, used: np.ndarray) -> "Moves":
        """The moves of some pairs, given as bools `[S, A]`."""
        blocks = [Block(i, to, p & used.ravel()[i, None]) for i, to, p in self.blocks]
        return Moves(blocks, self.rows)

    def after(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where some rows of the first block lead, and which of those moves may happen."""
        _, successors, is_live = self.blocks[0]
        return successors[rows].clip(0, self.size - 1), is_live[rows]

    @cached_property
    def entries(self) -> Entries:
        """Successors that are out of range are clamped, and left to the checks."""
        parts, offset = [], 0
        for pairs, successors, is_live in self.blocks:
            stored = np.flatnonzero(is_live)
            own = pairs.take(stored // is_live.shape[1])
            parts.append((stored + offset, own, successors.take(stored).clip(0, self.size - 1)))
            offset += is_live.size
        stored, pairs, successors = map(np.concatenate, zip(*parts, strict=True))
        if (pairs[1:] >= pairs[:-1]).all():
            return Entries(stored, pairs, successors)
        by_pair = np.argsort(pairs, kind="stable")
        return Entries(stored[by_pair], pairs[by_pair], successors[by_pair])

    @cached_property
    def sources(self) -> np.ndarray:
        """The state of each entry."""
        return self.state(self.entries.pairs)

    @cached_property
    def graph(self) -> scipy.sparse.csr_array:
        """`[S, S]`, with an entry for each move."""
        return graph_of(self.sources, self.entries.successors, self.size)


def graph_of(here: np.ndarray, there: np.ndarray, states: int) -> scipy.sparse.csr_array:
    """A directed graph in the form that `scipy.sparse.csgraph` takes without a copy."""
    ends = here.astype(np.int32, copy=False), there.astype(np.int32, copy=False)
    return scipy.sparse.csr_array((np.ones(len(here)), ends), (states, states))


def is_at_hand(tree: Any) -> bool:
    """Whether this process can read the values now."""
    return all(
        not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
        for x in jax.tree.leaves(tree)
    )
