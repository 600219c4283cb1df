"""Value, truncated and policy iteration, on the 5x5 grid of Zhao's book on reinforcement learning.

They differ only in how many sweeps evaluate a policy before it is improved.
"""

import matplotlib.pyplot as plt

import jaxdp

MAP = """
    .....
    .xx..
    ..x..
    .xTx.
    .x...
"""
GAMMA = 0.9
mdp = jaxdp.problems.gridworld(MAP, penalty=-10, bump=-1, stay=True)

options = {"tol": 1e-3, "trace": 100}
runs = {
    "value iteration": jaxdp.value_iteration(mdp, GAMMA, **options),
    "truncated, 2 sweeps": jaxdp.truncated_policy_iteration(mdp, GAMMA, sweeps=2, **options),
    "truncated, 4 sweeps": jaxdp.truncated_policy_iteration(mdp, GAMMA, sweeps=4, **options),
    "policy iteration": jaxdp.policy_iteration(mdp, GAMMA, **options),
}
for name, run in runs.items():
    print(f"{name:20} {run.iterations:3} iterations, error at most {run.error_bound:.0e}")

best = runs["policy iteration"]
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
jaxdp.plot.grid(MAP, best, fmt=".1f", ax=left).set_title("Optimal values and actions")
jaxdp.plot.convergence(runs, best.v, ax=right).set(title="Convergence", ylim=(1e-3, 20))
figure.savefig("three_methods.png")
