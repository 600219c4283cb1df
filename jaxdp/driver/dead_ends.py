"""Setting aside the states that can't avoid a dead end, so that the loop never meets -inf."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.driver.problem import Problem
from jaxdp.graph.reachability import closed_part, may_enter
from jaxdp.graph.sweeps import cornered, exposed
from jaxdp.model.folds import normalised
from jaxdp.operators.policy import as_probs, resting


def without_dead_ends(problem: Problem) -> tuple[Problem, Array | None]:
    """The problem in which trapped states are terminal and no action risks them; and those states.

    With a policy, they are the states that it traps.
    """
    model, policy = problem.model, problem.policy
    if not model.dead_ends:
        return problem, None
    P, R = lax.stop_gradient((model.P, model.R))
    allowed, looks_ahead = R != -jnp.inf, jnp.asarray(problem.parameters.gamma > 0)
    listing = model.listing()

    def risks(trapped: Array) -> Array:
        return may_enter(P, trapped, R.dtype) & looks_ahead

    def sweep(trapped: Array, backward: Array) -> Array:
        usable = allowed if policy is None else as_probs(policy, R) > 0
        return (cornered if policy is None else exposed)(
            listing, usable, trapped, ~looks_ahead, backward
        )

    def is_cornered(trapped: Array) -> Array:
        if policy is None:
            return (risks(trapped) | ~allowed).all(1)
        return (risks(trapped) & (as_probs(policy, R) > 0)).any(1)

    trapped = ~closed_part(is_cornered, allowed.any(1), jnp.bool_(True), sweep=sweep)
    rewards = jnp.where(risks(trapped) & ~trapped[:, None], -jnp.inf, model.rewards)
    terminal = trapped if model.terminal is None else trapped | model.terminal
    model = model.replace(rewards=rewards, terminal=terminal, dead_ends=False)
    problem = problem.replace(model=model)
    if problem.settings.policy0 is not None:
        problem = problem.with_settings(policy0=_safe(problem.settings.policy0, model.R))
    return problem.in_effect(), trapped


def _safe(policy: Array, R: Array) -> Array:
    """The policy, without the actions that are now forbidden."""
    kept = jnp.where(R == -jnp.inf, 0, as_probs(policy, R))
    return resting(policy if policy.ndim == 1 else normalised(kept), R, ~(kept > 0).any(1))
