"""Order a product that keeps for three days, with the model given as a step function.

No transition table is built. `jaxdp.problems.perishable_inventory` is the general version.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats

import jaxdp

SIZES = 11  # an order is 0 to 10 units


def step(stock, order, demand):
    """One day. `stock` counts the units by age, newest first; the oldest are sold first."""
    older = stock.sum() - jnp.cumsum(stock)
    left = stock - jnp.clip(demand - older, 0, stock)
    missed = jnp.maximum(demand - stock.sum(), 0)
    cost = 3 * order + 5 * missed + 7 * left[-1] + 1 * left[:-1].sum()
    return jnp.append(order, left[:-1]), -cost


demands = np.arange(31)
below = scipy.stats.gamma(4).cdf(demands[:-1] + 0.5)
chances = np.diff(below, prepend=0, append=1)
mdp = jaxdp.from_function(step, (SIZES, SIZES, SIZES), SIZES, demands, chances)

solution = jaxdp.solve(mdp, 0.99)
orders = solution.policy.reshape(SIZES, SIZES, SIZES)
print(mdp)
print(f"with empty shelves, order {orders[0, 0, 0]}; the expected cost is {-solution.v[0]:.1f}")

figure, axes = plt.subplots(1, 3, figsize=(10, 4), layout="constrained", sharey=True)
for ax, oldest in zip(axes, (0, 3, 6), strict=True):
    ax.imshow(orders[:8, :8, oldest], origin="lower", cmap="GnBu", vmax=orders.max() + 2)
    for (new, old), order in np.ndenumerate(orders[:8, :8, oldest]):
        ax.text(old, new, order, ha="center", va="center")
    ax.set(xlabel="units a day old", title=f"{oldest} units on their last day")
axes[0].set_ylabel("new units")
figure.suptitle("The best order", weight="bold")
figure.savefig("perishable_inventory.png")
