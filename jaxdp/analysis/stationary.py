"""Where a policy spends its time in the long run."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.analysis.walk import Walk, recurrent_classes, reported, state_visits
from jaxdp.core.status import Status, first_failure, raise_for, status_if
from jaxdp.driver.derivative import solve_linear
from jaxdp.linear.system import LinearSystem
from jaxdp.model.checks import as_start
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.solvers.arguments import given
from jaxdp.solvers.stages import Stages
from jaxdp.xla.arrays import contract
from jaxdp.xla.calculus import with_derivative_of
from jaxdp.xla.control import varying

FEW_STATES = 128  # up to here the most accurate method is also fast


def stationary(mdp: MDP, policy: ArrayLike, start: ArrayLike | None = None) -> Array:
    """The long-run share of time `[S]` that the policy's chain spends in each state.

    `start`, a state or a distribution, is needed only if the chain has several recurrent classes.
    """
    stages = Stages.of(mdp, None, given(policy))
    start = None if start is None else as_start(start, mdp.num_states)
    walk = Walk(stages, Parameters.of(1.0, None), start)
    shares, status = _stationary(walk)
    raise_for(status, walk, lambda: stages.checks() + walk.checks(), shares.dtype)
    return shares


@jax.jit
def _stationary(walk: Walk) -> tuple[Array, Array]:
    chain, _ = walk.chain()
    fixed, status, S = lax.stop_gradient(chain), walk.status(), len(chain.R)
    recurrent, anchor = recurrent_classes(fixed, status == 0)
    anchors = recurrent & (anchor == jnp.arange(S, dtype=jnp.int32))
    alone = anchors.sum() == 1
    if walk.start is None:
        status = first_failure(status, status_if(~alone, Status.SEVERAL_CLASSES))
    ok = status == 0

    # The chance of ending in each class, held at its anchor.
    law = mass = anchors.astype(chain.R.dtype)
    if walk.start is not None:
        law = walk.law()
        visits = state_visits(chain, law, recurrent | alone, ok)
        arrivals = jnp.where(recurrent, law + chain.P.push(visits[:, None]), 0)
        mass = jnp.where(alone, mass * law.sum(), jax.ops.segment_sum(arrivals, anchor, S))

    # With one class, flow that a change of P sends through transient states comes back to it.
    held, home = recurrent | alone, jnp.where(alone, jnp.argmax(anchors).astype(jnp.int32), anchor)

    def balance(shares: Array) -> Array:
        """Each state's outflow less its inflow, with its class's total added at the anchor."""
        inside = jnp.where(held, shares, 0)
        return shares - chain.P.push(inside[:, None]) + jax.ops.segment_sum(inside, home, S)

    system = LinearSystem.relative(fixed.P.compact(), S, fixed.discount.gamma)
    scale = jnp.where(held, system.scale, 1)
    system = system.replace(moving=held, scale=scale, stops=~held, anchor=home, transposed=True)
    shares = solve_linear(balance, system, jnp.where(ok, mass, 0), ok)
    shares = with_derivative_of(jnp.where(recurrent, shares, 0), shares)
    if S <= FEW_STATES:
        matrix = fixed.P.compact().as_matrix(S, law.dtype)
        shares = with_derivative_of(
            _by_elimination(matrix, lax.stop_gradient(law), anchor, anchors), shares
        )
    return reported(shares, status)


def _by_elimination(P: Array, law: Array, anchor: Array, anchors: Array) -> Array:
    """Grassmann, Taksar and Heyman's method never subtracts, so rare moves keep their digits."""
    states = jnp.arange(len(P))

    def bypass(k: Array, rows: Array) -> Array:
        """Reroute all flow through state k, and leave in its column the visits that it gets."""
        onward = jnp.where(((states > k) | anchors) & ~anchors[k], rows[k], 0)
        visits = rows[:, k] / jnp.where(anchors[k], 1, onward.sum())
        remaining = jnp.append((states > k) | anchors, True)
        rows += jnp.where(remaining, visits, 0)[:, None] * onward[None]
        return rows.at[:, k].set(visits)

    def restore(i: Array, shares: Array) -> Array:
        k = len(P) - 1 - i
        share = jnp.where(anchors[k], 1, contract("s,s->", shares, rows[:-1, k]))
        shrink = jnp.where(anchor == anchor[k], jnp.maximum(share, 1), 1)  # against overflow
        return shares.at[k].set(share) / shrink

    rows = lax.fori_loop(0, len(P), bypass, varying(jnp.vstack([P, law]), (P, law, anchors)))
    shares = lax.fori_loop(0, len(P), restore, varying(jnp.zeros_like(law), rows))
    class_total = jax.ops.segment_sum(shares, anchor, len(P))[anchor]
    return jnp.where(class_total == 0, 0, shares * rows[-1, anchor] / class_total)
