"""Transitions stored as a short list of successors for each state and action."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_indices, as_probabilities
from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import Tree, static
from jaxdp.model.band import Band, find_band
from jaxdp.model.folds import (
    Fold,
    Terms,
    audit_rows,
    divisor,
    finish,
    fold_last,
    fold_listed,
    weighted,
)
from jaxdp.model.moves import Block, Moves, is_at_hand
from jaxdp.model.order import Order, find_order, suits
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.xla.arrays import lookup, pick
from jaxdp.xla.thresholds import FEW_SUCCESSORS

WIDEST_SPILL, USUAL_PIECES = 32, 4  # the longest row is cut into about so many pieces, or more
SPILL_COST = 2  # of an entry in the spill, relative to one in the padded arrays


class Spill(Tree):
    """The ends of a few long rows, cut into pieces: piece i belongs to (states[i], actions[i]).

    They come in the order of their pairs.
    """

    states: Array
    actions: Array
    successors: Array
    probabilities: Array
    most_pieces: int = static()
    rows: int = static()

    @property
    def width(self) -> int:
        """The entries of a piece."""
        return self.successors.shape[-1]

    def on_device(self) -> "Spill":
        """The same spill, from NumPy's arrays."""
        s, a, onward = (
            as_indices(x, "successors") for x in (self.states, self.actions, self.successors)
        )
        p = as_probabilities(self.probabilities, "probabilities")
        return Spill(s, a, onward, p, self.most_pieces, self.rows)

    def _is_first(self) -> Array:
        return (jnp.diff(self.states, prepend=-1) != 0) | (jnp.diff(self.actions, prepend=-1) != 0)

    def firsts(self) -> Array:
        """The first piece of each long row."""
        return jnp.nonzero(self._is_first(), size=self.rows)[0].astype(jnp.int32)

    def with_rows(self, ends: Array) -> "Spill":
        """With other probabilities: for each long row, all that `Sparse.row` takes from here."""
        row = jnp.cumsum(self._is_first(), dtype=jnp.int32) - 1
        piece = jnp.arange(len(row), dtype=jnp.int32) - lookup(self.firsts(), row)
        return self.replace(probabilities=ends.reshape(self.rows, -1, self.width)[row, piece])

    def only(self, chosen: Array) -> "Spill":
        """The spill of a policy's chain, which has some of the pieces."""
        p = jnp.where(chosen[:, None], self.probabilities, 0)
        return self.replace(actions=jnp.zeros_like(self.actions), probabilities=p)


