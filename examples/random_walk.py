"""Evaluate the random policy on the 4x4 gridworld, sweep by sweep (Sutton and Barto, figure 4.1).

Long before the values settle, acting greedily on them is already optimal.
"""

import matplotlib.pyplot as plt
import numpy as np

import jaxdp

MAP = """
    G...
    ....
    ....
    ...G
"""
mdp = jaxdp.problems.gridworld(MAP, step=-1, target=0)
random_policy = np.full((16, 4), 0.25)
solution = jaxdp.policy_evaluation(mdp, random_policy, 1.0, trace=11)

tables = {f"k = {k}": solution.trace.v[k] for k in (0, 1, 2, 3, 10)} | {"the limit": solution.v}
figure, axes = plt.subplots(2, 3, figsize=(9, 7), layout="constrained")
for ax, (title, v) in zip(axes.flat, tables.items(), strict=True):
    print(title, np.asarray(v).reshape(4, 4).round(1), sep="\n")
    q = jaxdp.q_values(mdp, v, 1.0)
    greedy_actions = q >= q.max(1, keepdims=True) - 1e-2
    jaxdp.plot.grid(MAP, v, greedy_actions, fmt=".1f", ax=ax).set_title(title, size=11)
figure.suptitle("The random policy's values after k sweeps, and the actions greedy for them")
figure.savefig("random_walk.png")
