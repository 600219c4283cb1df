"""Problem builders. Each takes a random generator and a factor on its memory.

Those with an `xp` argument also run in `jax.numpy`, to make large problems on a GPU.
"""

import numpy as np
import scipy.stats

from benchmarks.models import Dense, Household, Inventory, Shocked, Sparse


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
    """A level that the action pushes up or down under heavy-tailed noise: slow to mix."""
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
    shock = np.diff(scipy.stats.norm.cdf(cuts, persistence * income[:, None], noise))
    assets = xp.linspace(0.01, 10, scaled(400, size**0.5))
    cash = rng.uniform(1.009, 1.011) * assets[:, None] + np.exp(income)
    spent = cash.reshape(-1, 1) - assets
    return Shocked(shock, xp.where(spent > 0, xp.log(xp.where(spent > 0, spent, 1)), -np.inf), 0.98)


def household(rng, size, *, levels=200, A=120, Z=5):
    """The action is the share of the cash to consume, so savings fall off the grid."""
    grid, shares = np.linspace(0, 30, scaled(levels, size)), np.linspace(0.1, 1, A) ** 2
    chains = [0.8 * np.eye(Z) + 0.2 * rng.dirichlet(np.ones(Z), Z) for _ in range(2)]
    income = np.exp(np.add.outer(np.linspace(-0.5, 0.5, Z), np.linspace(-0.3, 0.3, Z))).ravel()
    cash = (1.03 * grid[:, None] + income).reshape(-1, 1)
    below, upper = np.divmod(np.minimum(cash * (1 - shares) / grid[1], len(grid) - 1.001), 1)
    choices = np.stack([below, below + 1], -1).astype(np.int32)
    return Household(
        *chains, choices, np.stack([1 - upper, upper], -1), np.log(cash * shares), 0.96
    )


def inventory(rng, size):
    """De Moor, Gijsbrechts and Boute's perishables at MDPax's costs, sold oldest first."""
    n, demand = scaled(11, size**0.2), np.arange(26, dtype=np.int16)
    law = np.diff(np.r_[0, scipy.stats.gamma.cdf(demand[:-1] + 0.5, 4), 1])
    ages = np.indices((n,) * Inventory.LIFE, np.int16).reshape(Inventory.LIFE, -1, 1)
    sold_out = ages[::-1].cumsum(0, np.int16)[::-1]  # the demand that clears each age
    *kept, expired = (sold_out - demand).clip(0, ages)
    cost = (5 * (demand - sold_out[0]).clip(0) + 7 * expired + sum(kept)) @ law
    kept = np.ravel_multi_index(kept, (n,) * len(kept)).astype(np.int32)
    return Inventory(kept, law, -cost[:, None] - 3 * np.arange(n), 0.99)


def huge(rng, size):
    """Ten million states with 4 actions and 4 successors, made in float32."""
    shape = scaled(10_000_000, size), 4, 4
    weights = rng.random(shape, np.float32) + np.float32(0.01)
    weights /= weights.sum(-1, keepdims=True)
    successors = rng.integers(0, shape[0], shape, np.int32)
    return Sparse(successors, weights, rng.random(shape[:2], np.float32), 0.99)


def scattered(rng, size, *, S, A, gamma=0.99):
    """Dense random rows, each with most of its weight on a few states."""
    S = scaled(S, size**0.5, 8)
    weights = rng.random((S, A, S)) ** 20 + 1e-6
    return Dense(weights / weights.sum(-1, keepdims=True), rng.random((S, A)), gamma)


def decomposable(rng, size, *, S):
    """Eight clusters of unequal worth, which are hardly ever left."""
    P, R, _ = scattered(rng, size, S=S, A=4)
    cluster = np.arange(len(R)) * 8 // len(R)
    P *= np.where(cluster[:, None, None] == cluster, 1, 1e-5)
    return Dense(P / P.sum(-1, keepdims=True), R * rng.random(8)[cluster, None], 0.999)


def banded(rng, size, *, S):
    """A walk on a line, whose drift is the action."""
    S = scaled(S, size, 8)
    successors = np.arange(S)[:, None, None] + np.arange(-2, 3)[:, None] + np.arange(-3, 4)
    R = np.sin(np.arange(S) / 40)[:, None] + 0.3 * rng.random((S, 5))
    weights = rng.dirichlet(np.ones(7), (S, 5))
    return Sparse(successors.clip(0, S - 1).astype(np.int32), weights, R, 0.99)


def birth_death(rng, size, *, S=20_000, gamma=0.999):
    """A queue with six speeds of service, whose cost grows with its length and with the speed."""
    S, arrival, speeds = scaled(S, size), rng.uniform(0.34, 0.36), np.linspace(0.1, 0.6, 6)
    successors = (np.arange(S)[:, None, None] + np.tile([-1, 0, 1], (6, 1))).clip(0, S - 1)
    p = np.stack([speeds, 1 - arrival - speeds, np.full(6, arrival)], -1)
    R = -np.sqrt(np.arange(S) / S)[:, None] - speeds**2
    return Sparse(successors.astype(np.int32), np.tile(p, (S, 1, 1)), R, gamma)


def masked(rng, size, *, S):
    """Of 64 actions, about four are allowed in each state."""
    model = garnet(rng, size, S=S, A=64, K=3)
    draws = rng.random(model.R.shape)
    allowed = (draws < 1 / 16) | (draws == draws.min(1, keepdims=True))
    return model._replace(R=np.where(allowed, model.R, -np.inf))


def patients(rng, size, *, gamma=0.999):
    """Like ICU-Sepsis: severity wanders until one of two ends, and only recovery pays."""
    S, A = scaled(716, size**0.5, 12), 25
    severity = np.linspace(0, 1, S)
    near = np.exp(-abs(severity[:, None, None] - severity) * 10)
    P = near * rng.random((S, A, S)) * (rng.random((S, A, S)) < 0.1) + np.eye(S)[:, None] * 0.1
    P[..., -2:] = 0
    P[-2:, :, 0] = 1
    ends = rng.uniform(0.02, 0.15, (S, A, 1))
    dies = severity[:, None] ** 2 * rng.uniform(0.5, 1, (S, A))
    P *= (1 - ends) / P.sum(-1, keepdims=True)
    P[..., -2:] = ends * np.stack([dies, 1 - dies], -1)
    R = P[..., -1].copy()
    P[-2:], R[-2:] = np.eye(S)[-2:, None], 0
    return Dense(P, R, gamma)


def taxi(rng, size):
    """Gymnasium's Taxi, with one more state in which the episode is over."""
    from gymnasium.envs.toy_text import TaxiEnv

    table = np.array([[row[a][0] for a in range(6)] for row in TaxiEnv().P.values()], float)
    p, following, R, over = np.vstack([table, np.tile([1, 0, 0, 1], (1, 6, 1))]).transpose(2, 0, 1)
    successors = np.where(over, len(table), following).astype(np.int32)
    return Sparse(successors[..., None], p[..., None].copy(), R.copy(), 0.99)


def one_slow(rng, size):
    """A batch in which one member is a corridor, with its only reward at the far end."""
    P, R, _ = batch(rng, size, count=512, S=64)
    P[0], R[0] = np.eye(64)[(np.arange(64)[:, None] + [-1, 0, 0, 1]).clip(0, 63)], 0
    R[0, -1] = 1
    return Dense(P, R, 0.999)
