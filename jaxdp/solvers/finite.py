"""Finite horizons: the same backup, scanned from the last step to the first."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.core.inputs import count, refuse_oversize
from jaxdp.core.rounding import LENIENCY, default_tolerance, roundoff
from jaxdp.core.status import Check, Status, first_failure, raise_for, status_if, status_of
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.driver.solution import Solution
from jaxdp.model.checks import as_values, value_checks
from jaxdp.model.mdp import MDP
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import policy_mean
from jaxdp.operators.risk_setup import Risk
from jaxdp.operators.selection import Max
from jaxdp.operators.timed_steps import interest
from jaxdp.operators.varying import VaryingDiscount
from jaxdp.risk.measure import Measure
from jaxdp.solvers.stages import Stages
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.calculus import nan_derivatives, partial_jvp, spoiled, with_derivative_of
from jaxdp.xla.control import varying, when
from jaxdp.xla.reductions import best, extremes, first_true, magnitude


def backward_induction(
    mdp: MDP,
    horizon: int,
    gamma: ArrayLike = 1.0,
    *,
    final_value: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    risk: Measure | None = None,
    policy: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    transitions: Any = None,
    first_only: bool = False,
    keep_q: bool = False,
) -> Solution:
    """Solve `horizon` steps: `.v` is `[T + 1, S]`, and `.policy` is `[T, S]`.

    Args:
        horizon: The number of steps, T.
        gamma: The discount; or `[T]`, what each step discounts the next one's value by.
        final_value: The value of ending in each state, 0 by default; -inf rules a state out.
            A terminal state keeps its own worth.
        policy: Evaluate this policy instead: int `[S]` or `[T, S]`, float `[S, A]` or `[T, S, A]`.
        rewards: `[T, S, A]`, in place of the model's. If they have -inf entries they decide what
            is allowed, within an explicit `mask`; if not, what is forbidden stays so.
        transitions: In place of the model's P, with a leading axis of T. For an exogenous model,
            the shock alone will do.
        first_only: Return step 0 alone, with no axis of time, and store no other step.
        keep_q: Also return `.q`, `[T, S, A]`. A temperature or `first_only` implies this.
        mdp, temperature, risk: As in `solve`.
    """
    stages = Stages.of(mdp, count(horizon, "horizon", 0), policy, rewards, transitions)
    parameters = Parameters.of(gamma, temperature, stages.steps)
    if risk is not None:  # the rewards of outcomes go with any transitions that list them
        has_own = rewards is None and (transitions is None or stages.rewards is not None)
        parameters = parameters.replace(risk=Risk.of(risk, mdp, has_own, stages.listed_by))
    return induct(stages, parameters, final_value, first_only, keep_q)


def induct(
    stages: Stages, parameters: Parameters, final_value: Any, first_only: bool, keep_q: bool
) -> Solution:
    """`backward_induction`, given its stages. A plain call raises on failure."""
    (S, A), dtype = stages.model.rewards.shape, stages.model.rewards.dtype
    final = None if final_value is None else as_values(final_value, S, "final_value")
    if first_only and not stages.steps:
        raise ValueError("first_only needs a horizon of 1 or more")
    keep_q = keep_q or first_only or parameters.temperature is not None
    steps = 1 if first_only else stages.steps + 1
    refuse_oversize("the solution", (steps, S, 1 + A * keep_q), dtype.itemsize, "see first_only=")
    rules_out = final is not None and not (is_concrete(final) and _all_finite(final))
    rules_out |= stages.model.dead_ends
    job = Induction(
        stages, parameters.replace(is_one=False), final, rules_out, bool(first_only), bool(keep_q)
    )
    solution = _solve(job)
    raise_for(solution.status, job, lambda: stages.checks() + job.checks(), dtype)
    return solution


def _all_finite(values: Array) -> bool:
    with jax.ensure_compile_time_eval():
        return bool(jnp.isfinite(values).all())


class Induction(Tree):
    """One call of `backward_induction`."""

    stages: Stages
    parameters: Parameters
    final: Array | None
    rules_out: bool = static()
    first_only: bool = static()
    keep_q: bool = static()
    is_differentiated: bool = static(default=False)

    def checks(self) -> list[Check]:
        """The rules for what isn't in the stages."""
        final = self.final
        rules = [] if final is None else value_checks(self.stages.model.ended(final), "final_value")
        has_ruin = final is not None and (self.stages.model.ended(final) == -jnp.inf).any()
        rules += self.parameters.risk_checks(self.stages.widest(), has_ruin)
        return self.parameters.checks() + rules + self.stages.time_checks(self.parameters)


