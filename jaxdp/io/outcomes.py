"""Models given as a list of outcomes, from which every sparse importer builds its arrays."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxdp.core.inputs import as_floats
from jaxdp.core.tree import is_concrete
from jaxdp.io.columns import unlisted
from jaxdp.model.arguments import as_mask, state_flags
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.sparse import Sparse, laid_out


def from_listed(P: Any, R: Any, listed: Any, **options: Any) -> MDP:
    """A model in which the pairs that weren't `listed` are masked.

    A terminal state needs none, so there they pay 0: nobody meant to forbid them.
    """
    if (terminal := options.get("terminal")) is not None:
        xp: Any = np if is_concrete(terminal, R) else jnp
        flags = xp.asarray(state_flags(terminal, listed.shape[-2]), bool)
        if flags.shape in (listed.shape[:-1], listed.shape[-2:-1]):  # or else `MDP` refuses them
            blank = ~listed & xp.broadcast_to(flags[..., None], listed.shape)
            R, listed = xp.where(blank, 0, R), listed | blank
    if is_concrete(listed) and np.all(listed):
        return MDP(P, R, **options)
    if (mask := options.pop("mask", None)) is not None:
        listed = as_mask(mask, listed.shape) & listed
    return MDP(P, R, mask=listed, **options)


@dataclasses.dataclass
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
        return self.total(self.probabilities)

    @property
    def listed(self) -> np.ndarray:
        """Which pairs have an outcome."""
        return ~unlisted(math.prod(self.shape), self.pairs).reshape(self.shape)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum for each pair of a value for each outcome."""
        return np.bincount(self.pairs, values, math.prod(self.shape)).reshape(self.shape)

    def expected(self, rewards: np.ndarray) -> np.ndarray:
        """R[s, a] from a reward for each outcome; -inf for a pair that has none."""
        R = np.full(self.shape, -np.inf)
        R.ravel()[self.pairs[rewards != -np.inf]] = 0  # bad probabilities are the model's to report
        terms = np.where(self.probabilities > 0, rewards, 0.0)
        with np.errstate(invalid="ignore"):
            terms *= self.probabilities
        usable = (self.sums > 0) & (self.sums < np.inf)
        return np.divide(self.total(terms), self.sums, out=R, where=usable)

    def matrix(self) -> scipy.sparse.csr_array:
        """The probabilities, with a row for each pair."""
        size = math.prod(self.shape), self.shape[-2]
        index = scipy.sparse.get_index_dtype(maxval=size[0])
        places = [x.astype(index, copy=False) for x in (self.pairs, self.successors)]
        return scipy.sparse.csr_array((self.probabilities, places), size)

    def transitions(self) -> Sparse:
        """The probabilities, in place of P."""
        return self._padded(self.matrix())[0]

    def with_rewards(self, rewards: np.ndarray) -> tuple[Sparse, OutcomeRewards | None]:
        """P, and the reward of each outcome, unless all those of each pair pay the same."""
        usual = np.zeros(math.prod(self.shape))
        usual[self.pairs] = rewards
        if (usual[self.pairs] == rewards).all():
            return self.transitions(), None
        return self._padded(*self._apart(rewards))

    def _apart(self, rewards: np.ndarray) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """`matrix()`, with repeats kept apart where they pay differently; and what each pays."""
        matrix = self.matrix()
        if matrix.nnz == len(rewards):
            return matrix, dataclasses.replace(self, probabilities=rewards).matrix().data
        order = np.lexsort((rewards, self.successors, self.pairs))
        pairs, successors, rewards = (x[order] for x in (self.pairs, self.successors, rewards))
        changes = [x[1:] != x[:-1] for x in (pairs, successors, rewards)]
        firsts = np.flatnonzero(np.append(True, np.any(changes, axis=0)))
        p = np.add.reduceat(self.probabilities[order], firsts)
        starts = np.searchsorted(pairs[firsts], np.arange(matrix.shape[0] + 1))
        return scipy.sparse.csr_array((p, successors[firsts], starts), matrix.shape), rewards[
            firsts
        ]

    def _padded(
        self, matrix: scipy.sparse.csr_array, rewards: np.ndarray | None = None
    ) -> tuple[Sparse, OutcomeRewards | None]:
        """P, and a reward for each of the matrix's entries, laid out alike."""
        (successors, p), spill = _laid_out(matrix, matrix.data, self.shape)
        P = Sparse(successors, p, spill and spill.on_device())
        if rewards is None:
            return P, None
        (_, values), spill = _laid_out(matrix, rewards, self.shape)
        spilled = spill and as_floats(spill.probabilities, "the rewards")
        return P, OutcomeRewards(as_floats(values, "the rewards"), spilled)


def _laid_out(matrix: scipy.sparse.csr_array, data: np.ndarray, shape: tuple[int, ...]) -> Any:
    """`laid_out` for one model or a batch, with `data` in place of the matrix's own."""
    *batch, S, A = shape
    matrix = scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
    tables, spill = laid_out(matrix, math.prod(batch) * S, A)
    if not batch or spill is None:
        return [x.reshape(*shape, -1) for x in tables], spill
    members = [laid_out(member, S, A) for member in _alike(matrix, *batch)]
    return jax.tree.map(lambda *xs: np.stack(xs), *members)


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
