"""A model and a policy that may change with time."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.inputs import as_floats
from jaxdp.core.status import Check, first_failure, status_of
from jaxdp.core.tree import Tree, static
from jaxdp.model.arguments import as_transitions
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_policy, policy_checks
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.masks import still_allowed
from jaxdp.model.mdp import MDP, NEW_RATES
from jaxdp.model.shocks import are_several, rank
from jaxdp.model.transitions import Transitions
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import effective
from jaxdp.solvers.arguments import model_of


class Stages(Tree):
    """`rewards` and `transitions`, if given, have a leading axis of time; `policy` may have one.

    Attributes:
        allowed: The pairs that `rewards` may use.
        stops: Whether the dead ends of each step count as terminal states.
        are_shocks: Whether `transitions` replace only the shocks of an exogenous model.
    """

    model: Model
    policy: Array | None
    rewards: Array | None
    allowed: Array | None
    transitions: Transitions | None
    horizon: int | None = static()
    stops: bool = static(default=False)
    are_shocks: bool = static(default=False)

    @classmethod
    def of(
        cls,
        mdp: MDP,
        horizon: int | None,
        policy: Any,
        rewards: Any = None,
        transitions: Any = None,
    ) -> Self:
        """From the user's arguments. The mean rewards of outcomes follow the transitions."""
        stages = cls._as_given(mdp, horizon, policy, rewards, transitions)
        if stages.transitions is None or rewards is not None:
            return stages
        means, error, outcomes = mdp.rewards_under(stages.transitions)
        if outcomes is None:
            return stages
        model = stages.model.replace(reward_error=_worst(error, means))
        return stages.replace(model=model, rewards=means, allowed=mdp.mask)

    @classmethod
    def of_walk(
        cls,
        mdp: MDP,
        horizon: int | None,
        policy: Any,
        rewards: Any = None,
        transitions: Any = None,
    ) -> Self:
        """For following where a policy goes, not what it earns: it stops at a dead end."""
        stages = cls._as_given(mdp, horizon, policy, rewards, transitions)
        if rewards is None:
            return stages.replace(model=stages.model.stopped())
        return stages.replace(stops=True)

    @classmethod
    def _as_given(
        cls, mdp: MDP, T: int | None, policy: Any, rewards: Any, transitions: Any
    ) -> Self:
        model, allowed, are_shocks = model_of(mdp), None, False
        (S, A), dtype = model.rewards.shape, model.rewards.dtype
        if rewards is not None:
            rewards = as_floats(rewards, "rewards").astype(dtype)
            if isinstance(P := model.stored, Exogenous) and rewards.ndim > 3:
                rewards = jax.vmap(P.by_pair)(rewards)
            if rewards.shape != (T, S, A):
                raise ValueError(f"rewards must have shape {(T, S, A)}, not {rewards.shape}")
            allowed = still_allowed(rewards, model.rewards, mdp.explicit_mask)
            model = model.replace(reward_error=None)
        if transitions is not None:
            if mdp.has_rates:
                raise ValueError(NEW_RATES)
            are_shocks = _are_shocks(transitions, model.stored)
            transitions = Exogenous(transitions) if are_shocks else transitions
            transitions = as_transitions(transitions, "transitions", mdp.normalize).astype(dtype)
            _check_size(transitions, model, T, are_shocks)
        policy = None if policy is None else as_policy(policy, S, A, T)
        if T == 0:  # an empty axis of time can't be indexed, even by a loop that never runs
            if policy is not None and not policy.size:
                policy = jnp.argmax(model.rewards, 1).astype(jnp.int32)
            return cls(model, policy, None, None, None, T)
        return cls(model, policy, rewards, allowed, transitions, T, are_shocks=are_shocks)

    @property
    def steps(self) -> int:
        """The horizon, which must be finite."""
        assert self.horizon is not None
        return self.horizon

    @property
    def policy_varies(self) -> bool:
        """Whether the policy has an axis of time."""
        policy = self.policy
        return policy is not None and policy.ndim == (2 if policy.dtype.kind == "i" else 3)

    def _given(self, t: Array | int) -> tuple[Model, Array | None]:
        model = self.model
        if self.rewards is not None and self.allowed is not None:
            model = model.replace(rewards=jnp.where(self.allowed, self.rewards[t], -jnp.inf))
        if self.transitions is not None:
            P = jax.tree.map(lambda x: x[t], self.transitions)
            P = model.stored.replace(shock=P.shock) if self.are_shocks else P
            model = model.replace(stored=P).audited()
        if self.policy is not None and self.policy_varies:
            return model, self.policy[t]
        return model, self.policy

    def at(self, t: Array) -> tuple[Model, Array | None]:
        """The model and the policy of step t."""
        model, policy = self._given(t)
        model = model.stopped() if self.stops else model
        return model, None if policy is None else effective(policy, model)

    def _statuses(self) -> Array:
        stages, audit = jax.lax.stop_gradient(self), None
        if self.rewards is not None and self.transitions is None:  # they may allow other rows
            audit = stages.model.stored.audit(len(self.model.rewards))

        def status_at(t: Array | int) -> Array:
            model, policy = stages._given(t)
            status = model.status if audit is None else status_of(model.checks(audit))
            return first_failure(status, status_of(_policy_checks(model, policy)))

        varies = self.policy_varies or self.rewards is not None or self.transitions is not None
        return jax.lax.map(status_at, jnp.arange(self.steps)) if varies else status_at(0)[None]

    @property
    def listed_by(self) -> Transitions | None:
        """The first step's transitions, if they aren't the model's."""
        return None if self.transitions is None or not self.steps else self._given(0)[0].stored

    def widest(self) -> Model:
        """The first step's model, in which a pair is allowed if any step allows it."""
        model = self.model.replace(stored=self.listed_by or self.model.stored)
        if self.rewards is None or self.allowed is None:
            return model
        rewards = jnp.where(self.allowed, self.rewards, -jnp.inf)
        return model.replace(rewards=rewards.max(0, initial=-jnp.inf))

    def time_checks(self, parameters: Parameters) -> list[Check]:
        """The rules for a model from rates. A policy that varies may take any action."""
        policy = None if self.policy_varies else self.policy
        return parameters.time_checks(self.model, policy, self.horizon is not None)

    def status(self) -> Array:
        """The outcome of the checks on every step."""
        return self._statuses().max(initial=0)

    def checks(self) -> list[Check]:
        """The checks on the first step that fails any, to find the words for it."""
        statuses = self._statuses()
        if not statuses.any():
            return []
        t = int(jnp.argmax(statuses != 0))
        model, policy = self._given(t)
        prefix = f"at step {t}, " if len(statuses) > 1 else ""
        return [
            check._replace(describe=lambda *place, say=check.describe: prefix + say(*place))
            for check in model.checks() + _policy_checks(model, policy)
        ]


