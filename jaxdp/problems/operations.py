"""Stocks and queues."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc
from jax.typing import ArrayLike

from jaxdp.core.inputs import count
from jaxdp.model.function import from_function
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.sparse import Sparse
from jaxdp.problems.parameters import (
    Numbers,
    distribution,
    must_fit,
    numpy_promotion,
    positive,
    probability,
    real,
)


@numpy_promotion()
def inventory(
    capacity: int = 3,
    *,
    demand: Numbers = (0.25, 0.5, 0.25),
    price: ArrayLike = 8.0,
    fixed_cost: ArrayLike = 4.0,
    unit_cost: ArrayLike = 2.0,
    holding_cost: ArrayLike = 1.0,
) -> MDP:
    """One product with lost sales; the defaults are Puterman's example.

    The state is the stock and the action is the order, which arrives at once, up to `capacity`.
    An order costs `fixed_cost` and `unit_cost` a unit, and each unit then held costs
    `holding_cost`. Then d units are asked for with probability `demand[d]`, and sold at `price`.
    """
    capacity, demand = count(capacity, "capacity", 1), distribution(demand, "demand")
    must_fit(capacity + 1, capacity + 1, len(demand))
    units = np.arange(capacity + 1, dtype=np.int32)
    sold = np.minimum(units[:, None], np.arange(len(demand), dtype=np.int32))
    takings = real(price, "price") * sold - real(holding_cost, "holding_cost") * units[:, None]
    outlay = real(fixed_cost, "fixed_cost") * (units > 0) + real(unit_cost, "unit_cost") * units
    wanted = units[:, None] + units
    held = np.minimum(wanted, capacity)
    successors = (units[:, None] - sold)[held]
    P = Sparse(successors, jnp.broadcast_to(demand, successors.shape))
    R, paid = (takings * demand).sum(1)[held] - outlay, takings[held] - outlay[:, None]
    return MDP(P, R, mask=wanted <= capacity, outcome_rewards=OutcomeRewards.of(paid))


@numpy_promotion()
def perishable_inventory(
    useful_life: int = 2,
    lead_time: int = 1,
    max_order: int = 10,
    max_demand: int = 100,
    *,
    demand_mean: ArrayLike = 4.0,
    demand_cv: ArrayLike = 0.5,
    issue: Literal["fifo", "lifo"] = "lifo",
    order_cost: ArrayLike = 3.0,
    shortage_cost: ArrayLike = 5.0,
    waste_cost: ArrayLike = 7.0,
    holding_cost: ArrayLike = 1.0,
) -> MDP:
    """De Moor, Gijsbrechts and Boute's perishable product, as MDPax defines it; never tabulated.

    The state lists the `lead_time - 1` orders in transit and then the stock of each of
    `useful_life` ages, newest first, on `Grid((max_order + 1,) * (lead_time - 1 + useful_life))`.
    The action is the order. Demand is gamma, with this mean and coefficient of variation, rounded
    and capped at `max_demand`. It takes the oldest units first ("fifo") or the newest ("lifo").
    The costs are for each unit ordered, missed, expired, and kept for the next day.
    """
    in_transit = count(lead_time, "lead_time", 1) - 1
    length = in_transit + count(useful_life, "useful_life", 1)
    sizes, demands = count(max_order, "max_order", 1) + 1, count(max_demand, "max_demand", 1) + 1
    if issue not in ("fifo", "lifo"):
        raise ValueError(f"issue must be 'fifo' or 'lifo', not {issue!r}")
    order_cost, shortage_cost = real(order_cost, "order_cost"), real(shortage_cost, "shortage_cost")
    waste_cost, holding_cost = real(waste_cost, "waste_cost"), real(holding_cost, "holding_cost")
    mean, cv = positive(demand_mean, "demand_mean"), positive(demand_cv, "demand_cv")
    shelves = range(in_transit, length)

    def step(state: Array, order: Array, demand: Array) -> tuple[list[Array], Array]:
        units = [state[i] for i in range(length)]
        for i in reversed(shelves) if issue == "fifo" else shelves:
            sold = jnp.minimum(units[i], demand)
            units[i], demand = units[i] - sold, demand - sold
        *kept, expired = units
        cost = order_cost * order + shortage_cost * demand + waste_cost * expired
        return [order, *kept], -cost - holding_cost * sum(kept[in_transit:])

    events = np.arange(demands, dtype=np.int32)
    return from_function(step, (sizes,) * length, sizes, events, _rounded_gamma(events, mean, cv))


@jax.jit
def _rounded_gamma(values: Array, mean: Array, cv: Array) -> Array:
    """The probability of rounding to each of 0, 1, ..., with the tail given to the last."""
    beyond = gammaincc(1 / cv**2, (values[:-1] + 0.5) / (mean * cv**2))
    return jnp.maximum(-jnp.diff(beyond, prepend=1.0, append=0.0), 0)


@numpy_promotion()
def queue(
    capacity: int = 30,
    *,
    arrival: ArrayLike = 0.4,
    service: Numbers = (0.2, 0.5, 0.8),
    service_cost: Numbers = (0.0, 4.0, 12.0),
    holding_cost: ArrayLike = 1.0,
    rejection_cost: ArrayLike = 50.0,
) -> MDP:
    """One server, whose speed is the action. The state is the number of customers present.

    In each step a customer leaves with probability `service[a]`, and independently one comes with
    probability `arrival`. The step costs `service_cost[a]`, `holding_cost` for each customer
    present, and `rejection_cost` for one who finds no room.
    """
    capacity, arrival = count(capacity, "capacity", 1), probability(arrival, "arrival")
    service, effort = probability(service, "service", 1), real(service_cost, "service_cost", 1)
    if len(service) != len(effort):
        raise ValueError(
            f"service_cost needs {len(service)} entries like service, not {len(effort)}"
        )
    must_fit(capacity + 1, len(service), 3)
    present = np.arange(capacity + 1)[:, None]
    leaves = (present > 0) * service
    down, up = leaves * (1 - arrival), (1 - leaves) * arrival
    p = jnp.stack([down, leaves * arrival + (1 - leaves) * (1 - arrival), up], -1)
    successors = np.broadcast_to((present[..., None] + np.arange(-1, 2)).clip(0, capacity), p.shape)
    cost = effort + real(holding_cost, "holding_cost") * present
    rejection = real(rejection_cost, "rejection_cost") * (present == capacity)
    paid = OutcomeRewards.of(-cost[..., None] - rejection[..., None] * np.array([0, 0, 1]))
    return MDP(Sparse(successors, p), -cost - rejection * up, outcome_rewards=paid)
