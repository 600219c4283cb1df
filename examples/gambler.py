"""The gambler's problem (Sutton and Barto, example 4.3): no discount, and many optimal policies."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

jax.config.update("jax_enable_x64", True)  # a tighter bound tells ties from near-ties

mdp = jaxdp.problems.gambler(goal=100, win=0.4)
solution = jaxdp.solve(mdp, 1.0)
optimal = np.asarray(solution.optimal_actions)
for capital in (25, 50, 64):
    stakes = np.flatnonzero(optimal[capital])
    print(f"with {capital}, win with probability {solution.v[capital]:.4f} by staking {stakes}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jaxdp.plot.values(solution.v[:-1], ax=left).set(xlabel="capital", ylabel="chance of reaching 100")
capitals, stakes = np.nonzero(optimal[1:-1])
right.plot(capitals + 1, stakes, ".")
right.set(xlabel="capital", ylabel="every optimal stake")
figure.savefig("gambler.png")
