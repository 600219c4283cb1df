"""What the graph of a model says about how its episodes end."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import Tree
from jaxdp.graph.components import end_components
from jaxdp.graph.reachability import stays_put, surely_reach
from jaxdp.model.transitions import Transitions


class EndComponents(Tree):
    """The sets in which a process can stay for ever for nothing, and who is sure to reach one.

    Attributes:
        free: The pairs that loop for nothing within a component.
        component: The highest state of each state's component; a state in none has itself.
        improper: The states from which no policy is sure to reach a component.
        risky: The pairs that may lead to an improper state.
        way_out: For every other state, an action of a policy that is sure to reach one.
    """

    free: Array
    component: Array
    improper: Array
    risky: Array
    way_out: Array

    @property
    def may_stop(self) -> Array:
        """The states that are given the option to stop."""
        return self.free.any(1) | self.improper


def absorbing(P: Transitions, R: Array) -> Array:
    """The states where every action stays and pays nothing."""
    return ((R == -jnp.inf) | ((R == 0) & stays_put(P, len(R)))).all(1)


def decompose(P: Transitions, R: Array, loops_are_free: bool, needed: Array) -> EndComponents:
    """Search the graph, if `needed`. Absorbing states loop for free in any case."""
    free = (R == 0) & needed & (loops_are_free or absorbing(P, R)[:, None])
    free, component = end_components(P, free, R.dtype)
    sure, way_out, risky = surely_reach(P, (R != -jnp.inf) & needed, free.any(1), R.dtype)
    return EndComponents(free, component, ~sure & needed, risky, way_out)
