"""The safest way across a slippery lake, with all the time in the world and with a deadline."""

import matplotlib.pyplot as plt
import numpy as np

import jaxdp

LAKE = """
S...H...
......H.
.H..H...
........
..H.H..H
H......G
"""
DEADLINE = 20

lake = jaxdp.problems.gridworld(LAKE, slip=0.4)
cells = np.array(list("".join(LAKE.split())))
goal, holes = cells == "G", cells == "H"

patient = jaxdp.reach(lake, goal, avoid=holes)
hurried = jaxdp.reach(lake, goal, avoid=holes, horizon=DEADLINE, first_only=True)
print(f"the chance of crossing is {patient.v[0]:.4f}; within {DEADLINE} steps, {hurried.v[0]:.4f}")

figure, axes = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
titles = "no deadline", f"{DEADLINE} steps left"
for ax, solution, title in zip(axes, (patient, hurried), titles, strict=True):
    jaxdp.plot.grid(LAKE, solution.v, solution.policy, ax=ax).set_title(title)
figure.savefig("slippery_lake.png")
