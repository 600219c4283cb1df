"""How much sooner one can cross a slippery lake for each bit of danger, from one `vmap`."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

MAP = ["........", "..H..H..", "S......G", "..H..H..", "...HH..."]
lake = jaxdp.problems.gridworld(MAP, slip=0.1, step=-1, target=0, penalty=-20)
is_hole = np.array([cell == "H" for cell in "".join(MAP)], float)
danger = jaxdp.q_values(lake.replace(R=0 * is_hole, terminal_value=is_hole), 0 * is_hole, 1.0)


def best_within(budget):
    return jaxdp.solve_constrained(lake, 1.0, danger, budget, lake.start)


budgets = np.linspace(0.005, 0.24, 48)
best = jax.vmap(best_within)(budgets)
for i in range(0, len(budgets), 8):
    outcome = jaxdp.Status(int(best.status[i])).name.lower()
    print(f"a chance of {budgets[i]:.3f}: {outcome}, value {best.value[i]:.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(budgets, best.value, ".-", label="the frontier")
near = np.array([-0.02, 0.02])
for i in 10, 28:
    (slope,) = left.plot(budgets[i] + near, best.value[i] + best.multipliers[i] * near, "k:")
slope.set_label("slopes, from the multipliers")
left.set(xlabel="greatest chance of falling in", ylabel="value")
left.legend(frameon=False)
jaxdp.plot.grid(MAP, policy=best.probs[28], ax=right)
right.set_title(f"The policy for a chance of {budgets[28]:.3f}")
figure.savefig("frontier.png")
