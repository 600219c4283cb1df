"""Single steps, for users' own algorithms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.calculus import spoiled
from jaxdp.core.inputs import as_floats
from jaxdp.core.status import Check, first_failure, raise_for, status_of
from jaxdp.equation.choice import best_value, break_ties, choose, weigh
from jaxdp.equation.problem import action_values
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_policy, as_values, policy_checks
from jaxdp.model.mdp import MDP
from jaxdp.solvers.request import Scalars, effective, model_of


def q_values(mdp: MDP, v: ArrayLike, gamma: ArrayLike) -> Array:
    """`R + gamma * P v`, `[S, A]`: -inf for forbidden actions, and 0 in terminal states."""
    return _step(mdp, v, Scalars.of(gamma, None), None)[0]


def bellman(
    mdp: MDP,
    v: ArrayLike,
    gamma: ArrayLike,
    policy: ArrayLike | None = None,
    *,
    temperature: ArrayLike | None = None,
) -> Array:
    """One sweep of the Bellman optimality equation, or of a policy's expectation equation."""
    return _step(mdp, v, Scalars.of(gamma, temperature), policy)[1]


def greedy(q: ArrayLike) -> Array:
    """The best action in each state. Ties, to within rounding, go to the lowest index."""
    q = as_floats(q, "q")
    if q.ndim == 0:
        raise ValueError("q must have an axis of actions, as in q[s, a]")
    return _greedy(q)


@jax.jit
def _greedy(q: Array) -> Array:
    rows = q.reshape(-1, q.shape[-1])
    top = choose(rows, None)[0]
    slack = 4 * jnp.finfo(q.dtype).eps * jnp.where(jnp.isfinite(top), abs(top), 0)
    actions = jnp.where(jnp.isnan(rows).any(1), -1, break_ties(rows, top - slack))
    return actions.reshape(q.shape[:-1])


def _checks(model: Model, scalars: Scalars, policy: Array | None) -> list[Check]:
    rules = [] if policy is None else policy_checks(policy, model.rewards, model.terminal)
    return scalars.checks() + rules


def _step(mdp: MDP, v: Any, scalars: Scalars, policy: Any) -> tuple[Array, Array]:
    model = model_of(mdp)
    S, A = model.rewards.shape
    policy = None if policy is None else as_policy(policy, S, A)
    q, value, status = _back_up(model, as_values(v, S, "v"), scalars, policy)
    raise_for(
        status, (model, scalars, policy), lambda: model.checks() + _checks(model, scalars, policy)
    )
    return q, value


@jax.jit
def _back_up(model: Model, v: Array, scalars: Scalars, policy: Array | None) -> Any:
    dtype = model.rewards.dtype
    problem = scalars.problem(model)
    q = action_values(problem, model.ended(v.astype(dtype)), may_be_doomed=True)
    if policy is None:
        value = best_value(q, problem.temperature)
    else:
        value = weigh(q, effective(policy, model), problem.temperature)
    status = first_failure(model.status, status_of(_checks(model, scalars, policy)))
    value = jnp.where(jnp.isnan(q).any(1), jnp.nan, value)
    return *spoiled((model.ended_q(q), value), status == 0), status
