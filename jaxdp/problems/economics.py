"""Households and firms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import count
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.mdp import MDP
from jaxdp.model.sparse import Sparse
from jaxdp.problems.parameters import Numbers, distribution, must_fit, numpy_promotion, real


@numpy_promotion()
def savings(
    assets: Numbers,
    *,
    income: Numbers = (0.1, 1.0),
    shock: Numbers = ((0.9, 0.1), (0.1, 0.9)),
    interest: ArrayLike = 0.01,
    wage: ArrayLike = 1.0,
    risk_aversion: ArrayLike = 1.0,
) -> MDP:
    """A household that saves against a risky income, as in Aiyagari's economy.

    State `i * Z + z` holds `assets[i]` and earns `wage * income[z]`, and z follows `shock[z, z']`.
    Action a keeps `assets[a]`, and consumes the rest, c, which must be positive. The reward is
    `(c ** (1 - risk_aversion) - 1) / (1 - risk_aversion)`, which is log c at 1.
    """
    assets, income = real(assets, "assets", 1), real(income, "income", 1)
    shock, Z = distribution(shock, "shock", 2), len(income)
    if shock.shape != (Z, Z):
        raise ValueError(f"shock must have shape {(Z, Z)} to match income, not {shock.shape}")
    must_fit(len(assets) * Z, len(assets))
    cash = (1 + real(interest, "interest")) * assets[:, None] + real(wage, "wage") * income
    if isinstance(cash, np.ndarray) and cash.min() <= assets.min():
        i, z = np.unravel_index(cash.argmin(), cash.shape)
        raise ValueError(
            f"assets[{i}] and income[{z}] leave nothing to consume, whatever is kept; "
            "raise the lowest income, or allow less debt"
        )
    R = _utility(cash.ravel(), assets, real(risk_aversion, "risk_aversion"))
    return MDP(Exogenous(shock), R)


@jax.jit
def _utility(cash: Array, kept: Array, risk_aversion: Array) -> Array:
    consumed = cash[:, None] - kept
    log = jnp.log(jnp.where(consumed <= 0, 1, consumed))
    x = (1 - risk_aversion) * log
    # expm1(x) / x, by its series near 0, so that log utility has the right derivatives.
    near = abs(x) < 1e-3
    ratio = jnp.where(near, 1 + x / 2 + x**2 / 6 + x**3 / 24, jnp.expm1(x) / jnp.where(near, 1, x))
    return jnp.where(consumed <= 0, -jnp.inf, log * ratio)


@numpy_promotion()
def bus_engine(
    bins: int = 90,
    *,
    replacement_cost: ArrayLike = 10.075,
    maintenance_cost: ArrayLike = 2.293,
    mileage: Numbers = (0.3919, 0.5953, 0.0128),
) -> MDP:
    """Rust's engine replacement; solve it with `temperature=1`. The defaults fit his group 4.

    The state is the mileage bin s. Action 0 keeps the engine, at `0.001 * maintenance_cost * s`.
    Action 1 replaces it, at `replacement_cost`, and goes on from bin 0. The bus then moves up j
    bins with probability `mileage[j]`, stopping at the last.
    """
    bins, mileage = count(bins, "bins", 1), distribution(mileage, "mileage")
    must_fit(bins, 2, len(mileage))
    keeps, replaces = np.eye(2, dtype=int)
    worn = np.arange(bins)[:, None] * keeps
    successors = np.minimum(worn[..., None] + np.arange(len(mileage)), bins - 1)
    cost = 0.001 * real(maintenance_cost, "maintenance_cost") * worn
    cost += real(replacement_cost, "replacement_cost") * replaces
    return MDP(Sparse(successors, np.ones(successors.shape) * mileage), -cost)
