"""The rules for input. Each is written once, for an error on the host or a status under `jit`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.inputs import as_floats, as_indices, as_probabilities
from jaxdp.core.rounding import default_tolerance, mean_error, roundoff, underflow
from jaxdp.core.status import NO_ACTION_REMEDY, Check, Status
from jaxdp.core.tree import is_concrete
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import pick
from jaxdp.xla.reductions import any_of, sums

SUM_TOLERANCE = 2e-5  # lets through probabilities that were written with six digits


def off_one(total: Array, terms: int) -> Array:
    """Whether a total of probabilities is further from 1 than rounding explains."""
    return ~(jnp.abs(total - 1) <= SUM_TOLERANCE + mean_error(terms) * roundoff(total.dtype))


def _live(R: Array, terminal: Array | None) -> Array:
    return jnp.ones(len(R), bool) if terminal is None else ~terminal


def used_pairs(R: Array, terminal: Array | None) -> Array:
    """Those that are allowed, in states that aren't terminal."""
    return (R != -jnp.inf) & _live(R, terminal)[:, None]


def reward_checks(R: Array, terminal: Array | None, dead_ends: bool) -> list[Check]:
    """The rules for rewards."""
    live = _live(R, terminal)
    rules = [
        Check(
            Status.BAD_REWARD,
            live[:, None] & ~(jnp.inf > R),
            lambda s, a: (
                f"state {s}, action {a}: the reward R[{s}, {a}] is {_number(R[s, a])}; "
                "rewards must be finite in this precision, or -inf to forbid the action"
            ),
        ),
        Check(
            Status.NO_ACTION,
            live & jnp.isneginf(R).all(1),
            lambda s: f"state {s} has no allowed action; {NO_ACTION_REMEDY}",
        ),
    ]
    return rules[:1] if dead_ends else rules


def underflow_checks(R: Array) -> list[Check]:
    """Rewards must not all be so small that XLA would flush them, or much of them, to 0."""
    bits = f"int{8 * R.dtype.itemsize}"
    least = np.array(underflow(R.dtype) / default_tolerance(R.dtype), R.dtype)
    sizes = lax.bitcast_convert_type(jnp.where(R > -jnp.inf, R, 0), bits) & np.iinfo(bits).max
    has_some, has_enough = any_of(sizes > 0, sizes >= least.view(bits))
    message = f"every reward is below {least:.2g}, where this precision underflows; scale them up"
    return [Check(Status.BAD_REWARD, has_some & ~has_enough, lambda: message)]


def terminal_value_checks(values: Array) -> list[Check]:
    """The rules for what terminal states are worth."""
    return [
        Check(
            Status.BAD_VALUES,
            ~jnp.isfinite(values),
            lambda s: (
                f"terminal_value is {_number(values[s])} at state {s}; give a finite number, or "
                "for a state worth -inf, forbid its actions and pass dead_ends=True instead"
            ),
        )
    ]


def row_checks(P: Transitions, R: Array, terminal: Array | None, audit: list[Array]) -> list[Check]:
    """The rules for transitions, given `P.audit()`. Forbidden and terminal rows are exempt."""
    row_total, negative, stray = audit
    S, used = len(R), used_pairs(R, terminal)

    def entry(s: int, a: int, is_wrong: Any) -> tuple[int, float]:
        successors, p = map(np.asarray, P.row(jnp.int32(s), jnp.int32(a)))
        k = is_wrong(successors, p).argmax()
        return int(successors[k]), float(p[k])

    def bad_probability(s: int, a: int) -> str:
        successor, p = entry(s, a, lambda _, p: ~(p >= 0))
        return (
            f"state {s}, action {a}: the probability of next state {successor} is {_number(p)}; "
            "probabilities must be numbers from 0 to 1"
        )

    def bad_successor(s: int, a: int) -> str:
        successor, _ = entry(s, a, lambda j, p: ((j < 0) | (j >= S)) & (p != 0))
        hint = {
            S: "; if they are numbered from 1, subtract 1",
            -1: "; a step off the grid gives -1",
        }
        return (
            f"state {s}, action {a}: next state {successor} is out of range; "
            f"the {S} states must be numbered 0 to {S - 1}{hint.get(successor, '')}"
        )

    def bad_sum(s: int, a: int) -> str:
        remedy = (
            "normalise the row, or for counts and rounded figures pass normalize=True; "
            "an episode ends in a state that is declared with terminal="
        )
        if row_total[s, a] == 0:
            remedy = "if the action is not allowed there, say so with mask= or a reward of -inf"
        found = f"the probabilities sum to {row_total[s, a]:.7g}, not 1"
        return f"state {s}, action {a}: {found}; {remedy}"

    return [
        Check(Status.BAD_PROBABILITY, used & (negative | jnp.isnan(row_total)), bad_probability),
        Check(Status.BAD_SUCCESSOR, used & stray, bad_successor),
        Check(Status.BAD_ROW_SUM, used & off_one(row_total, P.width), bad_sum),
    ]


