"""The interest rate of an Aiyagari (1994) economy, by Newton's method through the solver.

Households save against two independent risks. Their assets, averaged over the stationary
distribution, are the supply of capital. A small temperature makes their choice smooth in prices,
and a lottery lets their savings fall between the points of the grid.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

BETA, CAPITAL_SHARE, DEPRECIATION = 0.96, 0.33, 0.05
assets = 60 * np.linspace(0, 1, 100) ** 2
shares = np.geomspace(0.02, 1, 60)  # of the cash, that may be consumed
job, skill = np.array([[0.5, 0.5], [0.05, 0.95]]), np.array([[0.95, 0.05], [0.05, 0.95]])
hours = np.outer([0.2, 1.0], [0.6, 1.4]).ravel()
labour = np.outer([1 / 11, 10 / 11], [0.5, 0.5]).ravel() @ hours


def capital_per_worker(interest):
    return (CAPITAL_SHARE / (interest + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))


def households(interest):
    wage = (1 - CAPITAL_SHARE) * capital_per_worker(interest) ** CAPITAL_SHARE
    cash = ((1 + interest) * assets[:, None] + wage * hours).reshape(-1, 1)
    P = jaxdp.Exogenous((job, skill), *jaxdp.lottery(assets, cash * (1 - shares)))
    mdp = jaxdp.MDP(P, jnp.log(cash * shares))
    probs = jaxdp.solve(mdp, BETA, temperature=0.002).probs
    return jaxdp.stationary(mdp, probs).reshape(len(assets), -1).sum(1)


def excess_supply(interest):
    """In logarithms, in which it is nearer to a straight line."""
    wealth = households(interest)
    return jnp.log(wealth @ assets / (labour * capital_per_worker(interest))), wealth


excess_and_slope = jax.jit(jax.value_and_grad(excess_supply, has_aux=True))
rate, steps = 0.03, []
for _ in range(6):
    (excess, wealth), slope = excess_and_slope(rate)
    steps.append((rate, float(excess)))
    print(f"interest rate {rate:.4%}: excess supply {excess:+.1e}")
    rate = min(rate - float(excess / slope), (rate + 1 / BETA - 1) / 2)  # beyond that, no limit

rates = np.linspace(0.028, 0.04, 13).tolist()
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
left.plot(100 * np.array(rates), [excess_and_slope(r)[0][0] for r in rates], label="every rate")
left.plot(*(np.array(steps) * [100, 1]).T, "o", label="Newton's steps")
left.axhline(0, color="gray", linestyle=":")
left.set(xlabel="interest rate (%)", ylabel="log of supply over demand")
left.legend(frameon=False)
right.plot(assets, wealth.cumsum())
right.set(xlabel="assets", ylabel="share of households with less", xlim=(0, 25))
right.set_title(f"Wealth at {rate:.2%}")
figure.savefig("aiyagari.png")
