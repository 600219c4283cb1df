"""Policy iteration against a worst case (Hoffman and Karp, 1966).

A Newton step improves the policy and the worst case at once. That is fast while it works, but it
can wander or cycle. It can't if the policy is held until the worst case against it has settled.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import default_tolerance
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.control import select, when
from jaxdp.xla.reductions import magnitudes


def held_until_settled(
    operator: BellmanOperator,
    backup: Backup,
    current: DecisionRule,
    improved: Improvement,
    needed: Array,
) -> Improvement:
    """If `needed`, the current rule, for as long as the iterate is far from its values."""

    def hold(_: Improvement) -> Improvement:
        held = operator.improvement(backup, current)
        left, gain = magnitudes(
            operator.counted(held.residual), operator.counted(improved.residual - held.residual)
        )
        # Over the horizon, what is left must not outweigh what a change would gain.
        share = jnp.maximum(operator.discount.delta, default_tolerance(gain.dtype))
        rounding = operator.rounding_error(backup.w_norm, backup.residual_norm)
        return select(left > jnp.maximum(share * gain, rounding), held, improved)

    return when(needed, hold, improved)
