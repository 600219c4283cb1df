"""The infinite-horizon solvers: each names a method, and the pipeline does the rest."""

import math
from typing import Any, TypedDict, Unpack

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.core.inputs import count, number, refuse_oversize
from jaxdp.core.tree import is_concrete
from jaxdp.model.checks import as_policy, as_values
from jaxdp.model.mdp import MDP
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.method import Method
from jaxdp.solvers.pipeline import Request, fulfil
from jaxdp.solvers.request import Scalars, given, model_of
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.textbook import PolicyIteration, TruncatedPolicyIteration, ValueIteration

MAX_ITERATIONS = 10**7
FEW_ITERATIONS = 50  # a cap up to this asks for that very iterate


class Options(TypedDict, total=False):
    """The keyword arguments of every iterative solver.

    Attributes:
        temperature: Replace max by `t * logsumexp(q / t)`; for a given policy, add its entropy.
        tol: The `error_bound` to reach. By default about sqrt(eps) times the size of the values.
        max_iterations: Give up after this many.
        v0: The values to start from; also resumes a solve that was stopped.
        trace: Record this many iterates, the start included, in `Solution.trace`.
        strict: If false, a solve that misses `tol` returns its last iterate, with its bound.
        progress: Show a progress bar.
    """

    temperature: ArrayLike | None
    tol: ArrayLike | None
    max_iterations: ArrayLike | None
    v0: ArrayLike | None
    trace: int | None
    strict: bool
    progress: bool


def solve(mdp: MDP, gamma: ArrayLike, **options: Unpack[Options]) -> Solution:
    """The optimal values and policy, by the fastest method. gamma 1 means total reward.

    >>> mdp = jaxdp.MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[0, 0], [1, 0]])
    >>> jaxdp.solve(mdp, 0.5).policy.tolist()
    [1, 0]
    """
    return _run(Adaptive(), mdp, gamma, **options)


def evaluate(mdp: MDP, policy: ArrayLike, gamma: ArrayLike, **options: Unpack[Options]) -> Solution:
    """The values of a policy, int `[S]` or float `[S, A]`, by the fastest method."""
    return _run(Adaptive(), mdp, gamma, given(policy), **options)


def solve_average(
    mdp: MDP, *, policy: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """The best long-run reward per step, `.gain`, or that of `policy`; `.v` is the bias.

    `tol` and `error_bound` are about the gain, which must be the same from every state.
    """
    return _run(Adaptive(), mdp, 1.0, policy, None, True, **options)


def policy_evaluation(
    mdp: MDP,
    policy: ArrayLike,
    gamma: ArrayLike,
    *,
    in_place: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The textbook's sweeps of the Bellman expectation equation; `in_place` goes state by state."""
    return _run(ValueIteration(bool(in_place)), mdp, gamma, given(policy), **options)


def value_iteration(
    mdp: MDP, gamma: ArrayLike, *, in_place: bool = False, **options: Unpack[Options]
) -> Solution:
    """The textbook's sweeps of the Bellman optimality equation; `in_place` goes state by state."""
    return _run(ValueIteration(bool(in_place)), mdp, gamma, **options)


def policy_iteration(
    mdp: MDP, gamma: ArrayLike, *, policy0: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """The textbook's policy iteration: evaluate exactly, then improve.

    It starts from `policy0`, or from the policy that is greedy for `v0`. At gamma 1, states from
    which that policy never ends start with an action that does.
    """
    return _run(PolicyIteration(), mdp, gamma, None, policy0, **options)


def truncated_policy_iteration(
    mdp: MDP,
    gamma: ArrayLike,
    *,
    sweeps: ArrayLike,
    policy0: ArrayLike | None = None,
    in_place: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """Policy iteration with `sweeps` sweeps of evaluation per improvement; 1 is value iteration."""
    rounds: Any = count(sweeps, "sweeps", 1) if is_concrete(sweeps) else jnp.maximum(sweeps, 1)
    method = TruncatedPolicyIteration(rounds, bool(in_place))
    return _run(method, mdp, gamma, None, policy0, **options)


def _run(
    method: Method,
    mdp: MDP,
    gamma: Any,
    policy: Any = None,
    policy0: Any = None,
    average: bool = False,
    /,
    **options: Unpack[Options],
) -> Solution:
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise TypeError(f"unknown option {min(unknown)!r}; the common options are {known}")
    model = model_of(mdp)
    S, A = model.rewards.shape
    tol: Any = options.get("tol")
    cap: Any = options.get("max_iterations")
    v0, trace = options.get("v0"), options.get("trace")

    trace = 0 if trace is None else count(trace, "trace", 0)
    refuse_oversize(
        "the trace", (trace, S), model.rewards.dtype.itemsize + 4, "record fewer iterates"
    )
    cap = float(MAX_ITERATIONS) if cap is None else number(cap, "max_iterations")
    if tol is None:
        tol = -1.0  # a number, not None, so that giving one compiles nothing new
    else:  # a negative one turns into NaN, which fails its check
        tol = number(tol, "tol")
        tol = (
            (tol if tol >= 0 else math.nan)
            if isinstance(tol, float)
            else jnp.where(tol >= 0, tol, jnp.nan)
        )
    wants_iterate = (cap <= FEW_ITERATIONS) | ((tol == 0) & (cap < MAX_ITERATIONS))
    watch = (method.is_textbook & wants_iterate) * float(MAX_ITERATIONS) + (trace - 1)

    request = Request(
        model=model,
        scalars=Scalars.of(gamma, options.get("temperature")),
        method=method,
        policy=None if policy is None else as_policy(policy, S, A),
        policy0=None if policy0 is None else as_policy(policy0, S, A),
        v0=None if v0 is None else as_values(v0, S, "v0"),
        tol=tol,
        max_iterations=cap,
        watch=watch,
        strict=number(options.get("strict", True), "strict"),
        trace=trace,
        progress=bool(options.get("progress")),
        average=average,
    )
    return fulfil(request)
