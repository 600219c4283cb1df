"""The numbers that turn a model into a Bellman operator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.inputs import number
from jaxdp.core.rounding import Horizon, roundoff
from jaxdp.core.status import Check, Status
from jaxdp.core.tree import Tree, static
from jaxdp.model.checked import Model
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.discount import Discount
from jaxdp.operators.expectation import Expectation
from jaxdp.operators.selection import selection


class Parameters(Tree):
    """gamma and the temperature.

    Attributes:
        delta: 1 - gamma, formed on the host in double precision, if gamma is known there.
        was_rounded: Whether gamma came in single precision, so may not be the one intended.
        is_one: Whether gamma is known to be 1 before anything runs.
    """

    gamma: Any
    delta: Any
    was_rounded: Any
    temperature: Any
    is_one: bool = static(default=False)
    horizon: Horizon = static(default=Horizon.LONG)

    @classmethod
    def of(cls, gamma: Any, temperature: Any) -> "Parameters":
        """From the user's numbers."""
        was_rounded = getattr(gamma, "dtype", None) in (np.float32, np.float16, jnp.bfloat16)
        gamma = number(gamma, "gamma")
        if temperature is not None:
            temperature = number(temperature, "temperature")
        if isinstance(gamma, float):
            return cls(gamma, 1 - gamma, was_rounded, temperature, gamma == 1)
        return cls(gamma, None, was_rounded, temperature)

    def may_be_one(self, model: Model) -> bool:
        """Whether to compile what gamma 1 needs. A traced gamma gets that with terminal states."""
        return self.is_one or (self.delta is None and model.terminal is not None)

    def with_horizon(self, model: Model, least: Horizon = Horizon.SHORT) -> "Parameters":
        """The same numbers, with what is known now of the horizon."""
        if self.delta is None:  # so near 1 that it is endless, a traced gamma is too uncertain
            return self.replace(horizon=Horizon.ENDLESS if self.may_be_one(model) else Horizon.LONG)
        return self.replace(horizon=max(Horizon.of(self.delta, model.rewards.dtype), least))

    def operator(self, model: Model, policy: Array | None = None) -> BellmanOperator:
        """The model's Bellman operator, in its precision. It selects by `policy`, if any."""
        dtype, gamma = model.rewards.dtype, jnp.asarray(self.gamma, float)
        delta = 1 - gamma if self.delta is None else self.delta
        gamma, delta, temperature = jax.tree.map(
            lambda x: lax.convert_element_type(x, dtype), (gamma, delta, self.temperature)
        )
        # Beside a float64 model, a float32 gamma is taken as it is.
        error = jnp.where(self.was_rounded & (delta > 0), dtype.type(roundoff(dtype) / 2), 0)
        discount = Discount(gamma, delta, error, self.horizon)
        select = selection(temperature, policy)
        R, reward_error = model.rewards_at(gamma)
        return BellmanOperator(model.P, R, discount, select, Expectation(), reward_error)

    def checks(self) -> list[Check]:
        """The rules for both numbers."""
        gamma, t = self.gamma, self.temperature
        delta = 1 - gamma if self.delta is None else self.delta
        rules = [
            Check(
                Status.BAD_GAMMA,
                jnp.logical_not((gamma >= 0) & (delta >= 0)),
                lambda: f"gamma must lie in [0, 1], not {gamma}",
            )
        ]
        if t is not None:
            rules.append(
                Check(
                    Status.BAD_TEMPERATURE,
                    jnp.logical_not((t > 0) & (t < np.inf)),
                    lambda: (
                        f"temperature must be positive and finite, not {t}; "
                        "None gives the hard maximum"
                    ),
                )
            )
        return rules
