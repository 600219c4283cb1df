"""Single steps, for users' own algorithms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_floats
from jaxdp.core.status import Check, first_failure, raise_for, status_of
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_policy, as_values, policy_checks
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import effective
from jaxdp.operators.risk_setup import Risk
from jaxdp.risk.measure import Measure
from jaxdp.solvers.arguments import model_of
from jaxdp.xla.calculus import spoiled
from jaxdp.xla.reductions import best, first_true


def q_values(mdp: MDP, v: ArrayLike, gamma: ArrayLike, *, risk: Measure | None = None) -> Array:
    """`R + gamma * P v`, `[S, A]`: -inf if forbidden, and in a terminal state its worth.

    Args:
        v: Any values, `[S]`.
        mdp, gamma, risk: As in `solve`.
    """
    return _step(mdp, v, Parameters.of(gamma, None), None, risk)[0]


def bellman(
    mdp: MDP,
    v: ArrayLike,
    gamma: ArrayLike,
    policy: ArrayLike | None = None,
    *,
    temperature: ArrayLike | None = None,
    risk: Measure | None = None,
) -> Array:
    """One sweep of the Bellman optimality equation.

    Args:
        v: Any values, `[S]`.
        policy: Sweep this policy's expectation equation instead; int `[S]` or float `[S, A]`.
        mdp, gamma, temperature, risk: As in `solve`.
    """
    return _step(mdp, v, Parameters.of(gamma, temperature), policy, risk)[1]


def greedy(q: ArrayLike) -> Array:
    """The best action in each state. Ties, to within rounding, go to the lowest index.

    Args:
        q: Action values, whose last axis is the action.
    """
    q = as_floats(q, "q")
    if q.ndim == 0:
        raise ValueError("q must have an axis of actions, as in q[s, a]")
    return _greedy(q)


@jax.jit
def _greedy(q: Array) -> Array:
    rows = q.reshape(-1, q.shape[-1])
    top = best(rows)[0]
    slack = 4 * jnp.finfo(q.dtype).eps * jnp.where(jnp.isfinite(top), abs(top), 0)
    actions = jnp.where(jnp.isnan(rows).any(1), -1, first_true(rows >= (top - slack)[:, None]))
    return actions.reshape(q.shape[:-1])


def _checks(model: Model, v: Array, parameters: Parameters, policy: Array | None) -> list[Check]:
    rules = [] if policy is None else policy_checks(policy, model.rewards, model.idle)
    rules += parameters.risk_checks(model, (model.ended(v) == -jnp.inf).any())
    return parameters.checks() + rules


def _step(mdp: MDP, v: Any, parameters: Parameters, policy: Any, risk: Any) -> tuple[Array, Array]:
    model = model_of(mdp)
    S, A = model.rewards.shape
    v, parameters = as_values(v, S, "v"), parameters.replace(risk=Risk.of(risk, mdp))
    policy = None if policy is None else as_policy(policy, S, A)
    q, value, status = _back_up(model, v, parameters, policy)
    raise_for(
        status,
        (model, parameters, policy),
        lambda: model.checks() + _checks(model, v, parameters, policy),
    )
    return q, value


@jax.jit
def _back_up(model: Model, v: Array, parameters: Parameters, policy: Array | None) -> Any:
    dtype = model.rewards.dtype
    operator = parameters.operator(model, None if policy is None else effective(policy, model))
    q = operator.q_of_any(model.ended(v.astype(dtype)))
    value = operator.selection.choose(q).value
    status = first_failure(model.status, status_of(_checks(model, v, parameters, policy)))
    value = jnp.where(jnp.isnan(q).any(1), jnp.nan, value)
    return *spoiled((model.ended_q(q), model.with_terminal_values(value)), status == 0), status
