"""The numbers that turn a model into a Bellman operator."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.inputs import as_floats, number
from jaxdp.core.rounding import Horizon, roundoff
from jaxdp.core.status import Check, Status
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.model.checked import Model
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.discount import Discount
from jaxdp.operators.expectation import Expectation
from jaxdp.operators.policy import as_probs
from jaxdp.operators.risk_setup import Risk
from jaxdp.operators.selection import selection
from jaxdp.operators.timed_steps import (
    endless_checks,
    step_discounts,
    step_durations,
    with_step_rewards,
)
from jaxdp.xla.reductions import anywhere


class Parameters(Tree):
    """gamma, the temperature and the measure of risk.

    Attributes:
        gamma: A number; or over a finite horizon, one for each step.
        delta: 1 - gamma, formed on the host in double precision, if gamma is known there.
        was_rounded: Whether gamma came in single precision, so may not be the one intended.
        is_one: Whether gamma is known to be 1 before anything runs.
        is_average: Whether the model's durations count, in place of any discount.
        may_be_one, may_grow: Whether to compile what a step with no discount needs, and one with a
            discount above 1.
        is_rough: Whether a table of discounts may do without the last digits of 1 - gamma.
    """

    gamma: Any
    delta: Any
    was_rounded: Any
    temperature: Any
    risk: Risk | None = None
    is_one: bool = static(default=False)
    is_average: bool = static(default=False)
    horizon: Horizon = static(default=Horizon.LONG)
    may_be_one: bool = static(default=False)
    may_grow: bool = static(default=False)
    is_rough: bool = static(default=False)

    @classmethod
    def of(cls, gamma: Any, temperature: Any, steps: int | None = None) -> Self:
        """From the user's numbers. Given a horizon's `steps`, there may be a gamma for each."""
        was_rounded = getattr(gamma, "dtype", None) in (np.float32, np.float16, jnp.bfloat16)
        if temperature is not None:
            temperature = number(temperature, "temperature")
        if isinstance(gamma, list | tuple) or np.ndim(gamma):
            gamma = _by_step(gamma, steps)
            return cls(gamma, 1 - gamma if is_concrete(gamma) else None, was_rounded, temperature)
        gamma = number(gamma, "gamma")
        if isinstance(gamma, float):
            return cls(gamma, 1 - gamma, was_rounded, temperature, is_one=gamma == 1)
        return cls(gamma, None, was_rounded, temperature)

    @property
    def is_by_step(self) -> bool:
        """Whether gamma has an axis of time."""
        return np.ndim(self.gamma) > 0

    def at(self, t: Array) -> Self:
        """The numbers of step t."""
        if not self.is_by_step:
            return self
        gamma, delta = jax.tree.map(lambda x: x[t], (self.gamma, self.delta))
        return self.replace(gamma=gamma, delta=delta)

    def with_horizon(self, model: Model, least: Horizon = Horizon.SHORT) -> Self:
        """The same numbers, with what is known now of an infinite horizon."""
        # A traced gamma may be 1 if the model has terminal states. So near 1 that the horizon is
        # endless, it is too uncertain.
        may_be_one = self.is_one or (self.delta is None and model.terminal is not None)
        leak, timing = self.delta, model.timing
        if timing and self._varies(model):
            leak, has_none = self._leaks(model)
            if leak is None and timing.is_tame:
                may_be_one &= not timing.always_discounts
                return self.replace(horizon=Horizon.ENDLESS, may_be_one=may_be_one)
            if leak is None:
                return self.replace(horizon=Horizon.ENDLESS, may_be_one=True, may_grow=True)
            if leak < 0:
                return self.replace(horizon=Horizon.LONG, may_be_one=has_none, may_grow=True)
        elif leak is None:
            horizon = Horizon.ENDLESS if may_be_one else Horizon.LONG
            return self.replace(horizon=horizon, may_be_one=may_be_one)
        horizon = max(Horizon.of(leak, model.rewards.dtype), least)
        return self.replace(horizon=horizon, may_be_one=leak == 0)

    def _varies(self, model: Model) -> bool:
        """Whether the discount may differ between pairs."""
        timing = model.timing
        if timing is None or self.is_average:
            return False
        return not self.is_one or timing.discount is not None or timing.lump is not None

    def _leaks(self, model: Model) -> tuple[float | None, bool]:
        """The least 1 - discount of any pair, or a bound on it, or None; and whether one is 0."""
        if self.delta is None or not is_concrete(model.timing, model.terminal):
            return None, True
        assert model.timing is not None
        leak = 1 - model.timing.most_discount(self.gamma)
        if Horizon.of(leak, model.rewards.dtype) is Horizon.SHORT:
            return leak, False
        is_exact = is_concrete(model.rewards) and not model.dead_ends
        any_action = np.broadcast_to(np.ones((), model.rewards.dtype), model.rewards.shape)
        bare = model.replace(stored=None, order=None, status=None, has_nan=None, payoff=None)
        bare = bare.replace(rewards=model.rewards if is_exact else any_action)
        with jax.core.eval_context():  # now, even inside a caller's jit
            bare = bare.replace(reward_error=None, terminal_value=None)
            leak, has_none = (
                x.item() for x in _leaks(self.replace(temperature=None, risk=None), bare)
            )
        return leak if leak >= 0 or is_exact else None, has_none

    def base(self, dtype: Any) -> Discount:
        """gamma alone, in this precision."""
        gamma = jnp.asarray(self.gamma, float)
        delta = 1 - gamma if self.delta is None else self.delta
        gamma, delta = (lax.convert_element_type(x, dtype) for x in (gamma, delta))
        # Beside a float64 model, a float32 gamma is taken as it is.
        error = jnp.where(delta > 0, 0.5, jnp.where(delta < 0, gamma, 0)) * roundoff(dtype)
        return Discount(gamma, delta, lax.stop_gradient(jnp.where(self.was_rounded, error, 0)))

    def discount(self, model: Model) -> Discount:
        """That of the model's steps."""
        discount = self.base(model.rewards.dtype)
        if (timing := model.timing) and self.is_average:
            discount = step_durations(model, timing) or discount
        elif timing and self._varies(model):
            discount = step_discounts(model, timing, discount, self.is_rough)
        return discount.replace(horizon=self.horizon, may_grow=self.may_grow and not self.risk)

    def operator(
        self, model: Model, policy: Array | None = None, discount: Discount | None = None
    ) -> BellmanOperator:
        """The model's Bellman operator, in its precision. It selects by `policy`, if any."""
        dtype, discount = model.rewards.dtype, discount or self.discount(model)
        temperature = jax.tree.map(lambda x: lax.convert_element_type(x, dtype), self.temperature)
        if model.timing:
            model = with_step_rewards(model, self.base(dtype), self.is_average)
        expectation, select = Expectation(model.is_normalized), selection(temperature, policy)
        if self.risk:
            expectation, R, reward_error = self.risk.expectation(model, discount)
        else:
            R, reward_error = model.rewards_at(discount.gamma)
        return BellmanOperator(model.P, R, discount, select, expectation, reward_error)

    def risk_checks(self, model: Model, has_ruin: Any, is_endless: bool = False) -> list[Check]:
        """The rules for a measure of risk. The values `has_ruin` if some may be -inf."""
        if self.risk is None:
            return []
        rules = self.risk.checks(model, has_ruin | model.dead_ends)
        if is_endless and self.may_grow:
            words = (
                "risk= takes discounts above 1 only over a finite horizon; use backward_induction"
            )
            rules.append(Check(Status.BAD_RISK, self.discount(model).grows, lambda: words))
        return rules

    def time_checks(self, model: Model, policy: Array | None, is_finite: bool) -> list[Check]:
        """The rules for a model from rates, whose steps may last too long for this gamma."""
        if model.timing is None or model.timing.rate is None:
            return []
        if policy is not None:
            taken = as_probs(policy, model.rewards) > 0
            model = model.replace(rewards=jnp.where(taken, model.rewards, -jnp.inf))
        mixes = self.temperature is not None if policy is None else policy.ndim == 2
        return endless_checks(
            model, self.base(model.rewards.dtype), mixes, is_finite, self.is_average
        )

    def checks(self) -> list[Check]:
        """The rules for both numbers."""
        gamma, t = self.gamma, self.temperature
        delta = 1 - gamma if self.delta is None else self.delta

        def bad_gamma(*step: int) -> str:
            if step:
                return f"gamma[{step[0]}] is {gamma[step]}; it must be finite, 0 or more"
            return f"gamma must lie in [0, 1], not {gamma}"

        is_fine = (gamma >= 0) & (gamma < np.inf if self.is_by_step else delta >= 0)
        rules = [Check(Status.BAD_GAMMA, jnp.logical_not(is_fine), bad_gamma)]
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


@jax.jit
def _leaks(parameters: Parameters, model: Model) -> tuple[Array, Array]:
    assert model.timing is not None
    discount = step_discounts(model, model.timing, parameters.base(model.rewards.dtype))
    return discount.least_leak, anywhere(discount.leak == 0)


def _by_step(gamma: Any, steps: int | None) -> Any:
    gamma = np.array(gamma, float) if is_concrete(gamma) else as_floats(gamma, "gamma")
    if gamma.shape != (steps,):
        by_step = "" if steps is None else f", or one for each of the {steps} steps"
        raise ValueError(
            f"gamma must be one number{by_step}, but has shape {gamma.shape}; to solve under each "
            "of several, use jax.vmap, and for one that depends on the state, "
            "MDP(P, R, discount=d) with gamma 1"
        )
    return gamma
