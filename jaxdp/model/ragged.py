"""Sparse transitions with rows for only some pairs, where most actions are forbidden."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxdp.core.inputs import as_indices, as_probabilities
from jaxdp.core.tree import static
from jaxdp.model.folds import Fold, Terms
from jaxdp.model.moves import Block, Moves, is_at_hand
from jaxdp.model.sparse import Lists, Searchable, Sparse, Spill, laid_out
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.xla.arrays import lookup, pick
from jaxdp.xla.batching import for_members

LEAST_PAIRS = 1 << 14  # with fewer, padding costs next to nothing
MOST_LISTED = 0.5  # of the pairs; with more, it costs less than looking rows up


class Ragged(Searchable, kw_only=True):
    """The pair (s, a) has row `rows[s, a]` of `table`. Those without one share its last, of zeros.

    Attributes:
        table: Its rows stand where a model's states would, with one action each.
        pairs: The s * A + a of each row.
    """

    table: Sparse
    rows: Array
    pairs: Array
    actions: int = static()

    @property
    def successors(self) -> Array:
        """As a `Sparse` would have them, `[S, A, K]`."""
        return self.padded().successors

    @property
    def probabilities(self) -> Array:
        """Likewise."""
        return self.padded().probabilities

    @property
    def spill(self) -> Spill | None:
        """Likewise."""
        return self.padded().spill

    def padded(self) -> Sparse:
        """The same transitions, with a row for every pair."""
        if "_padded" in vars(self):
            return vars(self)["_padded"]
        with jax.ensure_compile_time_eval():
            P = for_members(Ragged._spread, self.rows.ndim - 2)(self)
            if is_at_hand(P):  # not a field, so JAX drops it whenever it rebuilds the pytree
                P = vars(self)["_padded"] = P.searched(P.moves())
        return P

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        vars(changed).pop("_padded", None)
        return changed

    def _spread(self) -> Sparse:
        spill = self.table.spill
        if spill:
            states, actions = jnp.divmod(lookup(self.pairs, spill.states), self.actions)
            spill = spill.replace(states=states, actions=actions)
        return self._gathered(self.rows, spill)

    def _gathered(self, rows: Array, spill: Spill | None) -> Sparse:
        successors, p = (lookup(x[:, 0], rows) for x in self.table.stored()[0])
        return Sparse.unsearched(successors, p, spill).replace(band=self.band)

    @property
    def width(self) -> int:
        return self.table.width

    @property
    def error(self) -> float:
        return self.table.error

    def layout(self) -> tuple[tuple[int, ...], int, int]:
        *batch, S, A = self.rows.shape
        return tuple(batch), S, A

    def blocks(self) -> list[Block]:
        return [x._replace(pairs=np.asarray(self.pairs).take(x.pairs)) for x in self.table.blocks()]

    def stored(self) -> list[tuple[Array, Array]]:
        return self.table.stored()

    def moves(self) -> Moves | None:
        return Moves.of(self.blocks(), self.rows) if is_at_hand(self.pairs) else None

    def _by_pair(self, tables: list[Array]) -> list[Array]:
        return [lookup(table[:, 0], self.rows) for table in tables]

    def audit(self, states: int) -> list[Array]:
        return self._by_pair(self.table.audit(states))

    def normalized(self) -> Transitions:
        return self.replace(table=self.table.normalized())

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        here = lookup(v, self.pairs // self.actions)
        return self._by_pair(self.table.fold_rows(terms, here, v, how))

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        return self.table.row(self.rows[state, action], jnp.int32(0))

    def restrict(self, policy: Array) -> Transitions:
        if policy.ndim == 2:
            return Followed(self, policy)
        spill, rows = self.table.spill, pick(self.rows, policy)
        if spill:
            states = lookup(self.pairs, spill.states) // self.actions
            spill = spill.only(lookup(rows, states) == spill.states).replace(states=states)
        return Lists(self._gathered(rows, spill))


def from_rows(rows: scipy.sparse.csr_array, pairs: np.ndarray, actions: int) -> Searchable:
    """Transitions in the form that suits them, from the rows of some pairs, in rising order."""
    (count, S), A = rows.shape, actions
    if S * A < LEAST_PAIRS or count > MOST_LISTED * S * A:
        lengths = np.zeros(S * A + 1, rows.indptr.dtype)
        lengths[pairs + 1] = np.diff(rows.indptr)
        padded = scipy.sparse.csr_array((rows.data, rows.indices, lengths.cumsum()), (S * A, S))
        return Sparse.from_scipy(padded)

    starts = np.append(rows.indptr, rows.indptr[-1])
    with_blank = scipy.sparse.csr_array((rows.data, rows.indices, starts), (count + 1, S))
    (successors, p), spill = laid_out(with_blank, count + 1, 1)
    index = np.full((S, A), count, np.int32)
    index.ravel()[pairs] = np.arange(count, dtype=np.int32)
    pairs = np.append(pairs, pairs[-1]).astype(np.int32)
    with jax.ensure_compile_time_eval():  # or inside `jit` there would be no graph to search
        successors, p = as_indices(successors, "successors"), as_probabilities(p, "probabilities")
        table = Sparse.unsearched(successors, p, spill and spill.on_device())
        P = Ragged(
            table=table, rows=as_indices(index, "P"), pairs=as_indices(pairs, "P"), actions=A
        )
        return P.searched(P.moves())
