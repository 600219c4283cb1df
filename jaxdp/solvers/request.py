"""A solver's arguments, checked and packed for `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.inputs import number
from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Check, Status
from jaxdp.core.tree import Tree, static
from jaxdp.equation.choice import as_probs
from jaxdp.equation.problem import Discount, Problem
from jaxdp.model.checked import Model
from jaxdp.model.mdp import MDP


def model_of(mdp: Any) -> Model:
    """The checked form of a user's MDP."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; build one: jaxdp.MDP(P, R)")
    return mdp.model()


def given(policy: Any) -> Any:
    """A policy that the caller must supply."""
    if policy is None:
        raise ValueError("policy must be an action or probabilities for each state, not None")
    return policy


class Scalars(Tree):
    """gamma and the temperature.

    Attributes:
        delta: 1 - gamma, formed on the host in double precision, if gamma is known there.
        was_rounded: Whether gamma came in single precision, so may not be the one intended.
    """

    gamma: Any
    delta: Any
    was_rounded: Any
    temperature: Any
    is_one: bool = static(default=False)

    @classmethod
    def of(cls, gamma: Any, temperature: Any) -> "Scalars":
        """From the user's numbers."""
        was_rounded = float(getattr(gamma, "dtype", None) in (np.float32, np.float16, jnp.bfloat16))
        gamma = number(gamma, "gamma")
        if temperature is not None:
            temperature = number(temperature, "temperature")
        if isinstance(gamma, float):
            return cls(gamma, 1 - gamma, was_rounded, temperature, gamma == 1)
        return cls(gamma, None, was_rounded, temperature)

    def may_be_one(self, model: Model) -> bool:
        """Whether to compile what gamma 1 needs. A traced gamma gets that with terminal states."""
        return self.is_one or (self.delta is None and model.terminal is not None)

    def problem(self, model: Model) -> Problem:
        """The model's Bellman equation, in the model's precision."""
        gamma = jnp.asarray(self.gamma, float)
        delta = lax.stop_gradient(1 - gamma) if self.delta is None else self.delta
        # Beside a float64 model, a float32 gamma is taken as it is.
        error = jnp.where(delta > 0, self.was_rounded * roundoff(model.rewards.dtype) / 2, 0)
        *discount, temperature = jax.tree.map(
            lambda x: lax.convert_element_type(x, model.rewards.dtype),
            (gamma, delta, error, self.temperature),
        )
        return Problem(model.P, model.R, Discount(*discount), temperature, model.reward_error)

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


def effective(policy: Array, model: Model) -> Array:
    """The policy, in the model's precision, and with the one action that terminal states have."""
    if policy.ndim == 2:
        policy = policy.astype(model.rewards.dtype)
    if model.terminal is None:
        return policy
    idle = jnp.argmax(model.R, axis=1).astype(jnp.int32)
    if policy.ndim == 1:
        return jnp.where(model.terminal, idle, policy)
    return jnp.where(model.terminal[:, None], as_probs(idle, policy), policy)
