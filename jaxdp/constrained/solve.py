"""The most reward within budgets: check, generate policies, mix them, and evaluate the mixture."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.constrained.generation import Search, generate
from jaxdp.constrained.lagrangian import Lagrangian
from jaxdp.constrained.master import NOISE
from jaxdp.constrained.solution import ConstrainedSolution
from jaxdp.core.inputs import as_floats, number
from jaxdp.core.rounding import LENIENCY, default_tolerance, least_size, roundoff
from jaxdp.core.status import Check, Status, enforce, first_failure, status_if, status_of
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.criteria.criterion import Criterion
from jaxdp.criteria.discounted import Discounted
from jaxdp.criteria.total import Total
from jaxdp.driver.dead_ends import without_dead_ends
from jaxdp.driver.problem import Problem
from jaxdp.methods.inexact import InexactPolicyIteration
from jaxdp.model.checked import Model
from jaxdp.model.checks import start_checks, used_pairs
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.folds import normalised
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import as_probs
from jaxdp.solvers.arguments import model_of, start_of
from jaxdp.solvers.infinite import ends_of, posed
from jaxdp.xla.arrays import contract
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.calculus import nan_derivatives, spoiled, with_derivative_of
from jaxdp.xla.reductions import anywhere, best

MAX_ITERATIONS = 10_000
MOST_BUDGETS = 256
PIT = 2  # a terminal state's cost beyond this many times any other was meant to be paid
SHARES = 8  # of `tol`: each of the gap, the solves and the evaluations may take one


def solve_constrained(
    mdp: MDP,
    gamma: ArrayLike,
    costs: ArrayLike,
    budgets: ArrayLike,
    start: ArrayLike,
    *,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike = MAX_ITERATIONS,
) -> ConstrainedSolution:
    """The most reward from `start`, with each expected discounted cost within its budget.

    >>> mdp = jaxdp.MDP([[[0, 1], [0.5, 0.5]], [[0, 1], [0, 1]]], [[1, 2], [0, 0]], terminal=[1])
    >>> best = jaxdp.solve_constrained(mdp, 1.0, [[[0, 1], [0, 0]]], [1.0], start=0)
    >>> round(float(best.value), 3), round(float(best.multipliers[0]), 3)
    (2.5, 1.5)

    Args:
        mdp: One model.
        gamma: At 1, only policies that are sure to end count.
        costs: `[K, S, A]` or `[K, S]`. With rates they are per unit of time, as R is.
        budgets: `[K]`; inf leaves a cost free. For one budget, both may do without that axis.
        start: A state or a distribution. The best policy depends on it.
        tol: The `error_bound` to reach. By default the value is within about sqrt(eps) of the size
            of its terms. No cost exceeds its budget by more than that, whatever the `tol`.
        max_iterations: Give up after this many unconstrained solves.
    """
    model, criterion = _ending(model_of(mdp), Parameters.of(gamma, None))
    share = None if tol is None else number(tol, "tol") / SHARES
    problem = posed(
        InexactPolicyIteration(), model, gamma, {"tol": share, "strict": False}, criterion
    )
    cap = number(max_iterations, "max_iterations")
    may_ban = not is_concrete(budgets) or bool((np.asarray(budgets) == 0).any())
    task = Task(problem, *_tables(mdp, costs, budgets), start_of(mdp, start), cap, may_ban)
    solution = _solve(task)
    if not is_concrete(solution.status, task):
        return solution
    if Status(solution.status.item()).is_bad_input:
        enforce(model.checks() + task.checks())
    return solution.check()


def _ending(model: Model, parameters: Parameters) -> tuple[Model, Criterion | None]:
    """The model, and if gamma may be 1, the criterion under which its policies must end."""
    if model.timing and model.timing.discount is not None:
        return model, None
    if parameters.is_one:
        model, ends = ends_of(model)
        return model.ending(ends, model.terminal_value), Total(ends=ends)
    if parameters.delta is None and model.terminal is not None and model.timing is None:
        return model, Total(ends=model.terminal, may_discount=True)
    return model, Discounted()


def _tables(mdp: MDP, costs: Any, budgets: Any) -> tuple[Array, Array]:
    """The costs as `[K, S, A]`, and the budgets as they were given."""
    costs, budgets = (
        as_floats(*x).astype(mdp.R.dtype) for x in ((costs, "costs"), (budgets, "budgets"))
    )
    if budgets.ndim > 1 or not 0 < budgets.size <= MOST_BUDGETS:
        raise ValueError(
            f"budgets must be from 1 to {MOST_BUDGETS} numbers, not of shape {budgets.shape}; for "
            "several sets of them, use jax.vmap"
        )
    given, (S, A), K = costs.shape, mdp.R.shape, budgets.size
    if (K == 1 and given[:1] != (1,)) or (given == (S, A) and not budgets.ndim):
        costs = costs[None]
    if isinstance(mdp.P, Exogenous) and costs.ndim > 3:
        costs = jax.vmap(mdp.P.by_pair)(costs)
    if costs.shape not in ((K, S, A), (K, S)):
        raise ValueError(
            f"costs must have shape {(K, S, A)} or {(K, S)}, a table for each budget, not {given}"
        )
    return (costs if costs.ndim == 3 else jnp.broadcast_to(costs[..., None], (K, S, A))), budgets


class Task(Tree):
    """One call of `solve_constrained`."""

    problem: Problem
    costs: Array
    budgets: Array
    start: Array
    max_iterations: Any
    may_ban: bool = static()

    def with_bans(self) -> tuple[Problem, Array]:
        """A budget of 0 on a cost that is never negative forbids pairs. Gives which budgets do."""
        problem, budgets = self.problem, self.budgets.ravel()
        if not self.may_ban:
            return problem, jnp.zeros(budgets.shape, bool)
        model = problem.model
        costs = jnp.where(used_pairs(model.rewards, model.terminal)[None], self.costs, 0)
        is_ban = (budgets == 0) & (costs >= 0).all((1, 2))
        is_banned = (is_ban[:, None, None] & (costs > 0)).any(0)
        rewards = jnp.where(is_banned, -jnp.inf, model.rewards)
        return problem.replace(model=model.replace(rewards=rewards, dead_ends=True)), is_ban

    def checks(self) -> list[Check]:
        """The rules for everything but the model."""
        model, costs, budgets = self.problem.model, self.costs, self.budgets.ravel()

        def bad_cost(k: int, s: int, a: int) -> str:
            return (
                f"state {s}, action {a}: costs[{k}] is {costs[k, s, a]} there; it must be finite, "
                "and to forbid an action use the model's mask="
            )

        def never_paid(k: int, s: int, a: int) -> str:
            return (
                f"state {s}, action {a}: costs[{k}] is {costs[k, s, a]} there, but the state is "
                "terminal, so that would never be paid; charge each pair its chance of entering "
                "the state, times gamma and that cost"
            )

        used = used_pairs(model.rewards, model.terminal)
        usual = jnp.where(used[None], abs(costs), 0).max((1, 2), keepdims=True)
        is_pit = model.terminal is not None and model.terminal[None, :, None] & (
            abs(costs) > PIT * usual
        ) & jnp.isfinite(costs)
        bad_cap = jnp.logical_not(self.max_iterations >= 0)
        return [
            *self.problem.checks(),
            *start_checks(self.start, len(used)),
            Check(Status.BAD_BUDGET, used[None] & ~jnp.isfinite(costs), bad_cost),
            Check(Status.BAD_BUDGET, jnp.asarray(is_pit), never_paid),
            Check(Status.BAD_BUDGET, jnp.isnan(budgets), lambda k: f"budgets[{k}] is NaN; use inf"),
            Check(Status.BAD_LIMIT, bad_cap, lambda: Status.BAD_LIMIT.advice),
        ]


class Mixture(NamedTuple):
    """The randomised policy, its reward and costs, and the multipliers."""

    probs: Array
    totals: Array
    multipliers: Array


@jax.jit
def _solve(task: Task) -> ConstrainedSolution:
    status = first_failure(task.problem.model.status, status_of(task.checks()))
    problem, is_ban = task.with_bans()
    problem, trapped = without_dead_ends(problem.in_effect())
    model, budgets = problem.model, task.budgets.ravel()
    law = normalised(as_probs(task.start, model.rewards[:, 0]))
    is_hopeless = anywhere(budgets == -jnp.inf) | (
        trapped is not None and anywhere(trapped & (law > 0))
    )
    status = first_failure(status, status_if(is_hopeless, Status.INFEASIBLE))

    # A cost with no budget is only evaluated.
    is_free, used = jnp.isinf(budgets) | is_ban, used_pairs(model.rewards, model.terminal)
    whole = Lagrangian.of(problem, task.costs, jnp.where(is_free, 1, budgets), law, used)
    tables = jnp.where(jnp.append(False, is_free)[:, None, None], 0, whole.tables)
    lagrangian = whole.replace(tables=tables)

    workspace = 8 * whole.tables.size * whole.tables.dtype.itemsize
    inputs = lagrangian, whole.tables, task.max_iterations, status
    search, found, bound, status = in_chunks(_find, workspace, rereads=True)(
        *lax.stop_gradient(inputs)
    )

    ok = status == 0
    moving = nan_derivatives(_mixture(lagrangian, whole, search, ok), ok)
    probs, totals, multipliers = jax.tree.map(with_derivative_of, found, moving)
    if trapped is not None:  # the policy never goes there, but must take an action of the model's
        allowed = as_probs(best(task.problem.model.R)[1], probs)
        probs = jnp.where(trapped[:, None], allowed, probs)
    if task.may_ban:
        multipliers = jnp.where(is_ban, jnp.inf, multipliers)
        slope = (
            jnp.where(is_ban & ok, jnp.inf, 0).astype(budgets.dtype) * jnp.where(is_ban, budgets, 0)
        ).sum()
        totals = totals.at[0].add(with_derivative_of(jnp.zeros_like(slope), slope))
    probs, totals, multipliers = spoiled((probs, totals, multipliers), ok)
    at_start = model.with_terminal_values(jnp.zeros_like(law))
    return ConstrainedSolution(
        value=totals[0] + contract("s,s->", law, at_start),
        probs=probs,
        costs=totals[1:].reshape(task.budgets.shape),
        multipliers=multipliers.reshape(task.budgets.shape),
        error_bound=bound,
        status=status,
        iterations=search.iterations,
    )


def _find(
    lagrangian: Lagrangian, tables: Array, max_iterations: Any, status: Array
) -> tuple[Search, Mixture, Array, Array]:
    """Everything that has no derivative. The last two are the error bound and the status."""
    settings, dtype = lagrangian.problem.settings, tables.dtype
    tol, u, tolerance = jnp.asarray(settings.tol, dtype), roundoff(dtype), default_tolerance(dtype)
    cap = jnp.minimum(jnp.asarray(max_iterations, float), np.iinfo(np.int32).max // 2)
    search = generate(lagrangian, tol, cap.astype(jnp.int32), status)
    master, weights = search.master, jnp.maximum(search.vertex.weights, 0)
    probs = _probs(search, weights, search.visits[jnp.maximum(master.policies, 0)], tables[0])
    sizes = master.mixed(master.sizes, weights) * search.units
    prices = abs(search.weights)

    def evaluate(asked: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        table, tol = asked
        solved = lagrangian.solve(table, search.status, probs, tol=tol, has_tol=tol > 0)
        return solved.value, solved.error_bound, solved.failure

    # A cost that has no part in the bound is found to the default tolerance.
    tols = jnp.minimum(tol / (len(prices) * prices), tolerance / SHARES * sizes)
    totals, errors, failures = lax.map(evaluate, (tables, jnp.where(prices > 0, tols, 0)))

    # From above there is the duality gap. From below, what going over a budget may have earned.
    size = contract("k,k->", prices, sizes)
    over = jnp.where(prices[1:] > 0, totals[1:] - lagrangian.budgets, 0)
    gap = search.ceiling.value - totals[0]
    stolen = 2 * contract("k,k->", prices[1:], jnp.maximum(over + errors[1:], 0))
    bound = (
        jnp.maximum(gap + search.ceiling.error, stolen) + errors[0] + (len(prices) + 3) * u * size
    )

    is_limited = abs(lagrangian.tables[1:]).max((1, 2)) > 0
    allowed = tolerance * sizes + NOISE * u * search.units
    is_kept = ~is_limited | (totals[1:] - lagrangian.budgets <= allowed[1:])
    # The costs' worth may dwarf the reward, and so may its rounding. The reward may also be 0.
    doubt = abs(gap) + contract("k,k->", prices[1:], jnp.maximum(over, 0)) + NOISE * u * size
    is_near = doubt <= LENIENCY * tolerance * jnp.maximum(sizes[0], search.units[0] / LENIENCY)
    is_near = jnp.where(settings.has_tol, bound <= SHARES * tol, is_near)
    missed = status_if(~(is_kept.all() & is_near), Status.PRECISION)
    # Prices on costs that are never negative make no loop pay. They can only round its cost away.
    is_lost = (
        (search.status == Status.UNBOUNDED) & (search.iterations > 1) & (tables[1:] >= 0).all()
    )
    status = first_failure(
        status_if(is_lost, Status.PRECISION), search.status, failures.max(), missed
    )
    bound = jnp.where((status == 0) | (status == Status.PRECISION) & (bound >= 0), bound, jnp.inf)
    return search, Mixture(probs, totals, search.multipliers), bound, status


def _probs(search: Search, weights: Array, visits: Array, like: Array) -> Array:
    """The policy whose visits are the weighted sum of the basis's."""
    places = search.master.policies
    policies = jax.vmap(as_probs, (0, None))(search.policies[jnp.maximum(places, 0)], like)
    visits = (
        with_derivative_of(jnp.maximum(visits, 0), visits)
        * jnp.where(places >= 0, weights, 0)[:, None]
    )
    pairs, states = contract("js,jsa->sa", visits, policies), visits.sum(0)[:, None]
    is_met = states > least_size(like.dtype)
    return jnp.where(is_met, pairs / jnp.where(is_met, states, 1), as_probs(search.last, like))