@jax.jit
def _solve(job: Induction) -> Solution:
    status = first_failure(job.stages.status(), status_of(job.checks()))
    values, policy, (bound, usual), size = _in_chunks(job)
    # An answer may be 0, so it can't be the only measure of size.
    first = abs(job.stages.model.rewards[:1024])
    typical = jnp.where(first < jnp.inf, first, 0).mean() / 100
    tolerance = LENIENCY * default_tolerance(size.dtype) * jnp.maximum(size, typical)
    status = first_failure(
        status,
        status_if(~jnp.isfinite(size + bound), Status.OVERFLOW),
        status_if(usual > tolerance, Status.PRECISION),
    )
    ok = status == 0
    v, q, mixed = spoiled(nan_derivatives(values, ok), ok)
    bound = jnp.where(ok | (status == Status.PRECISION), bound, jnp.inf)
    loss = 4 * bound + (0 if job.stages.policy is None else jnp.inf)
    iterations = jnp.int32(job.stages.steps)
    return Solution(v, q, jnp.where(ok, policy, -1), bound, loss, status, iterations, mixed=mixed)


@jax.custom_jvp
def _in_chunks(job: Induction) -> Any:
    R = job.stages.model.rewards
    return in_chunks(_induct, 2 * R.size * R.dtype.itemsize, rereads=True)(job)


def _in_chunks_jvp(jobs: tuple[Induction], tangents: tuple[Induction]) -> Any:
    return partial_jvp(lambda job: _induct(job.replace(is_differentiated=True)), *jobs, *tangents)


_in_chunks.defjvp(_in_chunks_jvp, symbolic_zeros=True)


