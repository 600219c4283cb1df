"""Right answers, found without jaxdp: in 150-digit arithmetic, or by trying every policy.

They are for the model that the user meant: every float64 read exactly, and each row of P
divided by its sum.
"""

import decimal
import functools
import itertools
from decimal import Decimal

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

decimal.getcontext().prec = 150
ALMOST_ONE = 1 - Decimal("1e-40")  # stands for gamma 1, where an endless total shows as about 1e40
INFINITY = Decimal("Infinity")


def digits(values):
    """An array of Decimals, equal to the floats."""
    return np.frompyfunc(Decimal, 1, 1)(np.asarray(values, float))


def _normalised(p):
    total = p.sum(-1, keepdims=True)
    return p / np.where(total == 0, 1, total)


def eliminate(matrix, b):
    """Gauss's method; I - gamma P needs no pivoting."""
    rows = np.column_stack([matrix, b])
    for k in range(len(b)):
        rows[k, k:] /= rows[k, k]
        below = k + 1 + np.flatnonzero(rows[k + 1 :, k])
        rows[below, k:] -= np.outer(rows[below, k], rows[k, k:])
    for k in reversed(range(len(b))):
        rows[:k, -1] -= rows[:k, k] * rows[k, -1]
    return rows[:, -1]


class Exact:
    """One model's values. With `average`, they are the gain of each state."""

    def __init__(self, P, R, gamma=1.0, terminal=None, temperature=None, average=False):
        live = np.ones(len(R), bool) if terminal is None else ~np.asarray(terminal)
        self.allowed = np.where(live[:, None], np.asarray(R) > -np.inf, True)
        used = self.allowed & live[:, None]
        self.P = _normalised(digits(np.where(used[..., None], P, 0)))
        self.R = digits(np.where(used, R, 0))
        self.live, self.average = live, average
        self.gamma = ALMOST_ONE if gamma == 1 else Decimal(float(gamma))
        self.temperature = Decimal(temperature or 0)
        self.scale = abs(self.R).max() + self.temperature
        self._known = {}

    def _q(self, v, gamma):
        return np.where(self.allowed, self.R + gamma * (self.P @ v), -INFINITY)

    def _choose(self, q):
        """The value of each row of q, and the probabilities that earn it."""
        top = q.max(1)
        if not self.temperature:
            return top, digits(np.eye(q.shape[1])[q.argmax(1)])
        with decimal.localcontext(prec=60):
            weights = np.exp((q - top[:, None]) / self.temperature)
            bonus = np.array([total.ln() for total in weights.sum(1)])
        return np.where(self.live, top + self.temperature * bonus, 0), _normalised(weights)

    def _chain(self, probs):
        return np.eye(len(probs), dtype=object) - self.gamma * (probs[..., None] * self.P).sum(1)

    def _limit(self, v):
        if self.average:
            return v * (1 - self.gamma)
        endless = abs(v) > Decimal("1e25") * self.scale
        return np.where(endless, np.where(v > 0, INFINITY, -INFINITY), v)

    @functools.cached_property
    def optimal(self):
        """By Newton's method, which for a hard maximum is policy iteration."""
        v = digits(np.zeros(len(self.R)))
        enough = Decimal("1e-55" if self.temperature else "1e-120")
        for _ in range(1000):
            value, probs = self._choose(self._q(v, self.gamma))
            if abs(value - v).max() <= enough * (abs(v).max() + self.scale):
                return self._limit(v)
            v = v + eliminate(self._chain(probs), value - v)
        raise AssertionError("the oracle did not converge")

    def probs(self):
        """The optimal policy's probabilities."""
        return self._choose(self._q(self.optimal, self.gamma))[1]

    def of(self, policy):
        """The values of int [S] or float [S, A], entropy included."""
        policy = np.asarray(policy)
        key = policy.tobytes()
        if key not in self._known:
            probs = digits(np.eye(self.R.shape[1])[policy] if policy.ndim == 1 else policy)
            probs = _normalised(probs)
            assert not (probs * ~self.allowed).any(), "the policy takes a forbidden action"
            rewards = (probs * self.R).sum(1)
            if self.temperature:
                with decimal.localcontext(prec=30):
                    entropy = [-sum(p * p.ln() for p in row if p) for row in probs]
                rewards = rewards + self.temperature * np.where(self.live, entropy, 0)
            self._known[key] = self._limit(eliminate(self._chain(probs), rewards))
        return self._known[key]

    def sizes(self):
        """The value of |R| under the optimal policy, and the size of the terms of each q."""
        probs = self.probs()
        sizes = eliminate(self._chain(probs), (probs * abs(self.R)).sum(1) + self.temperature)
        return sizes.astype(float), (abs(self.R) + self.P @ sizes).astype(float)

    def leads(self):
        """How far each action is behind the best."""
        q = self._q(self.optimal, self.gamma)
        return (q.max(1, keepdims=True) - q).astype(float)

    def finite(self, horizon, final, policy=None):
        """The values [T + 1, S] of a finite horizon: the best, or those of int [T, S]."""
        gamma = 1 if self.gamma == ALMOST_ONE else self.gamma
        rows = [np.where(self.live, digits(final), 0)]
        for t in reversed(range(horizon)):
            q = self._q(rows[0], gamma)
            rows.insert(0, self._choose(q)[0] if policy is None else q[range(len(q)), policy[t]])
        return np.array(rows)

    def distance(self, values, truth):
        """max|values - truth|, less this oracle's own error; equal infinities are 0 apart."""
        if np.asarray(values).dtype != object:
            if np.isnan(values).any():
                return np.inf
            values = digits(values)
        pairs = np.broadcast(values, truth)
        gap = max(abs(a - b) if a != b else 0 for a, b in pairs)
        return max(float(gap - Decimal("1e-22") * self.scale), 0.0)

    def error(self, values):
        """How far values are from the optimal ones."""
        return self.distance(values, self.optimal)

    def loss(self, policy):
        """How much less than the optimum a policy earns."""
        return self.distance(self.of(policy), self.optimal)


