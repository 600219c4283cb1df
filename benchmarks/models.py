"""The forms of a problem, as bare arrays, so that every solver gets the same work.

A reward of -inf forbids an action. `expect(v)` is `[S, A]`, in plain JAX; `rows()` is a SciPy
matrix whose row `s * A + a` is P[s, a]; and `mdp()` is jaxdp's form.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxdp
import jaxdp.problems


class Dense(NamedTuple):
    """`P[s, a, s']` and `R[s, a]`. Either they or gamma may have a batch axis."""

    P: Any
    R: Any
    gamma: Any

    def expect(self, v):
        return jnp.matmul(self.P, v, precision="highest")

    def rows(self):
        return scipy.sparse.csr_array(self.P.reshape(self.R.size, -1))

    def mdp(self):
        return jaxdp.MDP(self.P, self.R)


class Sparse(NamedTuple):
    """Action a in state s leads to `successors[s, a, k]` with `probabilities[s, a, k]`."""

    successors: Any
    probabilities: Any
    R: Any
    gamma: Any

    def expect(self, v):
        columns = range(self.successors.shape[-1])
        return sum(self.probabilities[..., k] * v[self.successors[..., k]] for k in columns)

    def rows(self):
        return _rows(self.successors, self.probabilities)

    def mdp(self):
        return jaxdp.MDP(jaxdp.Sparse(self.successors, self.probabilities), self.R)


class Shocked(NamedTuple):
    """State (i, z) has index `i * Z + z`; the action is the next i, and z follows `shock`."""

    shock: Any
    R: Any
    gamma: Any

    def expect(self, v):
        (S, A), Z = self.R.shape, len(self.shock)
        by_shock = jnp.matmul(self.shock, v.reshape(A, Z).T, precision="highest")
        return jnp.broadcast_to(by_shock, (A, Z, A)).reshape(S, A)

    def rows(self):
        (S, A), Z = self.R.shape, len(self.shock)
        successors = np.arange(S, dtype=np.int32).reshape(A, Z)
        return _rows(*np.broadcast_arrays(successors, np.tile(self.shock, (A, 1))[:, None]))

    def mdp(self):
        return jaxdp.MDP(jaxdp.Exogenous(self.shock), self.R)


class Household(NamedTuple):
    """Two independent shocks, and savings that a lottery splits between two levels."""

    first: Any
    second: Any
    choices: Any
    weights: Any
    R: Any
    gamma: Any

    def expect(self, v):
        grid = v.reshape(-1, len(self.first), len(self.second))
        ahead = jnp.einsum("iab,xa,yb->xyi", grid, self.first, self.second, precision="highest")
        rows = (jnp.arange(len(v)) % (len(v) // len(grid)) * len(grid))[:, None]
        lower, upper = (ahead.ravel()[rows + self.choices[..., k]] for k in range(2))
        return self.weights[..., 0] * lower + self.weights[..., 1] * upper

    def mdp(self):
        P = jaxdp.Exogenous((self.first, self.second), self.choices, self.weights)
        return jaxdp.MDP(P, self.R)


class Inventory(NamedTuple):
    """Perishable stock by age, newest first. Demand d leaves the ages numbered `kept[s, d]`."""

    kept: Any
    demand: Any
    R: Any
    gamma: Any

    LIFE = 5

    def expect(self, v):
        by_order = v.reshape(self.R.shape[1], -1).T
        return sum(p * by_order[kept] for p, kept in zip(self.demand, self.kept.T, strict=True))

    def mdp(self):
        most = self.R.shape[1] - 1, len(self.demand) - 1
        return jaxdp.problems.perishable_inventory(self.LIFE, 1, *most, issue="fifo")


def _rows(successors, probabilities):
    S, A, K = successors.shape
    starts = np.arange(S * A + 1, dtype=np.int32) * K
    entries = probabilities.flatten(), successors.flatten(), starts
    rows = scipy.sparse.csr_array(entries, shape=(S * A, S))
    rows.sum_duplicates()
    return rows


def batch_axes(model):
    """`in_axes` for the model's arrays and for gamma, or None if it is no batch."""
    axes = (
        0 if np.ndim(getattr(model, "R", 0)) == 3 else None,
        0 if np.ndim(model.gamma) else None,
    )
    return axes if 0 in axes else None


def members(model):
    """The single problems in a batch."""
    if np.ndim(model.gamma):
        return [model._replace(gamma=float(gamma)) for gamma in model.gamma]
    if model.R.ndim == 3:
        return [type(model)(*arrays, model.gamma) for arrays in zip(*model[:-1], strict=True)]
    return [model]


def joined(model, answers):
    """The members' answers, in the shape of the batch's."""
    return np.array(answers) if batch_axes(model) else answers[0]


def some_policy(model):
    """A fixed choice among the allowed actions."""
    draws = np.random.default_rng(0).random(model.R.shape)
    return np.where(np.isfinite(model.R), draws, -1).argmax(-1)


def some_values(model):
    return np.cos(np.arange(model.R.shape[-2]))


def followed(model):
    """A dense or sparse model with the one action of `some_policy`."""
    pairs = np.arange(len(model.R))[:, None], some_policy(model)[:, None]
    return type(model)(*(array[pairs] for array in model[:-1]), model.gamma)


def chain(model):
    """The transition matrix of `some_policy`, dense or SciPy's."""
    model = followed(model)
    return model.P[:, 0] if isinstance(model, Dense) else model.rows()
