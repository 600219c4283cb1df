"""Solve thousands of models in one call, and then one model under many discounts."""

import time

import jax
import numpy as np

import jaxdp

rng = np.random.default_rng(0)


def random_models(batch, states, actions):
    P = rng.dirichlet(np.full(states, 0.1), (*batch, states, actions))
    return jaxdp.MDP(P, rng.random((*batch, states, actions)))


def report(title, solve, mdp, gamma):
    jax.block_until_ready(solve(mdp, gamma))  # the first call compiles
    start = time.perf_counter()
    solutions = jax.block_until_ready(solve(mdp, gamma))
    seconds = time.perf_counter() - start
    solutions.check()  # raises if any member failed
    print(
        f"{title}: {1000 * seconds:.0f} ms; values up to {solutions.v.max():.1f}, "
        f"worst error bound {solutions.error_bound.max():.1e}"
    )
    return solutions


models = random_models((4096,), states=32, actions=4)
over_models = jax.jit(jax.vmap(jaxdp.solve, (0, None)))
batch = report("4,096 models of 32 states", over_models, models, 0.99)

model = random_models((), states=500, actions=10)
gammas = 1 - np.geomspace(0.1, 0.001, 128)
over_discounts = jax.jit(jax.vmap(jaxdp.solve, (None, 0)))
sweep = report("128 discounts on 500 states", over_discounts, model, gammas)
