"""A model and a policy that may change with time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.inputs import as_floats
from jaxdp.core.status import Check, first_failure, status_of
from jaxdp.core.tree import Tree, static
from jaxdp.model.arguments import as_transitions
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_policy, policy_checks, reward_checks
from jaxdp.model.mdp import MDP
from jaxdp.model.transitions import Transitions
from jaxdp.operators.policy import effective
from jaxdp.solvers.arguments import model_of


class Stages(Tree):
    """`rewards` and `transitions`, if given, have a leading axis of time; `policy` may have one."""

    model: Model
    policy: Array | None
    rewards: Array | None
    transitions: Transitions | None
    horizon: int | None = static()

    @classmethod
    def of(
        cls,
        mdp: MDP,
        horizon: int | None,
        policy: Any,
        rewards: Any = None,
        transitions: Any = None,
    ) -> "Stages":
        """From the user's arguments."""
        model, T = model_of(mdp), horizon
        (S, A), dtype = model.rewards.shape, model.rewards.dtype
        if rewards is not None:
            rewards = as_floats(rewards, "rewards").astype(dtype)
            if rewards.shape != (T, S, A):
                raise ValueError(f"rewards must have shape {(T, S, A)}, not {rewards.shape}")
        if transitions is not None:
            transitions = as_transitions(transitions, "transitions")
            batch, *sizes = transitions.layout()
            if batch != (T,) or sizes not in ([S, A], [None, None]):
                raise ValueError(
                    f"transitions must be {T} steps of {S} states and {A} actions, "
                    f"not {batch} steps of {sizes}"
                )
            transitions = transitions.astype(dtype)
        policy = None if policy is None else as_policy(policy, S, A, T)
        return cls(model, policy, rewards, transitions, T)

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
        if self.rewards is not None:
            model = model.replace(
                rewards=jnp.where(model.rewards == -jnp.inf, -jnp.inf, self.rewards[t])
            )
        if self.transitions is not None:
            P = jax.tree.map(lambda x: x[t], self.transitions)
            model = Model.audited(P, model.rewards, model.terminal, model.reward_error)
        if self.policy is not None and self.policy_varies:
            return model, self.policy[t]
        return model, self.policy

    def at(self, t: Array) -> tuple[Model, Array | None]:
        """The model and the policy of step t."""
        model, policy = self._given(t)
        return model, None if policy is None else effective(policy, model)

    def _status_at(self, t: Array | int) -> Array:
        model, policy = self._given(t)
        return first_failure(model.status, status_of(self._step_checks(model, policy)))

    def _step_checks(self, model: Model, policy: Array | None) -> list[Check]:
        checks = [] if self.rewards is None else reward_checks(model.rewards, model.terminal)
        return checks + (
            [] if policy is None else policy_checks(policy, model.rewards, model.terminal)
        )

    def _statuses(self) -> Array:
        varies = self.policy_varies or self.rewards is not None or self.transitions is not None
        if not varies:
            return self._status_at(0)[None]
        return jax.lax.map(jax.lax.stop_gradient(self)._status_at, jnp.arange(self.steps))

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
            for check in model.checks() + self._step_checks(model, policy)
        ]
