"""References, in float64. Each takes the problem, an answer to start from, and a tolerance."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks import plain
from benchmarks.models import Dense


def _continued(solver, model, guess, **options):
    start = jnp.nan_to_num(guess, posinf=0, neginf=0)
    return plain.over_batch(partial(solver, **options), model)(plain.on_device(model), start)


def optimal(model, guess, tol):
    solver = plain.policy_iteration if isinstance(model, Dense) else plain.value_iteration
    return _continued(solver, model, guess, tol=tol)


def gradient(model, guess, tol, temperature=None):
    solver = partial(plain.value_and_gradient, tol=tol, temperature=temperature)
    return with_gradient(model, _continued(solver, model, guess[..., 0]))


def with_gradient(model, result):
    """Values and their gradient as one answer, scaled so that one tolerance suits both."""
    v, slopes = result
    scale = plain.TEMPERATURE * (1 - np.asarray(model.gamma))[..., None, None]
    return np.concatenate([np.asarray(v)[..., None], scale * np.asarray(slopes)], -1)
