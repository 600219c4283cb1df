"""From a fixed point to the `Solution` that users see."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.status import Status, is_among
from jaxdp.criteria.criterion import FixedPoint, Root
from jaxdp.driver.derivative import sanitize
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.problem import Problem
from jaxdp.driver.run import Estimate
from jaxdp.driver.solution import Solution, Trace
from jaxdp.xla.calculus import spoiled
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere

# How a run may end and still have a bound; an unbounded one has only its last iterate.
BOUNDED = (
    Status.CONVERGED,
    Status.MAX_ITERATIONS,
    Status.PRECISION,
    Status.STALLED,
    Status.GAIN_VARIES,
    Status.SLOW_MIXING,
)


class Outcome(NamedTuple):
    """What a search found. Unless that `is_valid`, and so may be shown, the root holds zeros."""

    fixed_point: FixedPoint
    is_valid: Array
    error_bound: Array
    loss_bound: Array
    status: Array
    iterations: Array
    trace: Trace | None

    @classmethod
    def of(cls, point: FixedPoint, answer: Estimate, monitor: Monitor, strict: Array) -> Self:
        """Keep what can be stood by."""
        status, improper = answer.status, point.improper
        converged, is_bounded = status == 0, is_among(status, *BOUNDED)
        is_valid = converged | ((is_bounded | (status == Status.UNBOUNDED)) & ~strict)
        if improper is not None:  # only the certificate shows that their loops all cost
            is_bounded &= converged | ~anywhere(improper)
            improper &= converged
        error, loss = (
            jnp.where(is_bounded & (x >= 0), x, jnp.inf)
            for x in (answer.error_bound, answer.loss_bound)
        )
        is_valid, error, loss, status = together((is_valid, error, loss, status))
        root = jax.tree.map(lambda x: jnp.where(is_valid, x, 0), point.root)
        trace = monitor.finish(answer.iterations, converged, error)
        point = FixedPoint(root, point.rule, improper)
        return cls(point, is_valid, error, loss, status, answer.iterations, trace)


def report(given: Problem, trapped: Array | None, outcome: Outcome, root: Root) -> Solution:
    """The solution, given the outcome's root with its derivatives.

    `trapped` marks the states that can't avoid a dead end, if the model may have such.
    """
    problem, (_, rule, improper) = given.in_effect(), outcome.fixed_point
    model, criterion, is_valid = problem.model, problem.criterion, outcome.is_valid

    def ended(v: Array) -> Array:
        v = criterion.ended(model, v)
        return v if trapped is None else jnp.where(trapped, -jnp.inf, v)

    level, gain = criterion.present(root)
    v = ended(root.w + level)
    if improper is not None:
        v = jnp.where(improper, -jnp.inf, v)

    operator = sanitize(problem.parameters.operator(model, problem.policy), is_valid)
    if problem.policy is None:
        # Without the level, which would round away the differences between actions.
        actions, mixed = rule.policy, operator.selection.choose(root.q, rule.policy).mixed
        q, loss = root.q + level, outcome.loss_bound
        q = q if trapped is None else jnp.where(trapped[:, None], -jnp.inf, q)
    else:  # the root has the values of the policy's own actions alone
        is_finite = improper is None and trapped is None
        q = operator.q(operator.expect(v)) if is_finite else operator.q_of_any(v)
        _, actions, mixed = operator.selection.choose(q)
        q, loss = q - operator.discount.charge(root.gain), jnp.full_like(root.gain, jnp.inf)
    gain, bound, loss = jax.tree.map(operator.discount.per_time, (gain, outcome.error_bound, loss))

    v, trace = model.with_terminal_values(v), outcome.trace
    v, q, gain, mixed = spoiled((v, model.ended_q(q, v), gain, mixed), is_valid)
    trace = trace and trace._replace(
        v=jax.vmap(lambda v: model.with_terminal_values(ended(v)))(trace.v)
    )
    return Solution(
        v=v,
        q=q,
        policy=jnp.where(is_valid, actions, -1),
        error_bound=bound,
        loss_bound=loss,
        status=outcome.status,
        iterations=outcome.iterations,
        trace=trace,
        gain=gain,
        mixed=mixed,
    )
