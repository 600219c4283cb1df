"""How often a policy visits each state and action.

Visits are the derivative of the start value in the rewards, so the derivative rule computes them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.core.arrays import sums
from jaxdp.core.calculus import nan_derivatives, spoiled, stand_in
from jaxdp.core.control import varying
from jaxdp.core.status import Check, Status, first_failure, raise_for, status_if, status_of
from jaxdp.core.tree import Tree
from jaxdp.equation.choice import as_probs
from jaxdp.equation.ending import absorbing
from jaxdp.equation.graph import end_components, reachable
from jaxdp.equation.problem import Decision, Problem
from jaxdp.model.checks import as_start, start_checks
from jaxdp.model.folds import normalised
from jaxdp.model.mdp import MDP
from jaxdp.solvers.derivative import Root, Values, differentiable, solve_linear
from jaxdp.solvers.request import Scalars, count, given
from jaxdp.solvers.stages import Stages
from jaxdp.solvers.system import System


def occupancy(
    mdp: MDP,
    policy: ArrayLike,
    gamma: ArrayLike,
    start: ArrayLike,
    *,
    normalize: bool = False,
    horizon: int | None = None,
    per_step: bool = False,
    transitions: Any = None,
) -> Array:
    """The expected discounted visits `[S, A]` from `start`, a state or a distribution.

    Nothing counts once the episode has ended, so `(occupancy * R).sum()` is the start value.

    Args:
        normalize: Scale the visits to sum to 1.
        horizon: Count only this many steps. The policy may then have a leading axis of time.
        per_step: With a horizon, return each step's visits, `[T, S, A]`.
        transitions: With a horizon, in place of the model's P, with a leading axis of time.
    """
    if horizon is None and (per_step or transitions is not None):
        raise ValueError("per_step and transitions need a horizon")
    horizon = None if horizon is None else count(horizon, "horizon", 0)
    stages = Stages.of(mdp, horizon, given(policy), None, transitions)
    walk = Walk(stages, Scalars.of(gamma, None), as_start(start, mdp.num_states))
    visits, status = _occupancy(walk, bool(normalize), bool(per_step))
    raise_for(status, walk, lambda: stages.checks() + walk.checks())
    return visits


def stationary(mdp: MDP, policy: ArrayLike, start: ArrayLike | None = None) -> Array:
    """The long-run share of time `[S]` that the policy's chain spends in each state.

    `start`, a state or a distribution, is needed only if the chain has several recurrent classes.
    """
    stages = Stages.of(mdp, None, given(policy))
    start = None if start is None else as_start(start, mdp.num_states)
    walk = Walk(stages, Scalars.of(1.0, None), start)
    shares, status = _stationary(walk)
    raise_for(status, walk, lambda: stages.checks() + walk.checks())
    return shares


class Walk(Tree):
    """A policy's process, from a start."""

    stages: Stages
    scalars: Scalars
    start: Array | None

    def checks(self) -> list[Check]:
        """The rules for what isn't in the stages."""
        S = len(self.stages.model.rewards)
        return self.scalars.checks() + ([] if self.start is None else start_checks(self.start, S))

    def status(self) -> Array:
        """The outcome of all checks."""
        return first_failure(self.stages.status(), status_of(self.checks()))

    def law(self) -> Array:
        """The start distribution."""
        assert self.start is not None
        return normalised(as_probs(self.start, self.stages.model.rewards[:, 0]))

    def chain(self) -> tuple[Problem, Array]:
        """The problem of a policy that doesn't change, and its probabilities."""
        model, policy = self.stages.at(jnp.int32(0))
        assert policy is not None
        problem = self.scalars.problem(model)
        return problem.follow(policy, None), normalised(as_probs(policy, problem.R))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _occupancy(walk: Walk, normalize: bool, per_step: bool) -> tuple[Array, Array]:
    model, status = walk.stages.model, walk.status()
    if walk.stages.horizon is not None:
        visits = _finite_visits(walk, per_step)
    else:
        chain, probs = walk.chain()
        undiscounted, stops = chain.discount.delta == 0, model.terminal
        if walk.scalars.may_be_one(model):
            fixed = lax.stop_gradient(chain)
            stops, _ = _recurrent(fixed, undiscounted)
            endless = stops & ~absorbing(*lax.stop_gradient((model.P, model.R)))
            everywhere = jnp.ones(chain.R.shape, bool)
            seen = reachable(fixed.P, everywhere, walk.law() > 0, endless, probs.dtype)
            status = first_failure(status, status_if(seen & endless, Status.UNBOUNDED))
            stops |= False if model.terminal is None else model.terminal
        else:
            status = first_failure(status, status_if(undiscounted, Status.TRACED_GAMMA_ONE))
        visits = _state_visits(chain, walk.law(), stops, status == 0)[:, None] * probs
    if normalize:
        total = visits.sum()
        visits /= jnp.where(total > 0, total, 1)
    return _reported(visits, status)