@jax.jit
def _induct(job: Induction) -> Any:
    """(v, q, probs and log_probs), the policy, the worst and the usual error, and the values' size.

    As elsewhere, v = w + level, so that long horizons don't pile up rounding in w. A discount
    that differs between pairs keeps no level, and each state carries its own error instead.
    """
    stages, model, T = job.stages, job.stages.model, job.stages.steps
    dtype, is_even = model.rewards.dtype, model.timing is None
    # The tables are computed once, unless what they rest on changes.
    is_steady = not job.parameters.is_by_step and stages.rewards is None
    steady = job.parameters.discount(model) if is_steady else None
    final = (
        jnp.zeros(len(model.rewards), dtype)
        if job.final is None
        else model.ended(job.final.astype(dtype))
    )

    def span(values: Array) -> list[Array]:
        values = lax.stop_gradient(values)
        return extremes(jnp.where(values == -jnp.inf, 0, values) if job.rules_out else values)

    def step(state: tuple[Array, Array, Array, Any], t: Array, keep: bool) -> Any:
        w, level, size, carried = state
        model, policy = stages.at(t)
        operator = job.parameters.at(t).operator(model, policy, steady)
        if not job.is_differentiated:
            operator = operator.replace(expectation=operator.expectation.fixed())
        discount = operator.discount
        if job.rules_out:
            q, otherwise = operator.q_of_any(w), first_true(operator.R != -jnp.inf)
        else:
            q, otherwise = operator.q(operator.expect(w)), None
        if (
            job.is_differentiated and is_even
        ):  # in plain arithmetic, which second derivatives of a scan need
            totals = operator.row_totals()
            q += discount(level) * (totals - lax.stop_gradient(totals))
        value, actions, mixed = operator.selection.choose(q, otherwise)
        value = value if job.is_differentiated else operator.selection(q)[0]  # a pass fewer
        followed = operator if policy is None else operator.follow(policy)
        bottom, top = span(value)
        level, shift = (discount(level), jnp.clip(0, bottom, top)) if is_even else (level, level)
        reach = jnp.maximum(-bottom, top)
        drift = discount.error * (abs(level) + size)
        error = followed.rounding_error(size, reach + size) + followed.summation_error(size) + drift
        usual = roundoff(dtype) * reach + drift
        full = jnp.maximum(abs(bottom + level), abs(top + level))
        if not is_even:
            carried = _carried(*lax.stop_gradient((operator, q, value, carried, error)))
            error, usual = magnitude(carried), magnitude(carried) * jnp.fmin(usual / error, 1)
        state = value - shift, level + shift, jnp.maximum(shift - bottom, top - shift), carried
        tables = (value, actions, q if job.keep_q else None, mixed, level) if keep else None
        return state, (tables, lax.stop_gradient(jnp.stack([shift, error, usual, full])))

    bottom, top = span(final)
    no_error = None if is_even else jnp.zeros_like(final)
    state = final, jnp.zeros((), dtype), jnp.maximum(-bottom, top), no_error
    rest = jax.checkpoint(functools.partial(step, keep=not job.first_only), prevent_cse=False)
    times = jnp.arange(int(job.first_only), T)
    state, (tables, numbers) = lax.scan(rest, varying(state, job), times, reverse=True)
    if job.first_only:
        tables, first = jax.tree.map(lambda x: x[None], step(state, jnp.int32(0), True)[1])
        numbers = jnp.concatenate([first, numbers])

    value, actions, q, mixed, rough_level = tables
    shifts, errors, usual, sizes = numbers.T
    depth = math.ceil(math.log2(max(T, 1)))
    errors += (3 * depth + 4) * roundoff(dtype) * abs(shifts)
    levels = shifts
    if is_even:
        base = lax.stop_gradient(job.parameters.base(dtype))
        logs = jnp.broadcast_to(-interest(base, at_zero=jnp.inf), T)
        errors += 2 * roundoff(dtype) * jnp.maximum(logs, 0).sum() * abs(shifts)
        later = jnp.append(shifts[1:], 0)[:T] * base.gamma
        levels, errors, usual = _discounted_tails(jnp.stack([later, errors, usual]), logs, depth)
    level = with_derivative_of(lax.stop_gradient(levels[: len(value)]), rough_level)
    size = jnp.maximum(magnitude(jnp.append(sizes, 0)), jnp.maximum(-bottom, top))
    bound = magnitude(jnp.append(errors, 0)) + 2 * roundoff(dtype) * size
    bounds, size = lax.stop_gradient(((bound, magnitude(jnp.append(usual, 0))), size))
    v = jax.vmap(lambda v: model.with_terminal_values(model.ended(v)))(value + level[:, None])
    q = None if q is None else jax.vmap(model.ended_q)(q + level[:, None, None])
    if job.first_only:
        return *jax.tree.map(lambda x: x[0], ((v, q, mixed), actions)), bounds, size
    return (
        (jnp.concatenate([v, model.with_terminal_values(final)[None]]), q, mixed),
        actions,
        bounds,
        size,
    )


def _carried(
    operator: BellmanOperator, q: Array, value: Array, later: Array, error: Array
) -> Array:
    """The error of each state's value: this step's, and the discounted `later` ones."""

    def through_the_actions(_: Array) -> Array:
        """A discount above 1 adds to it only in actions that are as good as the best."""
        ahead = jnp.where(q > -jnp.inf, operator.discount(operator.expect(later)), 0)
        if not isinstance(operator.selection, Max):
            return policy_mean(ahead, operator.selection(q)[1])
        return best(jnp.where(q > -jnp.inf, ahead + (q - value[:, None]), 0))[0]

    discount = operator.discount
    assert isinstance(discount, VaryingDiscount)
    at_most = jnp.full_like(later, (1 - discount.least_leak) * magnitude(later))
    if not operator.expectation.is_linear:
        return error + at_most
    return error + when(discount.grows, through_the_actions, at_most)


def _discounted_tails(terms: Array, logs: Array, depth: int) -> Array:
    """Each step's terms plus the discounted later ones, given the logarithm of each discount.

    They are summed in pairs: one by one, a million float32 steps lose 1%.
    """
    terms, steps = lax.stop_gradient(terms), jnp.arange(terms.shape[1], dtype=jnp.int32)

    def double(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        tails, logs = state
        later, more = (x.at[..., steps + (1 << k)].get(mode="fill", fill_value=0) for x in state)
        return tails + jnp.where(later == 0, 0, jnp.exp(logs)[None] * later), logs + more

    if not depth:
        return terms
    return lax.fori_loop(jnp.int32(0), jnp.int32(depth), double, (terms, varying(logs, terms)))[0]
