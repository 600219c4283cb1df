"""Why a computation ended, as a code that survives `jit` and as an error that names the place."""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxdp.core.tree import is_concrete
from jaxdp.xla.reductions import any_of, anywhere

NO_ACTION_REMEDY = (
    "allow one, or pass dead_ends=True to make such states worth -inf; only if it is an end with "
    "a finite worth, give both terminal= and terminal_value="
)


class Status(enum.IntEnum):
    """The values of `Solution.status`. `Status(int(sol.status)).advice` says what to do."""

    advice: str

    def __new__(cls, code: int, advice: str = "") -> "Status":
        status = int.__new__(cls, code)
        status._value_, status.advice = code, advice
        return status

    CONVERGED = 0, "the error bound is within tol"
    MAX_ITERATIONS = (
        1,
        "max_iterations was reached; raise it, resume from v0=, or pass strict=False to accept "
        "the last iterate",
    )
    PRECISION = (
        2,
        "rounding keeps the error bound above tol; use float64 "
        "(jax.config.update('jax_enable_x64', True) before building the model), "
        "or a larger tol where the function takes one",
    )
    OVERFLOW = 3, "the values overflow; scale the rewards down, or use float64"
    UNBOUNDED = (
        4,
        "the total is unbounded or has no limit, because the process can go on for ever; for the "
        "average reward per step use solve_average (for visits, stationary), or else gamma < 1; "
        "with discount= or duration=, look for a loop whose discounts multiply to 1 or more, or "
        "that takes no time",
    )
    GAIN_VARIES = (
        5,
        "the gain differs between states, because some can't reach others; pass "
        "multichain=True for a gain in each state",
    )
    SEVERAL_CLASSES = (
        6,
        "the chain has several recurrent classes, so its long run depends on where it starts; "
        "pass a start distribution as start=",
    )
    TRACED_GAMMA_ONE = (
        7,
        "gamma is traced and is 1 in this precision; for total reward give the model terminal=, "
        "or keep gamma a Python number (close over it, or use static_argnums); for a gamma just "
        "below 1 keep it a Python number or use float64; change a model's discounts or durations "
        "with mdp.replace, not jax.tree.map",
    )
    BAD_REWARD = (
        8,
        "a reward is NaN or +inf, all are so small that they underflow, or R[s] has a prize or a "
        "pit on a terminal state, which needs terminal_value=; rewards are finite, or -inf to "
        "forbid an action",
    )
    BAD_PROBABILITY = 9, "a transition probability is negative or NaN; correct P"
    BAD_SUCCESSOR = 10, "a next state is out of range; states are numbered from 0"
    BAD_ROW_SUM = (
        11,
        "a row of P doesn't sum to 1; correct it, pass normalize=True, or forbid its action with "
        "mask=",
    )
    NO_ACTION = 12, f"a state has no allowed action; {NO_ACTION_REMEDY}"
    BAD_GAMMA = (
        13,
        "gamma must lie in [0, 1], and be 1 with must_end; one for each step may exceed 1",
    )
    BAD_TEMPERATURE = 14, "temperature must be positive and finite; None gives the hard maximum"
    BAD_POLICY = 15, "a policy must give each state an allowed action, or a distribution over them"
    BAD_START = 16, "start must be a state's number, or a probability for each state"
    BAD_VALUES = 17, "v0 and final_value must not hold NaN or +inf, and terminal_value is finite"
    BAD_LIMIT = 18, "tol and max_iterations must be 0 or more"
    STALLED = (
        19,
        "the method stopped making progress while its residual was far above rounding; try "
        "policy_iteration, a gamma further from 1 or a larger tol, or pass strict=False to accept "
        "the last iterate",
    )

    BAD_TIMING = (
        20,
        "a discount, duration or rate is negative or not finite, a lump isn't finite, the "
        "diagonal of Q is neither 0 nor minus the rest of its row, or a step with no rate and no "
        "discount is drawn at random or counted in a finite horizon",
    )

    SLOW_MIXING = (
        21,
        "the chain all but falls apart: some states are left so rarely that rounding their bias "
        "hides the gain; if such rare moves don't matter, set them to 0 and pass multichain=True, "
        "or use float64",
    )

    BAD_RISK = (
        22,
        "a parameter of risk= is out of its range, or an interval holds no distribution; or the "
        "model has what risk= can't take: discounts above 1 for ever, or values of -inf with a "
        "measure that could avoid or add them",
    )
    UNSETTLED = (
        23,
        "under this risk no answer could be proved: the process may go on for ever, or for "
        "average reward fall into classes with different gains; use gamma < 1",
    )
    INFEASIBLE = 24, "no policy keeps within the budgets; raise them"
    BAD_BUDGET = 25, "a cost isn't finite, or lies on a terminal state, or a budget is NaN"

    def advice_in(self, dtype: Any) -> str:
        """The advice for a solve that ran in this precision."""
        return _IN_FLOAT64.get(self, self.advice) if dtype == np.float64 else self.advice

    @property
    def is_bad_input(self) -> bool:
        """Whether the input was at fault, not the solver."""
        return self.name.startswith("BAD") or self in (Status.NO_ACTION, Status.SEVERAL_CLASSES)


_IN_FLOAT64 = {
    Status.PRECISION: "rounding keeps the error bound above tol, even in double precision; pass a "
    "larger tol where the function takes one, or shorten the horizon",
    Status.SLOW_MIXING: Status.SLOW_MIXING.advice.removesuffix(", or use float64"),
    Status.OVERFLOW: "the values overflow; scale the rewards down",
}


class ConvergenceError(RuntimeError):
    """No answer could be certified. `solution` is the partial one, where there is one."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


class Check(NamedTuple):
    """One rule for input: where it is broken, and the words for one such place."""

    status: Status
    broken: Any
    describe: Callable[..., str]


def first_failure(*statuses: Any) -> Array:
    """The first status that is not CONVERGED."""
    *earlier, result = (lax.convert_element_type(status, np.int32) for status in statuses)
    for status in reversed(earlier):
        result = lax.select(status != 0, status, result)
    return result


def status_if(broken: Any, status: Status) -> Array:
    """`status` if anything is broken."""
    return lax.select(anywhere(broken), np.int32(status), np.int32(0))


def is_among(status: Array, *statuses: Status) -> Array:
    """Whether a status is one of these."""
    return (np.int32(sum(1 << code for code in statuses)) >> status) & 1 == 1


def status_of(checks: Iterable[Check]) -> Array:
    """The status of the first check that fails. Works on traced values."""
    checks = list(checks)
    found = any_of(*(check.broken for check in checks))
    return first_failure(
        *(status_if(x, check.status) for x, check in zip(found, checks, strict=True)), 0
    )


def enforce(checks: Iterable[Check]) -> None:
    """Raise for the first check that fails. Needs concrete values."""
    for check in checks:
        broken = np.asarray(check.broken)
        if broken.any():
            place = np.unravel_index(broken.argmax(), broken.shape)
            others = f" ({broken.sum() - 1} more like it)" if broken.sum() > 1 else ""
            raise ValueError(check.describe(*map(int, place)) + others)


def raise_for(
    status: Array, inputs: Any, checks: Callable[[], list[Check]], dtype: Any = None
) -> None:
    """In a plain call, turn a failure into an error. Under a transformation, do nothing."""
    if is_concrete(status, inputs) and (code := status.item()):
        reason = Status(code)
        if reason.is_bad_input:
            enforce(checks())
        raise (ValueError if reason.is_bad_input else ConvergenceError)(reason.advice_in(dtype))
