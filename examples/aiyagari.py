"""The supply of capital in an Aiyagari (1994) economy, at many interest rates in one call.

Households save against the risk of low income. Their assets, averaged over the stationary
distribution, are the supply; the equilibrium is where that meets the firms' demand.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

BETA, CAPITAL_SHARE, DEPRECIATION = 0.96, 0.33, 0.05
assets = np.linspace(0, 30, 300)
income = np.array([0.1, 1.0])
shock = np.array([[0.9, 0.1], [0.1, 0.9]])
labour = income.mean()  # the shock spends half its time in each state


def capital_per_worker(interest):
    return (CAPITAL_SHARE / (interest + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))


def households(interest):
    wage = (1 - CAPITAL_SHARE) * capital_per_worker(interest) ** CAPITAL_SHARE
    mdp = jaxdp.problems.savings(assets, income=income, shock=shock, interest=interest, wage=wage)
    solution = jaxdp.solve(mdp, BETA)
    shares = jaxdp.stationary(mdp, solution.policy, start=0).reshape(len(assets), len(income))
    return solution, shares.sum(1) @ assets


rates = np.linspace(0.005, 0.038, 16)
solutions, supply = jax.jit(jax.vmap(households))(rates)
solutions.check()
demand = labour * capital_per_worker(rates)
rate = np.interp(0, supply - demand, rates)
capital = labour * capital_per_worker(rate)
print(f"equilibrium: interest rate {rate:.2%}, capital {capital:.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
left.plot(supply, 100 * rates, ".-", label="households' supply")
left.plot(demand, 100 * rates, label="firms' demand")
left.plot(capital, 100 * rate, "ko", label="equilibrium")
left.set(xlabel="capital", ylabel="interest rate (%)", title="The market for capital")
left.legend(frameon=False)
nearest = abs(rates - rate).argmin()
labels = ["low income", "high income"]
jaxdp.plot.policy(solutions.policy[nearest], assets, assets, labels=labels, ax=right)
right.axline((0, 0), slope=1, color="gray", linestyle=":")
right.set(xlabel="assets", ylabel="next year's assets", xlim=(0, 10), ylim=(0, 10))
right.set_title(f"Saving at {rates[nearest]:.1%}")
figure.savefig("aiyagari.png")
