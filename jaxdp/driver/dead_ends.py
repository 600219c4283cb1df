"""Setting aside the states that can't avoid a dead end, so that the loop never meets -inf."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.driver.problem import Problem
from jaxdp.graph.reachability import closed_part, may_enter
from jaxdp.graph.sweeps import cornered, exposed
from jaxdp.operators.policy import as_probs, within


def without_dead_ends(problem: Problem) -> tuple[Problem, Array | None]:
    """The problem in which trapped states are terminal and no action risks them; and those states.

    With a policy, they are the states that it traps.
    """
    model, policy = problem.model, problem.policy
    if not model.dead_ends:
        return problem, None
    P, R = lax.stop_gradient((model.P, model.R))
    allowed = R != -jnp.inf
    looks_ahead = jnp.broadcast_to(problem.parameters.discount(model).gamma > 0, R.shape)
    listing = model.listing()

    def risks(trapped: Array) -> Array:
        return may_enter(P, trapped, R.dtype) & looks_ahead

    def sweep(trapped: Array, backward: Array) -> Array:
        if policy is None:
            return cornered(listing, allowed, trapped, (allowed & ~looks_ahead).any(1), backward)
        return exposed(listing, (as_probs(policy, R) > 0) & looks_ahead, trapped, False, backward)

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
        problem = problem.with_settings(policy0=within(problem.settings.policy0, model.R))
    return problem.in_effect(), trapped