class Searchable(Transitions, kw_only=True):
    """Transitions that store their successors, so that the host can search their graph."""

    band: Band | None = None
    order: Order | None = None

    def blocks(self) -> list[Block]:
        """All that is stored, for the host."""
        raise NotImplementedError

    def stored(self) -> list[tuple[Array, Array]]:
        """The successors and the probabilities of each block."""
        raise NotImplementedError

    def moves(self) -> Moves | None:
        """The graph, if the successors are known now."""
        raise NotImplementedError

    def searched(self, moves: Moves | None) -> Self:
        """With the band and the order of these moves. The members of a batch share a band."""
        batch, S, _ = self.layout()
        if moves is None:
            return self.replace(band=Band.guess(S or 0))
        order = None if batch else find_order(moves)
        band = find_band(moves)
        return self.replace(band=band and band.on_device(batch), order=order)

    def valid_order(self) -> Order | None:
        """The order, unless the storage has been replaced by one of another shape."""
        shapes = tuple((x.size // x.shape[-1], x.shape[-1]) for x, _ in self.stored())
        return self.order if self.order and self.order.shapes == shapes else None

    def ordered_for(self, used: np.ndarray) -> Self:
        """With an order for the pairs that are `used`, `[S, A]`, unless the present one suits."""
        if not is_at_hand(self.order) or self.layout()[0] or (moves := self.moves()) is None:
            return self
        return (
            self
            if suits(self.valid_order(), moves, used)
            else self.replace(order=find_order(moves.only(used)))
        )

    def banded(self, states: int) -> Band | None:
        return self.band


class Sparse(Searchable):
    """In place of P, where each pair has few outcomes.

    Args:
        successors: Int `[S, A, K]`: the next state of each outcome. Repeated ones add up.
        probabilities: `[S, A, K]`. Pad short rows with 0.
    """

    successors: Array
    probabilities: Array
    spill: Spill | None = None

    def __init__(
        self, successors: ArrayLike, probabilities: ArrayLike, spill: Spill | None = None
    ) -> None:
        given = successors, probabilities  # inside `jit`, their copies are traced
        successors = as_indices(successors, "successors")
        probabilities = as_probabilities(probabilities, "probabilities")
        if successors.ndim < 3 or successors.shape != probabilities.shape or not successors.size:
            raise ValueError(
                "successors and probabilities must both have shape [S, A, K], not "
                f"{successors.shape} and {probabilities.shape}"
            )
        moves = Sparse.unsearched(*given, spill).moves()
        vars(self).update(vars(Sparse.unsearched(successors, probabilities, spill).searched(moves)))

    @classmethod
    def unsearched(cls, successors: Any, probabilities: Any, spill: Spill | None) -> "Sparse":
        """From arrays as they are, with no band and no order."""
        fields = dict(successors=successors, probabilities=probabilities, spill=spill)
        return object.__new__(cls).replace(**fields, band=None, order=None)

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Sparse":
        """From a SciPy matrix whose row `s * A + a` is P[s, a], or a list of A matrices [s, s']."""
        if isinstance(matrix, list | tuple) or getattr(matrix, "dtype", None) == np.dtype(object):
            blocks = [scipy.sparse.csr_array(block) for block in matrix]
            S = blocks[0].shape[1]
            for action, block in enumerate(blocks):
                if block.shape != (S, S):
                    raise ValueError(f"action {action}'s matrix is {block.shape}, not {(S, S)}")
            matrix = scipy.sparse.vstack(blocks, "csr")[
                np.arange(S * len(blocks)).reshape(-1, S).T.ravel()
            ]
        rows = scipy.sparse.csr_array(matrix)
        pairs, S = rows.shape
        if not S or pairs % S:
            raise ValueError(
                f"a matrix with {S} columns needs a multiple of {S} rows, one for each state and "
                f"action, not {pairs}; for a list of some pairs use jaxdp.from_pairs"
            )
        (successors, probabilities), spill = laid_out(rows, S, pairs // S)
        return cls(successors, probabilities, spill and spill.on_device())

    @property
    def width(self) -> int:
        extra = self.spill.most_pieces * self.spill.width if self.spill else 0
        return self.successors.shape[-1] + extra

    @property
    def error(self) -> float:
        # A row's pieces are added one by one, so their errors are not trusted to cancel.
        extra = mean_error(self.spill.width) + self.spill.most_pieces if self.spill else 0
        return mean_error(self.successors.shape[-1]) + extra

    def layout(self) -> tuple[tuple[int, ...], int, int]:
        *batch, S, A, _ = np.shape(self.successors)
        return tuple(batch), S, A

    def blocks(self) -> list[Block]:
        (_, S, A), spill = self.layout(), self.spill
        pairs = np.arange(S * A, dtype=np.int32).reshape(S, A)
        blocks = [Block(pairs, self.successors, self.probabilities)]
        if spill and is_at_hand((spill.states, spill.actions, spill.successors)):
            pairs = np.asarray(spill.states) * A + np.asarray(spill.actions)
            blocks.append(Block(pairs, spill.successors, spill.probabilities))
        return blocks

    def stored(self) -> list[tuple[Array, Array]]:
        parts: list[Any] = [self, self.spill] if self.spill else [self]
        return [(x.successors, x.probabilities) for x in parts]

    def moves(self) -> Moves | None:
        blocks = self.blocks()
        return Moves.of(blocks, blocks[0].pairs)

    def audit(self, states: int) -> list[Array]:
        tables = audit_rows(self.successors, self.probabilities, states)
        if not (spill := self.spill):
            return tables
        total, *flags = (table.at[spill.states, spill.actions] for table in tables)
        more, *found = audit_rows(spill.successors, spill.probabilities, states)
        return [total.add(more), *(flag.max(x) for flag, x in zip(flags, found, strict=True))]

    def normalized(self) -> Transitions:
        totals, spill = self.probabilities.sum(-1, keepdims=True), self.spill
        if spill:
            pairs = spill.states, spill.actions
            totals = totals.at[pairs].add(spill.probabilities.sum(-1, keepdims=True))
            spill = spill.replace(probabilities=spill.probabilities / divisor(totals[pairs]))
        return self.replace(probabilities=self.probabilities / divisor(totals), spill=spill)

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return self.fold_rows(terms, v, v, how)

    def fold_rows(self, terms: Terms, here: Array, v: Array, how: Fold) -> list[Array]:
        """`fold`, given the value that goes with each first index."""
        successors, p = self.successors, self.probabilities
        if p.shape[-1] <= FEW_SUCCESSORS:
            outcomes = [
                weighted(p[..., k], terms(here[:, None], lookup(v, successors[..., k])), how)
                for k in range(p.shape[-1])
            ]
            combined = fold_listed(outcomes, how)
        else:
            combined = fold_last(p, terms(here[:, None, None], lookup(v, successors)), how)
        if spill := self.spill:
            values = terms(lookup(here, spill.states)[:, None], lookup(v, spill.successors))
            pieces = fold_last(spill.probabilities, values, how)
            places = [table.at[spill.states, spill.actions] for table in combined]
            combined = [
                place.max(piece) if how == "max" else place.add(piece)
                for place, piece in zip(places, pieces, strict=True)
            ]
        return finish(combined, how)

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        successors, p = self.successors[state, action], self.probabilities[state, action]
        if spill := self.spill:
            A = self.successors.shape[1]
            pairs, pair = spill.states * A + spill.actions, state * A + action
            pieces = jnp.searchsorted(pairs, pair) + jnp.arange(spill.most_pieces, dtype=jnp.int32)
            used = (pieces < len(pairs)) & (lookup(pairs, pieces) == pair)
            successors = jnp.append(successors, spill.successors[pieces])
            p = jnp.append(p, jnp.where(used[:, None], spill.probabilities[pieces], 0))
        return successors, p

    def restrict(self, policy: Array) -> Transitions:
        if self.successors.shape[1] == 1:
            return self
        if policy.ndim == 2:
            return Followed(self, policy)
        if spill := self.spill:
            spill = spill.only(lookup(policy, spill.states) == spill.actions)
        successors, p = pick(self.successors, policy), pick(self.probabilities, policy)
        return Lists(self.replace(successors=successors, probabilities=p, spill=spill))

    def with_structure_of(self, other: "Sparse") -> "Sparse":
        """If these are the other's successors, with its band; and if traced, its order too."""
        if self.successors is not other.successors or self.spill is not other.spill:
            return self
        is_known = is_at_hand((self.successors, self.probabilities))
        return self.replace(band=other.band, order=self.order if is_known else other.order)

    def sole_successor(self) -> Array | None:
        return self.successors[:, 0, 0] if self.width == 1 else None


class Lists(Transitions):
    """A policy's chain: a `Sparse` whose two arrays are [S, K].

    They have no axis for the one action, because XLA copies an array of that shape between loops.
    """

    rows: Sparse

    @property
    def _sparse(self) -> Sparse:
        successors, p = self.rows.successors[:, None], self.rows.probabilities[:, None]
        return self.rows.replace(successors=successors, probabilities=p)

    @property
    def width(self) -> int:
        return self._sparse.width

    @property
    def error(self) -> float:
        return self._sparse.error

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return self._sparse.fold(terms, v, how)

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        return self._sparse.row(state, action)

    def restrict(self, policy: Array) -> Transitions:
        return self

    def banded(self, states: int) -> Band | None:
        return self.rows.band

    def sole_successor(self) -> Array | None:
        return self._sparse.sole_successor()


def laid_out(rows: scipy.sparse.csr_array, S: int, A: int) -> tuple[list[Any], Spill | None]:
    """On the host: pad the rows to the width that costs least, and spill what is longer."""
    lengths = np.diff(rows.indptr)
    longer = S * A - np.bincount(lengths, minlength=2).cumsum()  # than each width
    piece = min(max(len(longer) // USUAL_PIECES, USUAL_PIECES), WIDEST_SPILL)
    spilled = longer[::-1].cumsum()[::-1] + longer * (piece + SPILL_COST)
    K = 1 + int((S * A * np.arange(len(longer)) + SPILL_COST * spilled)[1:].argmin())

    def block(entries: Any, sizes: Any, width: int) -> list[Any]:
        """The successors and probabilities of these entries, `sizes[i]` of them in row i."""
        columns = rows.indices[entries], rows.data[entries]
        if len(columns[0]) == len(sizes) * width:
            return [x.reshape(-1, width).copy() for x in columns]
        starts = np.append(0, sizes.cumsum())
        places = np.arange(starts[-1]) - starts[:-1].repeat(sizes)
        shape = len(sizes), width
        return [scipy.sparse.csr_array((x, places, starts), shape).toarray() for x in columns]

    kept: Any = slice(rows.nnz)
    spill = None
    if longer[K]:
        kept = np.arange(rows.nnz) < (rows.indptr[:-1] + np.int64(K)).repeat(lengths)
        pieces = -(-np.maximum(lengths - K, 0) // piece)
        pair: Any = np.repeat(np.arange(S * A), pieces)
        done = K + piece * (np.arange(len(pair)) - (pieces.cumsum() - pieces)[pair])
        sizes = np.minimum(lengths[pair] - done, piece)
        successors, probabilities = block(np.flatnonzero(~kept), sizes, piece)
        spill = Spill(
            pair // A, pair % A, successors, probabilities, int(pieces.max()), int(longer[K])
        )
        kept, lengths = np.flatnonzero(kept), np.minimum(lengths, K)
    return [x.reshape(S, A, K) for x in block(kept, lengths, K)], spill
