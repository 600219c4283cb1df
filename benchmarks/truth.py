"""References, in float64. Each takes the problem, an answer to start from, and a tolerance."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from scipy.sparse import csgraph, linalg

from benchmarks import plain
from benchmarks.models import Dense, chain, followed, some_values

HORIZON, STEPS = 100, 100_000  # of a finite problem, and of a simulation


def _continued(solver, model, guess, **options):
    start = jnp.nan_to_num(guess, posinf=0, neginf=0)
    return plain.over_batch(partial(solver, **options), model)(plain.on_device(model), start)


def optimal(model, guess, tol, **options):
    solver = plain.policy_iteration if isinstance(model, Dense) else plain.value_iteration
    return _continued(solver, model, guess, tol=tol, **options)


def gradient(model, guess, tol, temperature=None):
    solver = partial(plain.value_and_gradient, tol=tol, temperature=temperature)
    return with_gradient(model, _continued(solver, model, guess[..., 0]))


def with_gradient(model, result):
    """Values and their gradient as one answer, scaled so that one tolerance suits both."""
    v, slopes = result
    scale = plain.TEMPERATURE * (1 - np.asarray(model.gamma))[..., None, None]
    return np.concatenate([np.asarray(v)[..., None], scale * np.asarray(slopes)], -1)


def q_values(model, guess, tol):
    return plain.q_values(plain.on_device(model), jnp.asarray(some_values(model)))


def backup(model, guess, tol):
    return q_values(model, guess, tol).max(-1)


def finite(model, guess, tol):
    def induct(model, last):
        def step(v, _):
            return (plain.q_values(model, v).max(-1),) * 2

        return jnp.vstack([lax.scan(step, last, length=HORIZON, reverse=True)[1], last])

    return _continued(induct, model, plain.zeros(model))


def gain(model, guess, tol):
    """By relative value iteration, with half steps in case a chain is periodic."""
    rows, bias = model.rows(), np.zeros(len(model.R))
    while True:
        change = (model.R + (rows @ bias).reshape(model.R.shape)).max(1) - bias
        if np.ptp(change) < tol:
            return change.mean()
        bias += (change - change[0]) / 2


def total(model, guess, tol):
    """At gamma 1, where whatever never ends costs without limit: policy iteration in SciPy."""
    rows, (S, A) = model.rows(), model.R.shape
    stays = rows[np.arange(S * A), np.arange(S).repeat(A)].reshape(S, A) > 1 - 1e-12
    ended, can_end, before = (stays & (model.R == 0)).all(1), np.ones(S, bool), None
    while not np.array_equal(can_end, before):
        safe = rows @ ~can_end == 0
        pairs, successors = rows[safe].nonzero()
        edges = successors, safe.nonzero()[0][pairs] // A
        back = scipy.sparse.csr_matrix((np.ones(len(pairs)), edges), shape=(S, S))
        steps = csgraph.dijkstra(back, indices=ended.nonzero()[0], min_only=True)
        can_end, before = np.isfinite(steps), can_end

    live = (can_end & ~ended).nonzero()[0]
    v, change = np.where(can_end & ~ended, np.nan_to_num(guess, neginf=0), 0), np.inf
    while change > tol:
        q = np.where(safe, model.R.ravel() + rows @ v, -np.inf).reshape(S, A)
        chosen = live * A + q[live].argmax(1)
        exact = linalg.spsolve(*value_equations(rows[chosen][:, live], model.R.ravel()[chosen], 1))
        change, v[live] = abs(exact - v[live]).max(), exact
    return np.where(can_end, v, -np.inf)


def policy_values(model, guess, tol):
    return optimal(followed(model), guess, tol)


def value_equations(P, rewards, gamma):
    identity = scipy.sparse.eye_array if scipy.sparse.issparse(P) else np.eye
    return identity(len(rewards)) - gamma * P, rewards


def visit_equations(P, rewards, gamma):
    """For the visits to each state, from a uniform start."""
    return value_equations(P.T, np.full(len(rewards), 1 / len(rewards)), gamma)


def visits(model, guess, tol):
    return _solved(*visit_equations(chain(model), model.R, model.gamma))


def stationary(model, guess, tol):
    P, S = chain(model), len(model.R)
    balance = linalg.LinearOperator((S, S), lambda x: x - P.T @ x + x.mean())
    return _solved(balance, np.full(S, 1 / S))


def mean_reward(model, guess, tol):
    return stationary(model, guess, tol) @ followed(model).R[:, 0]


def _solved(matrix, right):
    x, unfinished = linalg.gmres(matrix, right, rtol=1e-12, restart=200, maxiter=50)
    if unfinished:
        raise ArithmeticError("the reference did not converge")
    return x