def _reported(result: Array, status: Array) -> tuple[Array, Array]:
    status = first_failure(status, status_if(~jnp.isfinite(result), Status.PRECISION))
    result = stand_in(jnp.maximum(result, 0), result)
    return spoiled(nan_derivatives(result, status == 0), status == 0), status


def _state_visits(chain: Problem, law: Array, stops: Array | None, ok: Array) -> Array:
    """Discounted visits to each state before the chain enters one that `stops`."""
    nothing, zero = jnp.zeros_like(chain.R), jnp.zeros((), chain.R.dtype)
    root = Root(
        Values(nothing[:, 0], zero, zero, nothing), jnp.zeros(len(law), jnp.int32), stops, ok
    )

    def start_value(R: Array) -> Array:
        values = differentiable(chain.replace(R=R, reward_error=None), root)
        return sums(law * (values.w + values.level))[0]

    # A failure asks for no derivative, so its visits are 0 and don't spoil those of shared inputs.
    value, pullback = jax.vjp(start_value, varying(nothing, (chain, law)))
    return pullback(jnp.where(ok, jnp.ones_like(value), 0))[0][:, 0]


def _finite_visits(walk: Walk, per_step: bool) -> Array:
    stages = walk.stages

    def step(state: tuple[Array, Array], t: Array) -> tuple[tuple[Array, Array], Array | None]:
        model, policy = stages.at(t)
        assert policy is not None
        problem = walk.scalars.problem(model)
        flow = model.ended(state[0])[:, None] * normalised(as_probs(policy, problem.R))
        following = problem.discount.gamma * problem.P.push(flow)
        return (following, state[1] + flow), flow if per_step else None

    start = varying((walk.law(), jnp.zeros_like(stages.model.rewards)), walk)
    (_, total), flows = lax.scan(jax.checkpoint(step), start, jnp.arange(stages.steps))
    return total if flows is None else flows


def _recurrent(chain: Problem, needed: Array) -> tuple[Array, Array]:
    """Which states are recurrent, and the highest state of each one's class."""
    usable = jnp.broadcast_to(needed, chain.R.shape)
    inner, highest = end_components(chain.P.compact(), usable, chain.R.dtype)
    return inner[:, 0], highest


@jax.jit
def _stationary(walk: Walk) -> tuple[Array, Array]:
    chain, _ = walk.chain()
    fixed, status, S = lax.stop_gradient(chain), walk.status(), len(chain.R)
    recurrent, anchor = _recurrent(fixed, status == 0)
    if walk.start is None:
        mass = (recurrent & (anchor == jnp.arange(S))).astype(chain.R.dtype)
        status = first_failure(status, status_if(mass.sum() > 1, Status.SEVERAL_CLASSES))
    else:
        law = walk.law()
        alone = (recurrent & (anchor == jnp.arange(S))).sum() == 1
        # With one class, where the chain enters it doesn't matter, and may be hard to compute.
        visits = _state_visits(chain, law, recurrent | alone, status == 0)
        arrivals = jnp.where(recurrent | alone, law + chain.P.push(visits[:, None]), 0)
        mass = jax.ops.segment_sum(
            arrivals, jnp.where(alone, jnp.where(recurrent, anchor, 0).max(), anchor), S
        )

    def balance(shares: Array) -> Array:
        """Each state's outflow less its inflow, with its class's total added at the anchor."""
        inside = jnp.where(recurrent, shares, 0)
        return shares - chain.P.push(inside[:, None]) + jax.ops.segment_sum(inside, anchor, S)

    only = Decision(jnp.zeros(S, jnp.int32))
    system = System.of(fixed.replace(is_average=True), only)
    scale = jnp.where(recurrent, system.scale, 1)
    system = system.replace(moving=recurrent, scale=scale, anchor=anchor, transposed=True)
    return _reported(
        solve_linear(balance, system, jnp.where(status == 0, mass, 0), status == 0), status
    )
