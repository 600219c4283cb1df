"""The one derivative rule.

At a solution the Bellman residual is zero, whatever the parameters. Differentiating that identity
gives the linear system of the solution's own policy, so no iteration is ever stored. The rule is
written in terms of its own results, which makes it right to any order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import LENIENCY, Horizon, default_tolerance, roundoff
from jaxdp.criteria.criterion import Root
from jaxdp.linear.durations import per_time
from jaxdp.linear.system import LinearSystem
from jaxdp.linear.verified import solve_verified
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.by_state import spans_many_scales
from jaxdp.operators.expectation import Expectation
from jaxdp.operators.policy import DecisionRule, as_probs
from jaxdp.operators.varying import Durations
from jaxdp.xla.arrays import pick
from jaxdp.xla.calculus import is_moving, partial_jvp, refuse_differentiation, with_derivative_of
from jaxdp.xla.control import varying
from jaxdp.xla.reductions import anywhere, magnitude


def differentiable(operator: BellmanOperator, root: Root, rule: DecisionRule, ok: Array) -> Root:
    """A root that was found without derivatives, as a function of the operator.

    Unless it is `ok`, its derivatives are NaN. In states where the rule stops, v is constant.
    """
    # A tiny chance of a huge value counts in full.
    w, level, R = lax.stop_gradient((root.w, root.level, operator.R))
    is_wide = spans_many_scales(abs(w + level) + abs(pick(R, rule.policy)))
    is_by_state = (operator.is_by_state | is_wide) & ~(operator.discount.is_one & operator.has_gain)
    return _implicit(sanitize(operator, ok).replace(is_by_state=is_by_state), root, rule, ok)


def sanitize(operator: BellmanOperator, ok: Array) -> BellmanOperator:
    """The operator, with numbers that can't put NaN into other members' derivatives unless `ok`."""

    def harmless(x: Array) -> Array:
        return with_derivative_of(jnp.where(ok, x, 0.5), x)

    discount, temperature = jax.tree.map(
        harmless, (operator.discount, operator.selection.temperature)
    )
    return operator.replace(
        discount=discount, selection=operator.selection.replace(temperature=temperature)
    )


@jax.custom_jvp
def _implicit(operator: BellmanOperator, root: Root, rule: DecisionRule, ok: Array) -> Root:
    return varying(root, (refuse_differentiation(operator), rule, ok))


def _implicit_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Root, Root]:
    operator, known, rule, ok = primals
    root, fixed = _implicit(*primals), lax.stop_gradient(operator)
    policy = fixed.selection.gradient(known.q, rule.policy)
    system = fixed.linear_system(rule.replace(policy=policy), known.w)
    # A failure has no policy, and spoils the derivative in every action.
    probs = jnp.where(ok, as_probs(policy, known.q), 1 / known.q.shape[1])
    allowed = known.q > -jnp.inf

    def equation(operator: BellmanOperator, root: Root) -> tuple[Array, Array]:
        """The residual and the action values. Only their derivatives are ever computed."""
        excess = with_derivative_of(jnp.zeros_like(known.q), operator.row_totals())
        future, discount = operator.expect(root.w), operator.discount
        future = with_derivative_of(jnp.where(ok & allowed, future, 0), future)
        charge = discount.leak * root.level + discount.charge(root.gain)
        q = operator.unmasked_q(future, charge - discount(root.level * excess))
        q = jnp.where(allowed, with_derivative_of(known.q, q), known.q)
        value = operator.selection.locally(q, probs)
        return (value if rule.stops is None else jnp.where(rule.stops & ok, 0, value)) - root.w, q

    def change(x: Array) -> Root:
        """What a solution of the linear system stands for."""
        gain = system.replace(deflation=jnp.where(ok, system.deflation, 0)).gain(x)
        return Root(
            x, fixed.discount.level(gain), jnp.where(fixed.discount.is_one, gain, 0), known.q
        )

    def moved(x: Array) -> tuple[Array, Array]:
        return equation(operator, jax.tree.map(jnp.add, root, change(x))._replace(q=root.q))

    _, (b, direct) = partial_jvp(lambda operator: equation(operator, root), operator, tangents[0])
    _, linear = jax.linearize(moved, 0 * known.w)
    is_sound = ok
    if fixed.discount.horizon is Horizon.ENDLESS and is_moving(tangents[0].P):
        is_sound &= _has_resolved_differences(fixed, system, lax.stop_gradient(known.w), policy, ok)

    def apply(x: Array) -> Array:
        return -linear(x)[0]

    if system.is_relative and isinstance(operator.discount, Durations):
        x = _solve_per_time(apply, system, b, is_sound)
    else:
        x = solve_linear(apply, system, b, is_sound, fixed.is_by_state)
    return root, change(x)._replace(q=direct + linear(x)[1])


_implicit.defjvp(_implicit_jvp, symbolic_zeros=True)


def _solve_per_time(
    apply: Callable[[Array], Array], system: LinearSystem, b: Array, ok: Array
) -> Array:
    """`solve_linear`, where `apply` charges the gain by durations, and the system doesn't."""

    def solve(b: Array) -> Array:
        def evenly(x: Array) -> Array:
            at_anchor = system.anchored(x)
            return apply(x - at_anchor) + system.deflation * at_anchor

        return solve_linear(evenly, system, b, ok, False)

    durations = jnp.where(ok, apply(jnp.ones_like(system.scale)), 0)
    return per_time(system, solve(b), solve(durations))


def _has_resolved_differences(
    operator: BellmanOperator, system: LinearSystem, w: Array, policy: Array, ok: Array
) -> Array:
    """A change of P acts on the differences between values, which may be lost in their rounding.

    That matters if, summed over an episode, it outweighs the differences and the value itself.
    """
    if system.is_relative:
        return jnp.bool_(True)
    tolerance = LENIENCY * default_tolerance(w.dtype)
    spread = Expectation().of_change(system.chain, w)[1][:, 0]
    terms = spread + abs(operator.selection.mean(operator.R, policy))
    excess = jnp.where(system.stopping, 0, roundoff(w.dtype) * abs(w) - tolerance * terms)
    needed = ok & operator.discount.is_one & anywhere(excess > 0)
    lost = solve_verified(system, excess, needed, jnp.bool_(False)).x
    return ~(needed & anywhere(~(lost <= tolerance * magnitude(w))))


def solve_linear(
    apply: Callable[[Array], Array],
    system: LinearSystem,
    b: Array,
    ok: Array,
    by_state: Array | bool,
) -> Array:
    """Solve `apply(x) = b`, differentiably, where `system` is the same equation in solvers' form.

    A failure gives NaN, unless b is zero: then a member of a batch that the caller has masked out
    leaves shared gradients alone.
    """

    def solver(system: LinearSystem) -> Callable[[Any, Array], Array]:
        def solve(_: Any, b: Array) -> Array:
            x, solved = solve_verified(system, b, ok, jnp.asarray(by_state))
            return jnp.where(anywhere(b != 0), jnp.where(ok & solved, x, jnp.nan), 0)

        return solve

    flipped = system.replace(transposed=not system.transposed)
    return lax.custom_linear_solve(apply, b, solver(system), solver(flipped))