def long_run(chains):
    """The Cesaro limit of each matrix's powers."""
    limit = (chains + np.eye(chains.shape[-1])) / 2
    for _ in range(50):
        limit = limit @ limit
        limit /= limit.sum(-1, keepdims=True)
    return limit


def every_policy(P, R):
    """The chains [N, S, S] and rewards [N, S] of all deterministic policies."""
    policies = np.array(list(itertools.product(*(np.flatnonzero(r > -np.inf) for r in R))))
    states = np.arange(len(R))
    return P[states, policies], R[states, policies]


def has_balanced_loop(P, R):
    """Whether some policy can loop for ever among gains and costs that all but cancel."""
    chains, rewards = every_policy(P, R)
    limit = long_run(chains)
    recurrent = np.einsum("nss->ns", limit) > 1e-12
    gain, turnover = (np.einsum("nst,nt->ns", limit, x) for x in (rewards, abs(rewards)))
    return bool((recurrent & (turnover > 0) & (abs(gain) <= 1e-3 * turnover)).any())


def backup(P, R, v, gamma):
    """The action values, in NumPy."""
    return R + gamma * P @ v


def chain_of(P, R, policy):
    """The transitions and rewards of int [S] or float [S, A]."""
    probs = np.eye(R.shape[1])[policy] if np.ndim(policy) == 1 else np.asarray(policy, float)
    return np.einsum("sa,sat->st", probs, P), (probs * np.where(probs > 0, R, 0)).sum(1)


def policy_values(P, R, policy, gamma):
    """By one linear solve in float64."""
    chain, rewards = chain_of(P, R, policy)
    return np.linalg.solve(np.eye(len(R)) - gamma * chain, rewards)


def sparse_values(successors, p, R, policy, gamma):
    """A policy's values by sparse LU in float64. At gamma 1, the last state ends the episode."""
    states, K = np.arange(len(R)), p.shape[-1]
    weights = gamma * p[states, policy] * ((gamma < 1) | (states < len(R) - 1))[:, None]
    places = states.repeat(K), successors[states, policy].ravel()
    chain = scipy.sparse.csc_array((weights.ravel(), places), (len(R), len(R)))
    matrix = scipy.sparse.eye_array(len(R), format="csc") - chain
    factors, rewards = scipy.sparse.linalg.splu(matrix), R[states, policy]
    v = factors.solve(rewards)
    # One step of refinement, on differences, which keep their digits near gamma 1.
    rise = (p[states, policy] * (v[successors[states, policy]] - v[:, None])).sum(-1)
    return v + factors.solve(rewards - (1 - gamma) * v + gamma * rise)


def sparse_optimum(successors, p, R, gamma):
    """The optimal values, by Howard's policy iteration from the first action."""
    states, policy = np.arange(len(R)), np.zeros(len(R), int)
    while True:
        v = sparse_values(successors, p, R, policy, gamma)
        advantage = R + gamma * (p * (v[successors] - v[:, None, None])).sum(-1)
        is_better = advantage.max(1) > advantage[states, policy] + 1e-15 * abs(v).max()
        if not is_better.any():
            return v
        policy = np.where(is_better, advantage.argmax(1), policy)
