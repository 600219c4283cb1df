"""The infinite-horizon solvers: each names a method, and the driver does the rest."""

from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.core.inputs import count, flag, number, refuse_oversize, switch
from jaxdp.core.rounding import Horizon
from jaxdp.core.tree import is_concrete
from jaxdp.criteria.average import Average
from jaxdp.criteria.criterion import Criterion
from jaxdp.criteria.discounted import Discounted
from jaxdp.criteria.total import Total
from jaxdp.driver import solve as driver
from jaxdp.driver.multichain import solve_multichain
from jaxdp.driver.plain import checked, solve_now
from jaxdp.driver.problem import Problem, Settings
from jaxdp.driver.solution import Solution
from jaxdp.graph.episodes import absorbing
from jaxdp.methods.inexact import InexactPolicyIteration
from jaxdp.methods.method import Method
from jaxdp.methods.textbook import PolicyIteration, TruncatedPolicyIteration, ValueIteration
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_policy, as_values
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.risk_setup import Risk
from jaxdp.operators.timed_steps import without_last_lumps
from jaxdp.risk.measure import Measure
from jaxdp.solvers.arguments import given, model_of
from jaxdp.xla.control import varying, when
from jaxdp.xla.reductions import anywhere

MAX_ITERATIONS = 10**7


class Options(TypedDict, total=False):
    """The keyword arguments of every iterative solver. `solve` says what each does."""

    temperature: ArrayLike | None
    risk: Measure | None
    tol: ArrayLike | None
    max_iterations: ArrayLike | None
    v0: ArrayLike | None
    trace: int | None
    strict: bool
    progress: bool


def solve(
    mdp: MDP, gamma: ArrayLike, *, must_end: bool = False, **options: Unpack[Options]
) -> Solution:
    """The optimal values and policy, by the fastest method.

    >>> mdp = jaxdp.MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[0, 0], [1, 0]])
    >>> jaxdp.solve(mdp, 0.5).policy.tolist()
    [1, 0]

    Args:
        mdp: One model. For a batch, use `jax.vmap`.
        gamma: The discount, from 0 to 1. At 1 the criterion is total reward.
        must_end: At gamma 1, only policies that are sure to reach a terminal state count, and a
            state with none is worth -inf. If the model declares none, absorbing states stand in.

    Options:
        temperature: Replace max by `t * logsumexp(q / t)`; for a given policy, add its entropy.
        risk: A measure from `jaxdp.risk`, to take in place of the mean over a step's outcomes.
        tol: The `error_bound` to reach. By default each value is within about sqrt(eps) of its
            own size, and each action is optimal to within rounding.
        max_iterations: Give up after this many.
        v0: The values to start from; also resumes a solve that was stopped.
        trace: Record this many iterates, the start included, in `Solution.trace`.
        strict: If false, a solve that misses `tol` returns its last iterate, with its bound.
            With `max_iterations`, a textbook solver then returns that very iterate.
        progress: Show a progress bar.
    """
    return _run(InexactPolicyIteration(), mdp, gamma, options, must_end=must_end)


