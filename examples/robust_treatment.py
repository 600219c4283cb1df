"""A treatment policy from a short log, which holds up better if it distrusts what it rarely saw.

The figures are made up. The middle dose is the best and the usual one, so the log says little of
the others, and by luck some of those look better than they are.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

LEVELS, GAMMA, STEPS, LOGS = 12, 0.9, 400, 300  # level 0 is healthy
usual = np.array([0.04, 0.08, 0.76, 0.08, 0.04])  # how often each dose was given
moves = np.array([[15, 40, 45], [25, 40, 35], [45, 35, 20], [40, 25, 35], [40, 10, 50]]) / 100
levels = np.arange(LEVELS)[:, None, None]
successors = np.broadcast_to((levels + np.arange(-1, 2)).clip(0, LEVELS - 1), (LEVELS, 5, 3))
R = -levels[:, 0] * np.ones(5)
patient = jaxdp.MDP(jaxdp.Sparse(successors, np.broadcast_to(moves, successors.shape)), R)

rng = np.random.default_rng(0)
counts = rng.multinomial(rng.poisson(STEPS / LEVELS * usual, (LOGS, LEVELS, 5)), moves)


def true_value(counts, caution):
    """What the policy that is planned from one log earns in truth."""
    seen = counts.sum(-1)
    estimate = jaxdp.MDP(jaxdp.Sparse(successors, counts + 0.01), R, normalize=True)
    doubt = jaxdp.risk.L1(caution / jnp.sqrt(seen + 0.03))
    policy = jaxdp.solve(estimate, GAMMA, risk=doubt).policy
    return jaxdp.evaluate(patient, policy, GAMMA).v.mean()


cautions = np.linspace(0, 3, 13)
values = jax.vmap(jax.vmap(true_value, (0, None)), (None, 0))(counts, cautions)
losses = np.asarray(jaxdp.solve(patient, GAMMA).v.mean() - values)
print(f"the nominal policy loses {losses[0].mean():.2f}, and the robust one {losses[8].mean():.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.fill_between(
    cautions, *np.percentile(losses, [10, 90], 1), alpha=0.25, label="80% of the logs"
)
left.plot(cautions, losses.mean(1), label="mean")
left.set(xlabel="radius times the root of the count", ylabel="loss beside the best policy", ylim=0)
right.hist([losses[0], losses[8]], 20, label=["nominal", f"robust, at {cautions[8]:g}"])
right.set(xlabel="loss beside the best policy", ylabel="logs")
for ax in left, right:
    ax.legend(frameon=False)
figure.savefig("robust_treatment.png")
