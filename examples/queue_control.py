"""The least long-run cost of a queue whose server has three speeds, as the arrivals grow."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

SPEEDS = "slow", "medium", "fast"


def best_control(arrival):
    mdp = jaxdp.problems.queue(30, arrival=arrival, service=(0.2, 0.5, 0.8))
    return jaxdp.solve_average(mdp)


arrivals = np.linspace(0.05, 0.75, 29)
solutions = jax.vmap(best_control)(arrivals).check()
for i in range(0, len(arrivals), 7):
    cost, bound = -solutions.gain[i], solutions.error_bound[i]
    print(f"arrival rate {arrivals[i]:.3f}: cost {cost:6.3f} a step, to within {bound:.0e}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.plot(arrivals, -solutions.gain, ".-")
left.set(xlabel="chance of an arrival", ylabel="least cost per step")
colours = plt.get_cmap("GnBu", len(SPEEDS))
speeds = right.pcolormesh(
    arrivals, np.arange(11), solutions.policy[:, :11].T, cmap=colours, vmin=-0.5, vmax=2.5
)
figure.colorbar(speeds).set_ticks(range(len(SPEEDS)), labels=SPEEDS)
right.set(xlabel="chance of an arrival", ylabel="customers present", title="The best speed")
figure.savefig("queue_control.png")
