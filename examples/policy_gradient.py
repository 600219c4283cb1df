"""Exact policy gradient on the short corridor (Sutton and Barto, example 13.1).

The agent can't tell the three cells apart, and in the middle one left and right are swapped. So
its best policy is random: go right with probability 2 - sqrt(2).
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdp

following = np.array([[0, 1], [2, 0], [1, 3], [3, 3]])  # of each state, going left and right
corridor = jaxdp.MDP(np.eye(4)[following], -np.ones(4), terminal=[3])


@jax.jit
@jax.value_and_grad
def start_value(logit):
    right = jax.nn.sigmoid(logit)
    policy = jnp.tile(jnp.array([1 - right, right]), (4, 1))
    return jaxdp.evaluate(corridor, policy, 1.0).v[0]


logit, climb = np.float32(-3), []
for _ in range(80):
    value, gradient = start_value(logit)
    climb.append((jax.nn.sigmoid(logit), value))
    logit += 0.05 * np.clip(gradient, -4, 4)
right, value = climb[-1]
print(f"go right with probability {right:.4f}, for a value of {value:.3f}")

logits = np.linspace(-3.2, 3.2, 100, dtype=np.float32)
figure, ax = plt.subplots(layout="constrained")
ax.plot(jax.nn.sigmoid(logits), [start_value(x)[0] for x in logits], label="every policy")
ax.plot(*np.transpose(climb), "o", markersize=4, label="gradient ascent")
ax.set(xlabel="probability of going right", ylabel="value of the start")
ax.legend(frameon=False)
figure.savefig("policy_gradient.png")