def evaluate(
    mdp: MDP,
    policy: ArrayLike,
    gamma: ArrayLike,
    *,
    must_end: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The values of a policy, by the fastest method.

    Args:
        policy: Each state's action, int `[S]`, or the actions' probabilities, float `[S, A]`.
        must_end: At gamma 1, the value is -inf where the policy may never reach a terminal state.
        mdp, gamma, **options: As in `solve`.
    """
    return _run(
        InexactPolicyIteration(), mdp, gamma, options, policy=given(policy), must_end=must_end
    )


def solve_average(
    mdp: MDP,
    *,
    policy: ArrayLike | None = None,
    multichain: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The best long-run reward per step, `.gain`; `.v` is the bias.

    If the model has durations or rates, the gain is per unit of time.

    Args:
        policy: Evaluate this policy instead, as in `evaluate`.
        multichain: Let the gain differ between states. `.gain` is then `[S]`, and `.v` is the
            returned policy's bias, up to a constant in each recurrent class.
        mdp, **options: As in `solve`, but `tol` and `error_bound` are about the gain.
    """
    if isinstance(mdp, MDP) and mdp.terminal_value is not None:
        raise ValueError(
            "terminal_value is paid once, so it has no part in the average reward; "
            "use solve, or mdp.replace(terminal_value=None)"
        )
    if isinstance(mdp, MDP) and mdp.discount is not None:
        raise ValueError(
            "the average reward counts all times alike, so it has no use for the model's discount; "
            "use solve, or mdp.replace(discount=None)"
        )
    if isinstance(mdp, MDP) and mdp.dead_ends:
        raise ValueError(
            "the average reward is one gain for all states, so no state may be a dead end; use "
            "solve with gamma near 1, or build the model without the states that it finds are -inf"
        )
    model, risk = model_of(mdp), Risk.of(options.get("risk"), mdp)
    problem = posed(InexactPolicyIteration(), model, 1.0, options, Average(), policy, risk=risk)
    if not switch(multichain, "multichain"):
        return carried_out(problem)
    settings, is_soft = problem.settings, problem.parameters.temperature is not None
    refused = {
        "v0": settings.v0 is not None,
        "risk": risk,
        "trace": settings.trace,
        "progress": settings.progress,
    }
    for name, is_given in (refused | {"temperature": is_soft and policy is None}).items():
        if is_given:
            raise ValueError(f"multichain=True solves in several stages, and takes no {name}")
    return checked(solve_multichain(problem), problem)


def policy_evaluation(
    mdp: MDP,
    policy: ArrayLike,
    gamma: ArrayLike,
    *,
    in_place: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The textbook's sweeps of the Bellman expectation equation.

    Args:
        in_place: Sweep state by state, from the newest values.
        mdp, policy, gamma, **options: As in `evaluate`.
    """
    return _run(ValueIteration(bool(in_place)), mdp, gamma, options, policy=given(policy))


def value_iteration(
    mdp: MDP, gamma: ArrayLike, *, in_place: bool = False, **options: Unpack[Options]
) -> Solution:
    """The textbook's sweeps of the Bellman optimality equation.

    Args:
        in_place: Sweep state by state, from the newest values.
        mdp, gamma, **options: As in `solve`.
    """
    return _run(ValueIteration(bool(in_place)), mdp, gamma, options)


def policy_iteration(
    mdp: MDP, gamma: ArrayLike, *, policy0: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """The textbook's policy iteration: evaluate exactly, then improve.

    Args:
        policy0: The first policy; by default, the one that is greedy for `v0`. At gamma 1, states
            from which it never ends start with an action that does.
        mdp, gamma, **options: As in `solve`.
    """
    return _run(PolicyIteration(), mdp, gamma, options, policy0=policy0)


def truncated_policy_iteration(
    mdp: MDP,
    gamma: ArrayLike,
    *,
    sweeps: ArrayLike,
    policy0: ArrayLike | None = None,
    in_place: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """Policy iteration that evaluates each policy by a few sweeps.

    Args:
        sweeps: How many for each improvement; 1 is value iteration.
        policy0: The first policy; by default, the one that is greedy for `v0`.
        in_place: Sweep state by state, from the newest values.
        mdp, gamma, **options: As in `solve`.
    """
    rounds: Any = count(sweeps, "sweeps", 1) if is_concrete(sweeps) else jnp.maximum(sweeps, 1)
    method = TruncatedPolicyIteration(rounds, bool(in_place))
    return _run(method, mdp, gamma, options, policy0=policy0)


def _run(
    method: Method,
    mdp: MDP,
    gamma: Any,
    options: Options,
    *,
    policy: Any = None,
    policy0: Any = None,
    must_end: bool = False,
) -> Solution:
    model, criterion = model_of(mdp), None
    risk = Risk.of(options.get("risk"), mdp)
    if switch(must_end, "must_end"):
        if risk:
            raise ValueError("must_end takes no risk=, under which no policy may be sure to end")
        if is_concrete(gamma) and not Parameters.of(gamma, None).is_one:
            raise ValueError(f"must_end is for total reward, so gamma must be 1, not {gamma}")
        if mdp.discount is not None:
            raise ValueError("must_end is for total reward, so the model may have no discount=")
        model, ends = ends_of(model)
        criterion = Total(ends=ends)
    return carried_out(posed(method, model, gamma, options, criterion, policy, policy0, risk))


def ends_of(model: Model) -> tuple[Model, Array]:
    """The model for policies that must end, and the states in which they may."""
    model, pays = without_last_lumps(model)
    return model, _ends(model) & (pays ^ True)


@jax.jit
def _ends(model: Model) -> Array:
    """The terminal states; or, if there are none, the absorbing ones."""
    ends = jnp.zeros(len(model.rewards), bool) if model.terminal is None else model.terminal
    P, R = lax.stop_gradient((model.P, model.R))
    return when(~anywhere(ends), lambda _: absorbing(P, R), varying(ends, (P, R)))


def posed(
    method: Method,
    model: Model,
    gamma: Any,
    options: Options,
    criterion: Criterion | None = None,
    policy: Any = None,
    policy0: Any = None,
    risk: Risk | None = None,
) -> Problem:
    """The user's arguments, as the driver takes them."""
    parameters = Parameters.of(gamma, options.get("temperature"))
    settings = _settings(method, model, policy0, options)
    parameters = parameters.replace(is_average=isinstance(criterion, Average), risk=risk)
    # However short the horizon, a tight tol or a stalled textbook method needs the certificate.
    is_plain = not (settings.has_tol or method.is_textbook)
    parameters = parameters.with_horizon(model, Horizon.SHORT if is_plain else Horizon.MODERATE)
    criterion = criterion or (Total() if parameters.may_be_one else Discounted())
    policy = None if policy is None else as_policy(policy, *model.rewards.shape)
    return Problem(model, parameters, criterion, policy, settings).in_order()


def carried_out(problem: Problem) -> Solution:
    """Solve. A plain call raises on failure; a traced one reports it in the solution."""
    return solve_now(problem) if is_concrete(problem) else driver.solve(problem)


def _settings(method: Method, model: Model, policy0: Any, options: Options) -> Settings:
    """The options as data, so that a new tolerance or cap compiles nothing."""
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise TypeError(f"unknown option {min(unknown)!r}; the common options are {known}")
    (S, A), itemsize = model.rewards.shape, model.rewards.dtype.itemsize
    tol, cap, v0, trace = map(options.get, ("tol", "max_iterations", "v0", "trace"))
    rows = 0 if trace is None else count(trace, "trace", 0)
    refuse_oversize("the trace", (rows, S), itemsize + 4, "record fewer iterates")
    strict = flag(options.get("strict", True), "strict")
    return Settings(
        method=method,
        v0=None if v0 is None else as_values(v0, S, "v0"),
        policy0=None if policy0 is None else as_policy(policy0, S, A),
        tol=number(0 if tol is None else tol, "tol"),
        has_tol=tol is not None,
        max_iterations=number(MAX_ITERATIONS if cap is None else cap, "max_iterations"),
        wants_iterate=method.is_textbook and cap is not None and strict ^ True,  # it may be traced
        strict=strict,
        trace=rows,
        progress=bool(options.get("progress")),
    )
