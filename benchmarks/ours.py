"""jaxdp's side: public calls, with no option but the tolerance."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxdp
from benchmarks import truth
from benchmarks.harness import Job, blocking
from benchmarks.models import batch_axes


def job(function, model, read, transform=lambda function: function):
    """`function(mdp, gamma)`: a batch under `jit` and `vmap`, or split if there are devices."""
    if (axes := batch_axes(model)) and jax.device_count() > 1:
        function = jaxdp.split_batch(function, axes)
    elif axes:
        function, transform = jax.vmap(function, axes), jax.jit
    gamma = jnp.asarray(model.gamma) if jnp.ndim(model.gamma) else float(model.gamma)
    return Job(blocking(transform(function), jax.block_until_ready(model.mdp()), gamma), read)


def solve(model, tol, solver=jaxdp.solve, **options):
    return job(partial(solver, tol=tol), model, lambda solution: solution.check().v, **options)


def gradient(model, tol, temperature=None):
    """The values, and the gradient of their mean in R."""

    def differentiate(mdp, gamma):
        def mean_value(R):
            v = jaxdp.solve(mdp.replace(R=R), gamma, temperature=temperature, tol=tol).v
            return v.mean(), v

        return jax.grad(mean_value, has_aux=True)(mdp.R)[::-1]

    return job(differentiate, model, partial(truth.with_gradient, model), jax.jit)