def _are_shocks(transitions: Any, P: Transitions) -> bool:
    """Whether these are `[T, Z, Z]` for an exogenous model, or one such for each of its chains."""
    if not isinstance(P, Exogenous) or isinstance(transitions, Transitions):
        return False
    return rank(transitions) == 3 or (isinstance(transitions, tuple) and are_several(transitions))


def _check_size(transitions: Transitions, model: Model, T: int | None, are_shocks: bool) -> None:
    (S, A), (batch, *sizes) = model.rewards.shape, transitions.layout()
    if batch != (T,) or sizes not in ([S, A], [None, None]):
        raise ValueError(
            f"transitions must be {T} steps of {S} states and {A} actions, "
            f"not {batch} steps of {sizes}"
        )
    if not isinstance(transitions, Exogenous):
        return
    if not are_shocks:
        return transitions.check_size(S, A)
    assert isinstance(model.stored, Exogenous)
    if (found := transitions.num_shocks) != (Z := model.stored.num_shocks):
        raise ValueError(f"transitions must be the shocks [{T}, {Z}, {Z}], but have {found} states")


def _policy_checks(model: Model, policy: Array | None) -> list[Check]:
    return [] if policy is None else policy_checks(policy, model.rewards, model.idle)


@jax.jit
def _worst(error: Array, rewards: Array) -> Array:
    """The greatest error of each pair's reward, over the steps."""
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(rewards), error, 0).max(0, initial=0))
