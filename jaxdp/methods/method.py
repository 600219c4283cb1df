"""What the loop asks of a method. A method proposes iterates, and never declares success."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import Tree
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.policy import DecisionRule


class Start(NamedTuple):
    """Where a method begins. None means values of 0, and the rule that is greedy for them."""

    w: Array | None = None
    rule: DecisionRule | None = None


class Method(Tree):
    """A kind of generalised policy iteration: `improve` the policy, then `evaluate` it."""

    aim: ClassVar[float] = 1.0
    """The part of the default tolerance to go for."""

    is_textbook: ClassVar[bool] = True
    """Whether users may look for a particular iterate."""

    only_sweeps: ClassVar[bool] = False
    """Whether the method can run on a total-reward model as it is, loops and all."""

    def improve(
        self, operator: BellmanOperator, backup: Backup, current: DecisionRule
    ) -> Improvement:
        """The rule to evaluate next. Any greedy one will do, unless a method says otherwise."""
        return backup.greedy

    def evaluate(
        self, operator: BellmanOperator, backup: Backup, improvement: Improvement
    ) -> Values:
        """The next iterate."""
        raise NotImplementedError

    def waits(self, memory: Any) -> Array | bool:
        """Whether to keep a policy until the worst case against it has settled; sweeps needn't."""
        return False

    def incumbent(self, first: DecisionRule, current: DecisionRule) -> DecisionRule:
        """The rule that wins ties in the answer."""
        return first

    # A method that learns from its last step overrides these two in place of `evaluate`.

    def first_memory(self, backup: Backup) -> Any:
        """What the method carries from one step to the next."""
        return ()

    def step(
        self,
        operator: BellmanOperator,
        backup: Backup,
        improvement: Improvement,
        memory: Any,
        target_residual: Array,
    ) -> tuple[Values, Any]:
        """The next iterate and memory. The target is inf for a member of a batch that is done."""
        residual = jnp.where(target_residual < jnp.inf, improvement.residual, 0)
        return self.evaluate(operator, backup, improvement._replace(residual=residual)), memory
