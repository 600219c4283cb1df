"""What the graph of a model says about how its episodes end."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import Tree
from jaxdp.graph.components import end_components
from jaxdp.graph.reachability import Approach, Graph, stays_put
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import opaque_range
from jaxdp.xla.reductions import first_true


class EndComponents(Tree):
    """The sets in which a process can stay for ever for nothing, and who is sure to come to rest.

    Attributes:
        free: The pairs that loop for nothing within a component.
        component: One state of each state's component; a state in none has itself.
        rests: The states in which an episode may end.
        improper: The states from which no policy is sure to reach one of those.
        risky: The pairs that may lead to an improper state.
        way_out: For every other state, a way that is sure to.
    """

    free: Array
    component: Array
    rests: Array
    improper: Array
    risky: Array
    way_out: Approach

    @property
    def may_stop(self) -> Array:
        """The states that are given the option to stop."""
        return self.rests | self.improper


def absorbing(P: Transitions, R: Array) -> Array:
    """The states where every action stays and pays nothing."""
    return ((R == -jnp.inf) | ((R == 0) & stays_put(P, len(R)))).all(1)


def decompose(
    graph: Graph, free: Array, allowed: Array, ends: Array | None, gamma: Array | None = None
) -> EndComponents:
    """Search, given the pairs that cost nothing. Episodes end at `ends`, or in any free loop.

    Given each pair's `gamma`, they also end with the chance that it lacks of 1.
    """
    free, component = end_components(graph, free)
    rests = free.any(1) if ends is None else ends
    if gamma is None:
        way_out, risky = graph.surely_reach(allowed, rests)
    else:  # after a discount of 0, nothing matters
        is_last = allowed & (gamma == 0)
        way_out, risky = graph.surely_reach(allowed, rests | is_last.any(1), gamma < 1)
        way_out = way_out._replace(actions=first_true(is_last, None, way_out.actions))
        risky &= ~is_last
    return EndComponents(free, component, rests, ~way_out.reaches & allowed.any(1), risky, way_out)


def presume(graph: Graph, free: Array, ends: Array | None) -> EndComponents:
    """What a search would find if the only free loops stay put, and no state is improper.

    That is a guess, for a solve that proves it.
    """
    states = opaque_range(len(free))
    free &= stays_put(graph.P, len(free))
    rests, none = free.any(1) if ends is None else ends, jnp.zeros_like(free)
    return EndComponents(free, states, rests, states < 0, none, Approach(states, 0 * states))
