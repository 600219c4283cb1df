"""Stock a shop for a season of twelve weeks, by backward induction.

With a fixed cost per order, each week has an (s, S) rule: if the stock is s or less, order up to
S. Orders shrink as the season ends, because what is left over is worth nothing.
"""

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats

import jaxdp

WEEKS = 12
demand = scipy.stats.binom(20, 0.3).pmf(np.arange(21))
mdp = jaxdp.problems.inventory(30, demand=demand, fixed_cost=15, holding_cost=0.5)
solution = jaxdp.backward_induction(mdp, WEEKS)

reorder_at = (solution.policy > 0).sum(1) - 1
order_up_to = solution.policy[:, 0]
for week in range(WEEKS):
    print(f"week {week + 1:2}: with {reorder_at[week]} or fewer, order up to {order_up_to[week]}")
print(f"from an empty shop, the season earns {solution.v[0, 0]:.2f}")

shown = np.array([0, 9, 10, 11])
labels = [f"week {week + 1}" for week in shown]
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jaxdp.plot.values(solution.v[shown], labels=labels, ax=left)
jaxdp.plot.policy(solution.policy[shown, :13], labels=labels, ax=right)
left.set(xlabel="stock", ylabel="profit for the rest of the season")
right.set(xlabel="stock", ylabel="order")
figure.savefig("inventory.png")
