"""Estimate Rust's (1987) model of engine replacement by maximum likelihood, on a simulated panel.

The score and the Hessian are derivatives through the solver, at a discount of 0.9999.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

BUSES, MONTHS = 500, 240
NAMES = "replacement cost", "maintenance cost"
truth = np.array([10.0, 2.3])


def solved(costs):
    mdp = jaxdp.problems.bus_engine(replacement_cost=costs[0], maintenance_cost=costs[1])
    return mdp, jaxdp.solve(mdp, 0.9999, temperature=1.0)


mdp, manager = solved(truth)
keys = jax.random.split(jax.random.key(0), BUSES)
panel = jax.vmap(lambda key: jaxdp.simulate(key, mdp, manager.probs, 0, MONTHS))(keys)
counts = jnp.zeros((90, 2)).at[panel.states[:, :-1], panel.actions].add(1)


def score(costs):
    gradient = jax.jacfwd(lambda costs: (counts * solved(costs)[1].log_probs).sum())(costs)
    return gradient, gradient


hessian_and_score = jax.jit(jax.jacfwd(score, has_aux=True))
estimate = np.array([5.0, 1.0])
for _ in range(10):  # Newton's method
    hessian, gradient = hessian_and_score(estimate)
    estimate = estimate - np.linalg.solve(hessian, gradient)
errors = np.sqrt(np.diag(np.linalg.inv(-hessian)))
for name, value, error, true in zip(NAMES, estimate, errors, truth, strict=True):
    print(f"{name}: {value:.3f} (standard error {error:.3f}; true value {true})")

miles, seen = 5 * np.arange(90), counts.sum(1) >= 100
figure, ax = plt.subplots(layout="constrained")
ax.plot(miles[seen], (counts[:, 1] / counts.sum(1))[seen], ".", color="gray", label="the panel")
ax.plot(miles, manager.probs[:, 1], label="true model")
ax.plot(miles, solved(estimate)[1].probs[:, 1], "--", label="estimated model")
ax.set(xlabel="thousands of miles on the engine", ylabel="monthly chance of replacement")
ax.legend(frameon=False)
figure.savefig("bus_engine.png")
