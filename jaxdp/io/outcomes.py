"""Models given as a list of outcomes, from which every sparse importer builds its arrays."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxdp.model.sparse import Sparse


class Outcomes(NamedTuple):
    """Pair `pairs[i]` leads to `successors[i]` with `probabilities[i]`. Repeats add up.

    Pairs are flat indices into `shape`, which is (S, A), or (B, S, A) for a batch.
    """

    shape: tuple[int, ...]
    pairs: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        """The sum of `values` over each pair's outcomes; by default, their number."""
        return np.bincount(self.pairs, values, np.prod(self.shape)).reshape(self.shape)

    def expected(self, rewards: np.ndarray) -> np.ndarray:
        """R[s, a] from a reward for each outcome; -inf for a pair that has none."""
        p = self.probabilities
        weight = self.total(p)
        with np.errstate(invalid="ignore"):  # bad probabilities are for the model to report
            mean = self.total(p * np.where(p > 0, rewards, 0)) / weight
        possible = self.total(rewards != -np.inf) > 0
        return np.where(possible, np.where((weight > 0) & (weight < np.inf), mean, 0), -np.inf)

    def matrix(self) -> scipy.sparse.csr_array:
        """The probabilities, with a row for each pair."""
        size = np.prod(self.shape), self.shape[-2]
        return scipy.sparse.csr_array((self.probabilities, (self.pairs, self.successors)), size)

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
