"""Where a policy spends its time in the long run."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.analysis.walk import Walk, reported, state_visits
from jaxdp.core.status import Status, first_failure, raise_for, status_if
from jaxdp.driver.derivative import solve_linear
from jaxdp.graph.classes import fates, recurrent_states
from jaxdp.linear.system import LinearSystem
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.varying import Durations
from jaxdp.solvers.arguments import given, start_of
from jaxdp.solvers.stages import Stages

UNEVEN = 16  # durations that differ by more need each state's share to its own size


def stationary(mdp: MDP, policy: ArrayLike, start: ArrayLike | None = None) -> Array:
    """The long-run share of time `[S]` that the policy's chain spends in each state.

    Each step counts for its duration, if the model has those. A discount has no part in it.

    Args:
        mdp, policy: As in `evaluate`.
        start: A state or a distribution; needed only if the chain has several recurrent classes.
    """
    stages = Stages.of_walk(mdp, None, given(policy))
    start = None if start is None else start_of(mdp, start)
    walk = Walk(stages, Parameters.of(1.0, None).replace(is_average=True), start)
    shares, status = _stationary(walk)
    raise_for(status, walk, lambda: stages.checks() + walk.checks(), shares.dtype)
    return shares


@jax.jit
def _stationary(walk: Walk) -> tuple[Array, Array]:
    chain, _ = walk.chain()
    fixed, status, S, dtype = lax.stop_gradient(chain), walk.status(), len(chain.R), chain.R.dtype
    P = fixed.P.compact()
    anchors = recurrent_states(P, S, status == 0, dtype)
    is_alone, anchor = anchors.sum() == 1, jnp.argmax(anchors).astype(jnp.int32)
    system = LinearSystem.relative(P, S, fixed.discount.gamma, fixed.discount.delta)

    if walk.start is None:
        status = first_failure(status, status_if(~is_alone, Status.SEVERAL_CLASSES))
        system, mass = system.replace(anchor=anchor), anchors.astype(dtype)
    else:
        # A state that can end in only one class counts as part of it: flow that a change of P
        # sends there comes back.
        fate = fates(P, anchors, (status == 0) & ~is_alone)
        held = is_alone | (fate >= 0)
        own = jnp.where(held, fate, jnp.arange(S, dtype=jnp.int32))
        system = system.replace(
            moving=held,
            scale=jnp.where(held, system.scale, 1),
            stops=~held,
            anchor=jnp.where(is_alone, anchor, own),
        )
        visits = state_visits(chain, walk.law(), held, status == 0)
        arrivals = jnp.where(held, walk.law() + chain.P.push(visits[:, None]), 0)
        mass = jnp.where(anchors, system.class_total(arrivals), 0)

    def balance(shares: Array) -> Array:
        """Each state's outflow less its inflow, with its class's total added at the anchor."""
        inside = jnp.where(system.moving, shares, 0)
        totals = jnp.where(anchors, system.class_total(inside), 0)
        return shares - chain.P.push(inside[:, None]) + totals

    ok, system = status == 0, system.replace(transposed=True)
    mass = jnp.where(ok, mass, 0)
    if not isinstance(discount := chain.discount, Durations):
        return reported(solve_linear(balance, system, mass, ok, False), status)

    # A rare step may take most of the time.
    steps = solve_linear(balance, system, mass, ok, discount.longest > UNEVEN)
    time = steps * discount.durations[:, 0]
    share, total = system.class_total(steps), system.class_total(time)
    status = first_failure(status, status_if((share > 0) & (total == 0), Status.UNBOUNDED))
    return reported(time * share / jnp.where(total > 0, total, 1), status)
