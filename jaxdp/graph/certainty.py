"""Where the best chance of reaching a goal is 0 or 1. That depends on the graph alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.graph.reachability import Approach, Graph
from jaxdp.graph.sweeps import FAR
from jaxdp.xla.control import until_stable, varying
from jaxdp.xla.reductions import anywhere, first_true, fused_reduce


class Certain(NamedTuple):
    """The states whose chance is 0, those whose chance is 1, and actions that keep it so."""

    never: Array
    surely: Array
    actions: Array


def certain(graph: Graph, allowed: Array, goal: Array, minimize: bool) -> Certain:
    """For the greatest chance, or the least. Goals, and states to avoid, must stay put."""
    if minimize:
        evades = graph.avoiding(allowed, goal)
        never = evades.any(1)
        actions = first_true(evades, otherwise=first_true(allowed))
        return Certain(never, ~graph.entering(allowed, never), actions)
    never = ~graph.entering(allowed, goal)
    way, _ = graph.surely_reach(graph.avoiding(allowed, never), goal)
    return Certain(
        never, way.reaches, jnp.where(way.reaches & ~goal, way.actions, first_true(allowed))
    )


def certain_within(
    graph: Graph, allowed: Array, goal: Array, minimize: bool, most: int
) -> Approach:
    """The steps within which each state is sure to reach the goal, if there are at most `most`."""

    def after(steps: Array) -> Array:
        """The steps that each pair needs at worst; in the form in which the greatest is best."""
        (worst,) = graph.P.fold(lambda _, there: [there], steps, "max")
        return jnp.where(allowed, worst if minimize else -worst, -FAR)

    def widen(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        steps, count = state
        fewer = jnp.minimum(steps, abs(fused_reduce([after(steps)], lax.max, -FAR)[0]) + 1)
        return (fewer, count + 1), anywhere(fewer < steps) & (count < most)

    start = jnp.where(goal, 0, FAR), jnp.int32(1)
    steps, _ = until_stable(widen, varying(start, (graph.P, allowed)), jnp.bool_(most > 0))
    is_sure = allowed & (abs(after(steps)) < steps[:, None])
    return Approach(steps, first_true(is_sure, otherwise=first_true(allowed)))
