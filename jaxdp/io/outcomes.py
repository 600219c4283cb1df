"""Models given as a list of outcomes, from which every sparse importer builds its arrays."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
import scipy.sparse

from jaxdp.model.sparse import Sparse


@dataclass
class Outcomes:
    """Pair `pairs[i]` leads to `successors[i]` with `probabilities[i]`. Repeats add up.

    Pairs are flat indices into `shape`, which is (S, A), or (B, S, A) for a batch.
    """

    shape: tuple[int, ...]
    pairs: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray

    @cached_property
    def sums(self) -> np.ndarray:
        """The total probability of each pair."""
        return self._total(self.probabilities)

    def _total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.pairs, values, math.prod(self.shape)).reshape(self.shape)

    def expected(self, rewards: np.ndarray) -> np.ndarray:
        """R[s, a] from a reward for each outcome; -inf for a pair that has none."""
        R = np.full(self.shape, -np.inf)
        R.ravel()[self.pairs[rewards != -np.inf]] = 0  # bad probabilities are the model's to report
        terms = np.where(self.probabilities > 0, rewards, 0.0)
        with np.errstate(invalid="ignore"):
            terms *= self.probabilities
        usable = (self.sums > 0) & (self.sums < np.inf)
        return np.divide(self._total(terms), self.sums, out=R, where=usable)

    def matrix(self) -> scipy.sparse.csr_array:
        """The probabilities, with a row for each pair."""
        size = math.prod(self.shape), self.shape[-2]
        index = scipy.sparse.get_index_dtype(maxval=size[0])
        places = [x.astype(index, copy=False) for x in (self.pairs, self.successors)]
        return scipy.sparse.csr_array((self.probabilities, places), size)

    def transitions(self) -> Sparse:
        """The probabilities, in place of P."""
        matrix = self.matrix()
        P = Sparse.from_scipy(matrix)
        if len(self.shape) == 2:
            return P
        if P.spill is None:
            return jax.tree.map(lambda x: jax.device_put(np.asarray(x).reshape(*self.shape, -1)), P)
        members = map(Sparse.from_scipy, _alike(matrix, self.shape[0]))
        return jax.tree.map(lambda *xs: jax.device_put(np.stack(xs)), *members)


def _alike(matrix: scipy.sparse.csr_array, members: int) -> list[scipy.sparse.csr_array]:
    """Split a batch, padding each pair to its longest row, so that all spill in the same places."""
    lengths = np.diff(matrix.indptr).reshape(members, -1)
    longest = lengths.max(0)
    starts = np.append(0, longest.cumsum())
    used = np.arange(starts[-1]) < (starts[:-1] + lengths).repeat(longest, 1)
    p, successors = np.zeros(used.shape), np.zeros(used.shape, int)
    p[used], successors[used] = matrix.data, matrix.indices
    size = len(longest), matrix.shape[1]
    return [scipy.sparse.csr_array((*row, starts), size) for row in zip(p, successors, strict=True)]