def as_policy(policy: Any, S: int, A: int, steps: int | None = None) -> Array:
    """Int [S] or float [S, A]; given `steps`, either may have a leading axis of that length."""
    if not hasattr(policy, "dtype"):
        policy = np.asarray(policy) if is_concrete(policy) else jnp.asarray(policy)
    whole = jnp.issubdtype(policy.dtype, jnp.integer)
    times = [()] if steps is None else [(), (steps,)]
    if whole and policy.shape in [(*time, S) for time in times]:
        return as_indices(policy, "policy")
    if policy.shape in [(*time, S, A) for time in times]:
        return as_probabilities(policy, "policy")
    varying = "" if steps is None else f", with or without a leading axis of {steps} steps"
    raise ValueError(
        f"policy must be {S} integer actions or [{S}, {A}] probabilities{varying}, "
        f"not {policy.dtype}{list(policy.shape)}"
        + "; importers may add a terminal state at the end, which needs a row too"
        * (policy.shape[:1] == (S - 1,))
    )


def policy_checks(policy: Array, R: Array, idle: Array | None) -> list[Check]:
    """The rules for a policy. What it does in `idle` states doesn't matter."""
    A, live = R.shape[1], _live(R, idle)

    def forbidden(s: int, a: int) -> str:
        return f"the policy takes action {a} in state {s}, where it is forbidden; choose another"

    if policy.ndim == 1:
        rules = [
            (
                live & ((policy < 0) | (policy >= A)),
                lambda s: (
                    f"the policy takes action {policy[s]} in state {s}, "
                    f"but the actions are numbered 0 to {A - 1}"
                ),
            ),
            (live & (pick(R, policy) == -jnp.inf), lambda s: forbidden(s, int(policy[s]))),
        ]
    else:
        (total,) = sums(policy)
        rules = [
            (
                live[:, None] & ~(policy >= 0),
                lambda s, a: (
                    f"the policy gives action {a} in state {s} a probability of "  # type: ignore[misc,list-item]
                    f"{_number(policy[s, a])}; probabilities must be numbers from 0 to 1"
                ),
            ),
            (
                live & off_one(total, A),
                lambda s: (
                    f"the policy's probabilities in state {s} sum to {total[s]:.7g}, not 1; "
                    "normalise them, or if the episode is over there, declare it with terminal="
                ),
            ),
            (live[:, None] & (policy > 0) & (R == -jnp.inf), forbidden),  # type: ignore[list-item]
        ]
    return [Check(Status.BAD_POLICY, *rule) for rule in rules]


def as_start(start: Any, S: int) -> Array:
    """One state's number, or a probability for each state."""
    if start is None or isinstance(start, str):
        raise ValueError(f"start must be a state's number or {S} probabilities, not {start!r}")
    if np.shape(start) == ():
        return as_indices(start, "start")
    if np.shape(start) != (S,):
        raise ValueError(f"start must be one state or {S} probabilities, not {np.shape(start)}")
    return as_probabilities(start, "start")


def start_checks(start: Array, S: int) -> list[Check]:
    """The rules for a start."""
    if start.ndim == 0:
        message = f"start must be a state from 0 to {S - 1}, not "
        return [Check(Status.BAD_START, (start < 0) | (start >= S), lambda: f"{message}{start}")]
    (total,) = sums(start)
    return [
        Check(
            Status.BAD_START,
            ~(start >= 0),
            lambda s: (
                f"start gives state {s} a probability of {_number(start[s])}; "
                "probabilities must be numbers from 0 to 1"
            ),
        ),
        Check(
            Status.BAD_START,
            off_one(total, S),
            lambda: f"the probabilities in start sum to {total:.7g}, not 1; normalise them",
        ),
    ]


def as_values(values: Any, S: int, name: str) -> Array:
    """A value for each state; one number stands for all."""
    values = as_floats(values, name)
    if values.shape not in ((), (S,)):
        raise ValueError(
            f"{name} must have one value for each of {S} states, not {np.shape(values)}"
        )
    return values if values.ndim else jnp.full(S, values)


def value_checks(values: Array, name: str) -> list[Check]:
    """The rules for starting or final values."""
    return [
        Check(
            Status.BAD_VALUES,
            ~(values < jnp.inf),
            lambda s: f"{name} is {_number(values[s])} at state {s}; give a number there",
        )
    ]


def _number(value: Any) -> str:
    return "NaN" if np.isnan(value) else f"{float(value):.7g}"
