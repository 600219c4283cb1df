"""A textbook method for the main run, and the default one for the certificate's."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.methods.inexact import InexactPolicyIteration
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.control import when

DEFAULT = InexactPolicyIteration()


class Handover(Method):
    """Sweeps that rounding has stalled would get no further with the error's equation."""

    textbook: Method
    is_main: Array

    def improve(
        self, operator: BellmanOperator, backup: Backup, current: DecisionRule
    ) -> Improvement:
        return self.textbook.improve(operator, backup, current)

    def incumbent(self, first: DecisionRule, current: DecisionRule) -> DecisionRule:
        return self.textbook.incumbent(first, current)

    def waits(self, memory: Any) -> Array:
        return jnp.where(self.is_main, self.textbook.waits(()), DEFAULT.waits(memory))

    def first_memory(self, backup: Backup) -> Any:
        return DEFAULT.first_memory(backup)

    def step(
        self,
        operator: BellmanOperator,
        backup: Backup,
        improvement: Improvement,
        memory: Any,
        target_residual: Array,
    ) -> tuple[Values, Any]:
        greedy = backup.greedy if operator.expectation.is_linear else improvement

        def textbook_step(_: Values) -> Values:
            return self.textbook.step(operator, backup, improvement, (), target_residual)[0]

        def default_step(_: Any) -> tuple[Values, Any]:
            return DEFAULT.step(operator, backup, greedy, memory, target_residual)

        v = when(self.is_main, textbook_step, backup.v)
        return when(jnp.logical_not(self.is_main), default_step, (v, memory))


def with_handover(method: Method, is_main: Array) -> Method:
    """One method for all the runs of a solve."""
    return Handover(method, is_main) if method.is_textbook else method
