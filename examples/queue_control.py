"""The least long-run cost of a queue, given by its rates, whose server has three speeds."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

SPEEDS, ROOM = ("slow", "medium", "fast"), 49
service, effort = np.array([2.0, 4.0, 8.0]), np.array([1.0, 4.0, 16.0])  # for each hour at work
present = np.arange(ROOM + 1)[:, None]
successors = np.broadcast_to((present[..., None] + [-1, 1]).clip(0, ROOM), (ROOM + 1, 3, 2))


def queue(arrival):
    rates = jnp.broadcast_to(jnp.stack([service, jnp.full(3, arrival)], -1), successors.shape)
    return jaxdp.from_rates(jaxdp.Sparse(successors, rates), -present - (present > 0) * effort)


arrivals = np.linspace(0.25, 7, 28)
solutions = jax.vmap(lambda arrival: jaxdp.solve_average(queue(arrival)))(arrivals).check()
for i in range(3, len(arrivals), 8):
    cost, bound = -solutions.gain[i], solutions.error_bound[i]
    print(f"{arrivals[i]:.0f} arrivals an hour cost {cost:6.3f} an hour, to within {bound:.0e}")
day = jaxdp.simulate(jax.random.key(0), queue(5.0), solutions.policy[19], 0, 120)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
left.plot(arrivals, -solutions.gain, ".-")
left.set(xlabel="arrivals an hour", ylabel="least cost an hour")
rates = [f"{arrival:g}" for arrival in arrivals]
jaxdp.plot.policy(solutions.policy[:, 1:11], range(1, 11), SPEEDS, labels=rates, ax=middle)
middle.set(xlabel="customers present", ylabel="arrivals an hour", title="The best speed")
right.step(day.times, day.states, where="post")
right.set(xlabel="hours", ylabel="customers present", title="At 5 arrivals an hour")
figure.savefig("queue_control.png")
