"""Random models of one shape, so that one compilation serves hundreds of them."""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxdp
from tests.oracles import Exact

SOLVERS = {
    "solve": jaxdp.solve,
    "value_iteration": jaxdp.value_iteration,
    "policy_iteration": jaxdp.policy_iteration,
    "truncated": functools.partial(jaxdp.truncated_policy_iteration, sweeps=5),
}

# Compiles sooner, with the same operations and buffers; for tests that aren't about rounding.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
float32_only = pytest.mark.parametrize("precision", ["float32"], indirect=True)


def in_precisions(name, cases, float64):
    """Parametrises a test: all cases in float32, where rounding bites, and some in float64 too."""
    rows = [(case, "float32") for case in cases] + [(case, "float64") for case in float64]
    return pytest.mark.parametrize((name, "precision"), rows, indirect=["precision"], ids=str)


def dense(rng, S, A):
    return rng.dirichlet(np.full(S, 0.5), (S, A))


def deterministic(rng, S, A):
    return np.eye(S)[rng.integers(S, size=(S, A))]


def branching(rng, S, A):
    p = rng.choice([0, 0.25, 0.5, 0.3], (S, A, 1))
    return p * deterministic(rng, S, A) + (1 - p) * deterministic(rng, S, A)


def periodic(rng, S, A):
    return np.eye(S)[(np.arange(S)[:, None] + rng.choice([1, 1, 1, -1], (S, A))) % S]


def multichain(rng, S, A):
    block = rng.integers(3, size=S)
    P = (dense(rng, S, A) + 1e-3) * (block[:, None, None] == block)
    return P / P.sum(-1, keepdims=True)


def slow_mixing(rng, S, A):
    leak = 10.0 ** -rng.integers(2, 5)
    return (1 - leak) * multichain(rng, S, A) + leak * dense(rng, S, A)


TRANSITIONS = dense, deterministic, branching, periodic, multichain, slow_mixing
REWARDS = {
    "unit": lambda rng, shape: rng.random(shape),
    "signed": lambda rng, shape: rng.normal(size=shape),
    "tied": lambda rng, shape: rng.integers(-1, 2, shape).astype(float),
    "huge": lambda rng, shape: 1e25 * rng.random(shape),
    "tiny": lambda rng, shape: -1e-20 * rng.random(shape),
    "offset": lambda rng, shape: 1e4 + rng.random(shape),
    "mixed": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-6, 7, shape),
    "penalty": lambda rng, shape: np.where(np.arange(shape[1]) == 1, -1e9, rng.random(shape)),
}


def masked(rng, R, share=0.3):
    """R, with some actions forbidden, but never all of a state's."""
    forbidden = rng.random(R.shape) < share
    forbidden[np.arange(len(R)), rng.integers(R.shape[1], size=len(R))] = False
    return np.where(forbidden, -np.inf, R)


def random_mdp(seed=0, S=6, A=3):
    rng = np.random.default_rng(seed)
    return dense(rng, S, A), rng.random((S, A))


def random_policy(rng, R):
    """Probabilities over the allowed actions, some of them 0."""
    weights = rng.random(R.shape) * (-np.inf < R)
    weights *= (weights > 0.3) | (weights == weights.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Family(NamedTuple):
    """Models in float64, with a name for each."""

    names: tuple
    P: np.ndarray
    R: np.ndarray
    terminal: np.ndarray | None = None

    def __hash__(self):
        return id(self.P)

    def __eq__(self, other):
        return self is other

    @classmethod
    def of(cls, members):
        names, *arrays = zip(*members, strict=True)
        return cls(tuple(f"{i}: {name}" for i, name in enumerate(names)), *map(np.array, arrays))

    def mdp(self):
        return jaxdp.MDP(self.P, self.R, terminal=self.terminal)

    @functools.cache  # noqa: B019
    def exact(self, gamma=1.0, **options):
        ends = [None] * len(self.P) if self.terminal is None else self.terminal
        members = zip(self.P, self.R, ends, strict=True)
        return [Exact(P, R, gamma, terminal, **options) for P, R, terminal in members]


@functools.cache
def assorted(S, A, copies, seed=0):
    """Every kind of transitions with every kind of rewards; a third are masked."""
    rng = np.random.default_rng(seed)
    members = []
    for _, kind, name in itertools.product(range(copies), TRANSITIONS, REWARDS):
        P, R = kind(rng, S, A), REWARDS[name](rng, (S, A))
        members.append((f"{kind.__name__} {name}", P, masked(rng, R, 0.3 * (rng.random() < 1 / 3))))
    return Family.of(members)


def members(batch):
    """The members of a batched pytree, on the host."""
    leaves, structure = jax.tree.flatten(jax.device_get(batch))
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def each(solver, *batches, **options):
    """`solver` on every member. With no outer jit, options stay Python numbers."""
    return members(jax.vmap(functools.partial(solver, **options))(*batches))


def outcome(solution):
    return jaxdp.Status(int(solution.status)).name


def no_faults(faults):
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:15])


def moves(successors):
    """P for a table of certain next states."""
    return np.eye(len(successors))[np.array(successors)]


def padded(P, R, S=6, A=3):
    """The same model in the usual shape: new states copy state 0, and new actions are forbidden."""
    P, R = np.asarray(P, float), np.asarray(R, float)
    rows = [*range(len(R)), *[0] * (S - len(R))]
    more = A - R.shape[1]
    return (
        np.pad(P[rows], [(0, 0), (0, more), (0, S - len(R))]),
        np.pad(R[rows], [(0, 0), (0, more)], constant_values=-np.inf),
    )


def assert_within_bound(sol, expected, slack=1e-13):
    """The first states have these values, which are known to a relative `slack`."""
    expected = np.asarray(expected, float)
    assert sol.converged
    assert np.isfinite(sol.error_bound)
    v = np.asarray(sol.v, float)[: len(expected)]
    np.testing.assert_allclose(v, expected, rtol=slack, atol=float(sol.error_bound))


def assert_close(actual, expected, precision="float32", factor=1):
    """Equal to the accuracy that the precision should give, relative to the largest entry."""
    tolerance = factor * {"float32": 1e-4, "float64": 1e-8}[precision]
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(x) == np.shape(y)
        size = np.abs(y).max(initial=0, where=np.isfinite(y))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * size, equal_nan=False)
