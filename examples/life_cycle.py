"""Saving for old age, with a risky wage, a pension and a chance of dying each year.

One description by age serves the solver, the exact distribution of the cohort and its simulation.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

ages, RETIRES = np.arange(25, 100), 65
assets, shares = 40 * np.linspace(0, 1, 150) ** 2, np.linspace(0.02, 1, 80)  # consumed, of the cash
luck = np.array([0.6, 1.0, 1.4])
shock = np.array([[0.9, 0.1, 0], [0.05, 0.9, 0.05], [0, 0.1, 0.9]])

wage = 1 + 0.04 * (ages - 25) - 0.0008 * (ages - 25) ** 2
income = np.where(ages[:, None] < RETIRES, wage[:, None] * luck, 0.5)  # [age, luck]
survival = np.exp(-5e-4 * np.exp(0.085 * (ages - 25)))  # Gompertz's law
cash = (1.03 * assets[:, None] + income[:, None]).reshape(len(ages), -1, 1)  # [age, state, 1]

choices, weights = jaxdp.lottery(assets, cash * (1 - shares))
by_age = {"rewards": -1 / (cash * shares), "transitions": jaxdp.Exogenous(shock, choices, weights)}
mdp = jaxdp.MDP(jaxdp.Exogenous(shock, choices[0], weights[0]), by_age["rewards"][0])
T, start, gamma = len(ages), 1, 0.97 * survival

solution = jaxdp.backward_induction(mdp, T, gamma, **by_age)
alive = jaxdp.occupancy(mdp, solution.policy, survival, start, horizon=T, per_step=True, **by_age)
keys = jax.random.split(jax.random.key(0), 2000)
cohort = jax.vmap(lambda key: jaxdp.simulate(key, mdp, solution.policy, start, T, **by_age))(keys)

wealth = assets[cohort.states[:, :-1] // len(luck)]  # of those who live so long
mean_wealth = alive.sum(2) @ assets.repeat(len(luck)) / alive.sum((1, 2))
consumption = -1 / cohort.rewards
print(
    f"life expectancy at 25: {25 + alive.sum():.1f}; wealth peaks at {ages[mean_wealth.argmax()]}"
)
print(f"lifetime utility {solution.v[0, start]:.2f}; simulated, {cohort.total(gamma).mean():.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.fill_between(ages, *np.percentile(wealth, [10, 90], 0), alpha=0.25, label="80% of the cohort")
left.plot(ages, mean_wealth, label="exact mean")
left.plot(ages[::3], wealth.mean(0)[::3], ".", label="simulated mean")
left.set(xlabel="age", ylabel="wealth")
right.plot(ages, income[:, 1], label="usual income")
right.plot(ages, consumption.mean(0), label="mean consumption")
right.plot(ages, alive.sum((1, 2)), ":", color="gray", label="share still alive")
right.set(xlabel="age", ylim=0)
for ax in left, right:
    ax.legend(frameon=False)
figure.savefig("life_cycle.png")
