"""Learn a gridworld's rewards from an expert's paths, by maximum causal entropy (Ziebart, 2010).

The loss is the log-likelihood of the expert's actions under the soft-optimal policy, and its
gradient passes through the solver.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import jaxdp

MAP = """
    .......
    .##.#T.
    ....#..
    .xxx...
    ....x#.
    .#.....
"""
GAMMA = 0.9
world = jaxdp.problems.gridworld(MAP, slip=0.1)
cells = jnp.array([[cell == "T", cell == "x"] for cell in "".join(MAP.split())])
true_reward = cells @ jnp.array([1.0, -2.0])


def behaviour(reward):
    """How an agent acts who gets `reward[s]` in state s."""
    return jaxdp.solve(world.replace(R=reward), GAMMA, temperature=0.5)


expert = behaviour(true_reward)
anywhere = ~world.terminal / (~world.terminal).sum()
keys = jax.random.split(jax.random.key(0), 2000)
paths = jax.vmap(lambda key: jaxdp.simulate(key, world, expert.probs, anywhere, 20))(keys)


def loss(reward):
    log_probs = behaviour(reward).log_probs[paths.states[:, :-1], paths.actions]
    return -log_probs.mean() + 1e-5 * (reward**2).sum()  # for cells seldom seen


optimizer = optax.adam(0.1)


@jax.jit
def update(reward, state):
    value, gradient = jax.value_and_grad(loss)(reward)
    change, state = optimizer.update(gradient, state)
    return optax.apply_updates(reward, change), state, value


reward = jnp.zeros(world.num_states)
state = optimizer.init(reward)
for step in range(201):
    reward, state, value = update(reward, state)
    if step % 50 == 0:
        print(f"step {step:3}: loss {value:.4f}")

reward -= jnp.median(reward[~world.terminal])  # behaviour says nothing about a constant
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.7), layout="constrained")
jaxdp.plot.grid(MAP, true_reward, expert.probs, fmt=".1f", ax=left)
jaxdp.plot.grid(MAP, reward, behaviour(reward).probs, fmt=".1f", ax=right)
left.set_title("True rewards, and the expert's policy")
right.set_title("Learned rewards, and their policy")
figure.savefig("inverse_rl.png")
