"""Total reward: turning a model into one whose Bellman equation has a single solution.

At gamma 1 a zero residual proves nothing, because a loop that pays nothing supports any value.
So each set of states that such loops connect acts as one state, which may stop for 0; a terminal
state is the smallest such set. States that can't be sure to reach one are doomed, and worth -inf
once the certificate has shown that every other loop costs. To that end they too may stop.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.arrays import extremes
from jaxdp.core.control import when
from jaxdp.core.tree import Tree
from jaxdp.equation.choice import as_actions, as_probs, choose
from jaxdp.equation.graph import approach, end_components, stays_put, surely_reach
from jaxdp.equation.problem import Decision, Ending, Problem
from jaxdp.model.transitions import Transitions


class Layout(Tree):
    """What the graph of a model says about its episodes. Empty for a member with gamma < 1.

    Attributes:
        free: The pairs that loop for nothing within a component.
        risky: The pairs that may lead to a doomed state.
        way_out: For each state that isn't doomed, an action of a policy that is sure to stop.
    """

    free: Array
    component: Array
    doomed: Array
    risky: Array
    way_out: Array

    @property
    def may_stop(self) -> Array:
        """The states that have the option to stop."""
        return self.free.any(1) | self.doomed


def absorbing(P: Transitions, R: Array) -> Array:
    """The states where every action stays and pays nothing."""
    return (jnp.isneginf(R) | ((R == 0) & stays_put(P, len(R)))).all(1)


def survey(problem: Problem, needed: Array) -> Layout:
    """Find the layout, if `needed`."""
    P, R = problem.P, problem.R

    def search(_: Layout) -> Layout:
        free = (R == 0) & needed
        if problem.temperature is not None:  # any other loop earns entropy
            free &= absorbing(P, R)[:, None]
        free, component = end_components(P, free, R.dtype)
        safe, way_out, risky = surely_reach(P, (R != -jnp.inf) & needed, free.any(1), R.dtype)
        return Layout(free, component, ~safe, risky, way_out)

    states, no_pair = jnp.arange(len(R), dtype=jnp.int32), jnp.zeros(R.shape, bool)
    return when(needed, search, Layout(no_pair, states, no_pair[:, 0], no_pair, 0 * states))


def reduced(problem: Problem, layout: Layout) -> Problem:
    """The problem without free loops, and without needless risks of doom."""
    R = jnp.where(layout.free | (layout.risky & ~layout.doomed[:, None]), -jnp.inf, problem.R)
    stop = jnp.where(layout.may_stop, 0, -jnp.inf).astype(R.dtype)
    _, highest = extremes(choose(R, problem.temperature)[0])
    ending = Ending(stop, layout.component, layout.doomed, jnp.maximum(-highest, 0))
    return problem.replace(R=R, ending=ending)


def unreduced(given: Problem, problem: Problem, layout: Layout) -> Problem:
    """The model as it is, except that doomed states aren't waited for, nor absorbing ones paid."""
    assert problem.ending is not None
    R = given.R
    if given.temperature is not None:  # one action earns no entropy
        only = jnp.arange(R.shape[1]) == jnp.argmax(layout.free, axis=1)[:, None]
        R = jnp.where(layout.free & ~only, -jnp.inf, R)
    ending = problem.ending.replace(component=None, cost=jnp.zeros_like(problem.ending.cost))
    return given.replace(R=R, ending=ending)


def sure_to_stop(problem: Problem, layout: Layout, wish: Decision, repair: bool) -> Decision:
    """A decision that stops for certain. With `repair` it keeps the wish wherever that does."""
    R, stops, policy = problem.R, layout.may_stop, layout.way_out
    keep = jnp.broadcast_to(~jnp.asarray(problem.is_total), len(R))
    if repair:
        taken = (as_probs(wish.policy, R) > 0) & problem.is_total
        usable = taken & ~(taken & (R == -jnp.inf)).any(1, keepdims=True)
        keep |= approach(problem.P, usable, stops, R.dtype)[0]
    if wish.policy.ndim == 2:
        keep, policy = keep[:, None], as_probs(policy, R)
    return Decision(
        jnp.where(keep, wish.policy, policy), jnp.arange(len(R), dtype=jnp.int32), stops
    )


def steered(problem: Problem, layout: Layout, decision: Decision) -> Array:
    """Actions that carry out a decision: within a component, make for the state that leaves it."""
    assert decision.source is not None and decision.stops is not None
    R = problem.R
    leaves = (decision.source == jnp.arange(len(R))) & ~decision.stops
    _, inner = approach(problem.P, layout.free & ~decision.stops[:, None], leaves, R.dtype)
    idle = jnp.argmax(jnp.where(layout.doomed[:, None], R != -jnp.inf, layout.free), axis=1)
    actions = jnp.where(leaves, as_actions(decision.policy), inner)
    return jnp.where(decision.stops, idle.astype(jnp.int32), actions)
