"""Ready-made problems. Each returns an `MDP`, and costs are negative rewards.

Real parameters may be traced by `jit`, `vmap` and `grad`; sizes may not. A parameter outside its
range raises `ValueError`, or if it is traced, fails that member's solve.
"""

from jaxdp.problems.economics import bus_engine, savings
from jaxdp.problems.grids import gridworld
from jaxdp.problems.operations import inventory, perishable_inventory, queue
from jaxdp.problems.synthetic import garnet
from jaxdp.problems.textbook import forest, gambler, jacks_car_rental

__all__ = [
    "bus_engine",
    "forest",
    "gambler",
    "garnet",
    "gridworld",
    "inventory",
    "jacks_car_rental",
    "perishable_inventory",
    "queue",
    "savings",
]