def _mixture(lagrangian: Lagrangian, whole: Lagrangian, search: Search, ok: Array) -> Mixture:
    """The answer as a function of the inputs, given the basis. Only derivatives are computed."""
    master, K = search.master, search.master.budgets
    places = jnp.maximum(master.policies, 0)
    policies, status = search.policies[places], jnp.where(ok, 0, search.status | 1)
    visits = jax.vmap(lagrangian.visits, (0, None))(policies, status)[0]
    visits = with_derivative_of(jnp.where(ok, search.visits[places], 0), visits)

    origin, units = jnp.pad(lagrangian.budgets, (1, 0)), jnp.where(ok, search.units, 1)[:, None]
    totals = (jax.vmap(lagrangian.totals)(policies, visits)[0].T - origin[:, None]) / units
    # The master of the basis alone, or of a harmless one.
    own = jnp.where(master.policies >= 0, 2 * K + jnp.arange(K + 1, dtype=jnp.int32), master.basis)
    master = master.replace(
        totals=with_derivative_of(jnp.where(ok, master.totals[:, places], 0), totals),
        basis=jnp.where(ok, own, jnp.append(jnp.arange(K), 2 * K).astype(jnp.int32)),
        allowance=jnp.where(ok, master.allowance, 0),
        is_feasible=jnp.bool_(True),
    )
    weights, prices = master.vertex()
    reported = master.mixed(jax.vmap(whole.totals)(policies, visits)[0].T, weights)
    value = units[0] * master.mixed(master.totals, weights)[0]
    return Mixture(
        _probs(search, weights, visits, whole.tables[0]),
        jnp.concatenate([value, reported[1:]]),
        prices[:-1] * units[0] / units[1:, 0],
    )
