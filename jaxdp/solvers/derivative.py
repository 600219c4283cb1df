"""The one derivative rule.

At a solution the Bellman residual is zero, whatever the parameters. Differentiating that identity
gives the linear system of the solution's own policy, so no iteration is ever stored. The rule is
written in terms of its own results, which makes it right to any order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.calculus import partial_jvp, stand_in
from jaxdp.core.control import varying
from jaxdp.equation.choice import as_probs, choose, soften, weigh
from jaxdp.equation.problem import Decision, Problem
from jaxdp.solvers.linear import solve_exactly
from jaxdp.solvers.system import System


class Values(NamedTuple):
    """A solution: v = w + level, and the action values are q + level."""

    w: Array
    level: Array
    gain: Array  # of average reward; otherwise 0
    q: Array


class Root(NamedTuple):
    """A solution that was found without derivatives. In states where it `stops`, v is constant."""

    values: Values
    actions: Array
    stops: Array | None
    converged: Array


def differentiable(problem: Problem, root: Root) -> Values:
    """The root's values, as a function of the problem."""
    return _implicit(harmless(problem, root.converged), root)


def harmless(problem: Problem, ok: Array) -> Problem:
    """The problem, with numbers that can't put NaN into other members' derivatives unless `ok`."""
    numbers = problem.discount, problem.temperature
    discount, temperature = jax.tree.map(lambda x: stand_in(jnp.where(ok, x, 0.5), x), numbers)
    return problem.replace(discount=discount, temperature=temperature)


@jax.custom_jvp
def _implicit(problem: Problem, root: Root) -> Values:
    # Before 0.12, JAX silently drops this function's rule from a second derivative through `scan`.
    # `nextafter` has no derivative, which makes that an error instead of a wrong number.
    entries = [x.ravel()[:1] for x in jax.tree.leaves(problem) if x.dtype.kind == "f"]
    return varying(root.values, ([lax.nextafter(x, x) for x in entries], problem, root))


def _rule(primals: tuple[Problem, Root], tangents: tuple[Problem, Root]) -> tuple[Values, Values]:
    problem, root = primals
    values = _implicit(problem, root)
    fixed, known, ok = lax.stop_gradient(problem), root.values.q, root.converged
    policy = root.actions if fixed.temperature is None else choose(known, fixed.temperature)[1]
    stops = root.stops
    system = System.of(fixed, Decision(policy, None, stops))
    pull = jnp.where(ok, system.pull, 0)

    def equation(problem: Problem, values: Values) -> tuple[Array, Array]:
        """The residual and the action values. Only their derivatives are ever computed."""
        P, gamma, level = problem.P, problem.discount.gamma, values.level
        delta = stand_in(fixed.discount.delta, 1 - gamma)
        excess = stand_in(jnp.zeros_like(known), P.expect(jnp.ones_like(values.w)))
        future = P.expect(values.w) + level * excess
        future = stand_in(jnp.where(ok & (known > -jnp.inf), future, 0), future)
        q = problem.R + gamma * future - delta * level - values.gain
        q = jnp.where(known > -jnp.inf, stand_in(known, q), known)
        if problem.temperature is not None:
            value = soften(q, problem.temperature)[0]
        else:  # a failure has no policy, and spoils every derivative
            value = weigh(q, jnp.where(ok, as_probs(policy, known), 1 / known.shape[1]))
        return (value if stops is None else jnp.where(stops & ok, 0, value)) - values.w, q

    def change(x: Array) -> Values:
        gain, zero = pull * x[0], jnp.zeros_like(x[0])
        if problem.is_average:
            return Values(x, zero, gain, known)
        return Values(x, fixed.level(gain), zero, known)

    _, (b, direct) = partial_jvp(lambda problem: equation(problem, values), problem, tangents[0])
    moved = jax.linearize(lambda x: equation(problem, _add(values, change(x))), 0 * root.values.w)[
        1
    ]
    x = solve_linear(lambda x: -moved(x)[0], system, b, ok)
    return values, change(x)._replace(q=direct + moved(x)[1])


_implicit.defjvp(_rule, symbolic_zeros=True)


def _add(values: Values, change: Values) -> Values:
    return jax.tree.map(jnp.add, values, change)._replace(q=values.q)


def solve_linear(apply: Callable[[Array], Array], system: System, b: Array, ok: Array) -> Array:
    """Solve `apply(x) = b`, differentiably, where `system` is the same equation in solvers' form.

    A failure gives NaN, unless b is zero: then a member of a batch that the caller has masked out
    leaves shared gradients alone.
    """

    def solver(system: System) -> Callable[[Any, Array], Array]:
        def solve(_: Any, b: Array) -> Array:
            x, solved = solve_exactly(system, b, ok)
            return jnp.where((b == 0).all(), 0, jnp.where(ok & solved, x, jnp.nan))

        return solve

    flipped = system.replace(transposed=not system.transposed)
    return lax.custom_linear_solve(apply, b, solver(system), solver(flipped))
