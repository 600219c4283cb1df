"""Small problems from textbooks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import poisson
from jax.typing import ArrayLike

from jaxdp.core.inputs import count
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.sparse import Sparse
from jaxdp.problems.parameters import (
    Numbers,
    must_fit,
    numpy_promotion,
    positive,
    probability,
    real,
)
from jaxdp.xla.arrays import contract


@numpy_promotion()
def gambler(goal: int = 100, *, win: ArrayLike = 0.4) -> MDP:
    """Sutton and Barto's gambler, whose value at gamma 1 is the chance of reaching `goal`.

    The state is the capital, and play ends at 0 or `goal`. The action is the stake, from 1 to
    what is held or needed, and it is won with probability `win`.
    """
    goal, win = count(goal, "goal", 2), probability(win, "win")
    must_fit(goal + 1, goal // 2 + 1, 2)
    capital, stake = np.ogrid[: goal + 1, : goal // 2 + 1]
    successors = np.stack([capital + stake, capital - stake], -1).clip(0, goal)
    p = np.broadcast_to([0, 1], successors.shape) + win * np.array([1, -1])
    allowed = (stake >= 1) & (stake <= np.minimum(capital, goal - capital))
    R, paid = win * (capital + stake == goal), OutcomeRewards.of(successors == goal)
    return MDP(Sparse(successors, p), R, mask=allowed, terminal=[0, goal], outcome_rewards=paid)


@numpy_promotion()
def forest(
    ages: int = 3,
    *,
    fire: ArrayLike = 0.1,
    wait_reward: ArrayLike = 4.0,
    cut_reward: ArrayLike = 2.0,
) -> MDP:
    """The MDP Toolbox's forest. The state is the stand's age; action 0 waits and action 1 cuts.

    Cutting, or a fire, makes the age 0. The oldest stand pays `wait_reward` or `cut_reward`;
    cutting a younger one pays 1, or nothing at age 0.
    """
    ages, fire = count(ages, "ages", 2), probability(fire, "fire")
    must_fit(ages, 2, 2)
    age, (waits, cuts) = np.arange(ages)[:, None], np.eye(2, dtype=int)
    older = np.minimum(age + 1, ages - 1) * waits
    successors = np.stack([older, np.zeros_like(older)], -1)
    p = np.broadcast_to([1, 0], successors.shape) + fire * np.array([-1, 1])
    ripe = real(wait_reward, "wait_reward") * waits + real(cut_reward, "cut_reward") * cuts
    R = (age == ages - 1) * ripe + ((age > 0) & (age < ages - 1)) * cuts
    return MDP(Sparse(successors, p), R)


@numpy_promotion()
def jacks_car_rental(
    cars: int = 20,
    max_move: int = 5,
    *,
    requests: Numbers = (3.0, 4.0),
    returns: Numbers = (3.0, 2.0),
    price: ArrayLike = 10.0,
    move_cost: ArrayLike = 2.0,
) -> MDP:
    """Sutton and Barto's two rental sites, each with room for `cars`.

    State `n1 * (cars + 1) + n2` has n1 and n2 cars in the evening. Action a moves `a - max_move`
    of them from the first site to the second. Next day come the requests, then the returns: both
    are Poisson, with these means at the two sites. Cars with no room are lost.
    """
    cars, max_move = count(cars, "cars", 1), count(max_move, "max_move", 0)
    requests, returns = positive(requests, "requests", 1), positive(returns, "returns", 1)
    if len(requests) != 2 or len(returns) != 2:
        raise ValueError("requests and returns must each be two means, one for each site")
    must_fit((cars + 1) ** 2, 2 * max_move + 1, (cars + 1) ** 2)
    first, second = np.divmod(np.arange((cars + 1) ** 2)[:, None], cars + 1)
    moved = np.arange(-max_move, max_move + 1)
    morning = np.stack([first - moved, second + moved])
    P, rented = _rental_day(cars, morning.clip(0, cars), requests, returns)
    R = real(price, "price") * rented - real(move_cost, "move_cost") * abs(moved)
    return MDP(P, R, mask=(morning >= 0).all(0))


@functools.partial(jax.jit, static_argnums=0)
def _rental_day(cars: int, morning: Array, requests: Array, returns: Array) -> tuple[Array, Array]:
    """The law of the evening's state, and the expected rentals, from the cars at both sites."""
    n = jnp.arange(cars + 1)

    def filling(mean: Array) -> Array:
        """The law of min(i + Poisson, cars), in row i."""
        p = poisson.pmf(n[:-1] - n[:, None], mean)
        p = jnp.column_stack([p, jnp.maximum(1 - p.sum(1), 0)])
        return p / p.sum(1, keepdims=True)

    def site(morning: Array, requests: Array, returns: Array) -> tuple[Array, Array]:
        left = filling(requests)[::-1, ::-1]  # requests fill the empty places
        rented = (left * (n[:, None] - n)).sum(1)
        return contract("ij,jk->ik", left, filling(returns))[morning], rented[morning]

    (first, second), rented = jax.vmap(site)(morning, requests, returns)
    return (first[..., None] * second[..., None, :]).reshape(*morning.shape[1:], -1), rented.sum(0)
