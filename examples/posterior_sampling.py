"""Learning to swim up a river by posterior sampling (Osband, Russo and Van Roy, 2013).

Before each episode the agent draws a model from its posterior, and solves that. A whole run is one
`scan`, and many runs are one `vmap`. An agent that solves its mean model never leaves the bank.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

S, STEPS, EPISODES, RUNS = 6, 20, 150, 32
back, here, ahead = (np.eye(S)[(np.arange(S) + move).clip(0, S - 1)] for move in (-1, 0, 1))
R = np.zeros((S, 2))
R[0, 0], R[-1, 1] = 0.05, 1.0  # for resting at the bank, and for swimming at the far end
river = jaxdp.MDP(np.stack([back, 0.05 * back + 0.6 * here + 0.35 * ahead], 1), R)
best = jaxdp.backward_induction(river, STEPS).v[0, 0]


def run(key, samples):
    """The regret of each episode. The rewards are known, and the transitions aren't."""

    def episode(counts, key):
        for_model, for_path = jax.random.split(key)
        P = jnp.where(samples, jax.random.gamma(for_model, counts), counts)
        policy = jaxdp.backward_induction(jaxdp.MDP(P, R, normalize=True), STEPS).policy
        path = jaxdp.simulate(for_path, river, policy, 0, STEPS)
        regret = best - jaxdp.backward_induction(river, STEPS, policy=policy).v[0, 0]
        return counts.at[path.states[:-1], path.actions, path.states[1:]].add(1), regret

    return jax.lax.scan(episode, jnp.full((S, 2, S), 1 / S), jax.random.split(key, EPISODES))[1]


runs = jax.jit(jax.vmap(run, (0, None)))
keys = jax.random.split(jax.random.key(0), RUNS)
regrets = {"posterior sampling": runs(keys, True), "the posterior mean": runs(keys, False)}

figure, ax = plt.subplots(layout="constrained")
for name, regret in regrets.items():
    print(f"{name}: a regret of {regret[:, -10:].mean():.3f} an episode at the end, of {best:.3f}")
    ax.plot(regret.cumsum(1).mean(0), label=name)
    ax.fill_between(range(EPISODES), *np.percentile(regret.cumsum(1), [10, 90], 0), alpha=0.2)
ax.set(xlabel="episode", ylabel="total regret", title=f"The mean of {RUNS} runs, and 80% of them")
ax.legend(frameon=False)
figure.savefig("posterior_sampling.png")
