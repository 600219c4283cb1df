"""Problem builders. Each takes a random generator and a factor on its memory.

Those with an `xp` argument also run in `jax.numpy`, to make large problems on a GPU.
"""

import numpy as np
from scipy.stats import norm

from benchmarks.models import Dense, Shocked, Sparse


def scaled(count, size, least=2):
    return max(int(count * size), least)


def batch(rng, size, xp=np, *, count=4096, S=32, A=4):
    """Many small random models, with three successors a pair."""
    shape = scaled(count, size), S, A
    successors = rng.random((*shape, S)).argsort(-1)
    weights = rng.dirichlet(np.ones(3), shape)
    P = sum((successors[..., k, None] == xp.arange(S)) * weights[..., k, None] for k in range(3))
    return Dense(P, rng.random(shape), 0.99)


def stock(rng, size, xp=np, *, S=2000, A=16, gamma=0.99):
    """A level that the action pushes up or down under heavy-tailed noise: dense, and slow to mix."""
    S = scaled(S, size**0.5, 8)
    level, push = xp.arange(S), xp.linspace(-0.03, 0.03, A) * S
    distance = (level - (level[:, None] + push)[..., None]) / (0.01 * S)
    density = (1 + distance**2) ** -2
    waves, phases = xp.array([1, 3, 7]), rng.uniform(0, 2 * np.pi, 3)
    payoff = (xp.sin(2 * np.pi * waves * level[:, None] / S + phases) / waves).sum(1)
    effort = 0.5 * (push / push.max()) ** 2
    return Dense(density / density.sum(-1, keepdims=True), payoff[:, None] - effort, gamma)


def sweep(rng, size, xp=np):
    """One dense model under many discounts, from .9 to .999."""
    gammas = 1 - np.geomspace(0.1, 0.001, scaled(128, size))
    return stock(rng, 1, xp, S=500, A=10, gamma=gammas)


def garnet(rng, size, xp=np, *, S=200_000, A=8, K=5, gamma=0.99):
    """Random distinct successors: quick to mix, with no locality in memory."""
    S = scaled(S, size, 4 * K)
    offsets = rng.integers(1, S // K, (S, A, K)).cumsum(-1)
    successors = ((offsets + rng.integers(0, S, (S, A, 1))) % S).astype(np.int32)
    return Sparse(successors, rng.dirichlet(np.ones(K), (S, A)), rng.random((S, A)), gamma)


def maze(rng, size, *, gamma=0.999):
    """A slippery grid with obstacles, where each step costs 1 until the far corner."""
    n = scaled(300, size**0.5, 6)
    walls = np.pad(rng.random((n, n)) < 0.2, 1, constant_values=True)
    walls[-5:-1, -5:-1] = False
    cell = np.arange(n * n, dtype=np.int32)[:, None]
    down, right = np.array([[-1, 0, 1, 0], [0, 1, 0, -1]], np.int32)
    bumps = walls[cell // n + 1 + down, cell % n + 1 + right]
    moves = np.where(bumps, cell, cell + down * n + right)
    successors = np.ascontiguousarray(moves[:, (np.arange(4)[:, None] + [0, -1, 1]) % 4])
    R = np.full((n * n, 4), -1.0)
    successors[-1], R[-1] = n * n - 1, 0
    return Sparse(successors, np.tile([0.8, 0.1, 0.1], (n * n, 4, 1)), R, gamma)


def savings(rng, size, xp=np):
    """A household with log utility, whose log income is Tauchen's chain for an AR(1)."""
    persistence, noise = 0.9, 0.1
    income = np.linspace(-3, 3, 25) * noise / np.sqrt(1 - persistence**2)
    cuts = np.r_[-np.inf, (income[:-1] + income[1:]) / 2, np.inf]
    shock = np.diff(norm.cdf(cuts, persistence * income[:, None], noise))
    assets = xp.linspace(0.01, 10, scaled(400, size**0.5))
    cash = rng.uniform(1.009, 1.011) * assets[:, None] + np.exp(income)
    spent = cash.reshape(-1, 1) - assets
    return Shocked(shock, xp.where(spent > 0, xp.log(xp.where(spent > 0, spent, 1)), -np.inf), 0.98)
