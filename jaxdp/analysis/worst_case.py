"""The model that a measure of risk plans for."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.status import first_failure, raise_for, status_of
from jaxdp.core.tree import Tree
from jaxdp.model.checked import Model
from jaxdp.model.checks import as_values, value_checks
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.sparse import Sparse
from jaxdp.model.transitions import Transitions
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.risk_setup import Risk
from jaxdp.operators.risky import Risky
from jaxdp.risk.measure import Measure
from jaxdp.solvers.arguments import model_of
from jaxdp.xla.calculus import spoiled


def worst_case(mdp: MDP, v: ArrayLike, gamma: ArrayLike, risk: Measure) -> MDP:
    """The model in which every pair has the row that `risk` picks for it, given the values v.

    At a solution's v, its policy earns v in this model. `Entropic` is the exception: its values
    also count the divergence of each row, over the aversion.

    >>> mdp = jaxdp.MDP([[[0.5, 0.5]], [[0.5, 0.5]]], [0.0, 1.0])
    >>> jaxdp.worst_case(mdp, [0.0, 1.0], 0.9, jaxdp.risk.L1(0.5)).P[0, 0].tolist()
    [0.75, 0.25]

    Args:
        v: Any values, `[S]`; usually a solution's.
        mdp, gamma, risk: As in `solve`.
    """
    if risk is None:
        raise ValueError("risk must be a measure, such as jaxdp.risk.L1(0.1), not None")
    model, v = model_of(mdp), as_values(v, mdp.num_states, "v")
    parameters = Parameters.of(gamma, None).replace(risk=Risk.of(risk, mdp))
    P, outcomes, R, error, status = _reweighted(model, parameters, v)
    raise_for(
        status, (model, parameters, v), lambda: model.checks() + _checks(model, parameters, v)
    )
    P = Sparse(P.successors, P.probabilities, P.spill) if isinstance(P, Sparse) else P.P
    changed = Tree.replace(mdp, R=R, reward_error=error, normalize=False)
    return changed.stored_as(P, outcomes)


def _checks(model: Model, parameters: Parameters, v: Array) -> list:
    v = model.ended(v)
    has_ruin = (v == -jnp.inf).any()
    return parameters.checks() + parameters.risk_checks(model, has_ruin) + value_checks(v, "v")


@jax.jit
def _reweighted(
    model: Model, parameters: Parameters, v: Array
) -> tuple[Transitions, OutcomeRewards | None, Array, Array | None, Array]:
    status = first_failure(model.status, status_of(_checks(model, parameters, v)))
    risky, R = parameters.operator(model).expectation, model.rewards
    assert isinstance(risky, Risky)
    v = model.ended(jnp.where(v == -jnp.inf, 0, v).astype(R.dtype))
    P, outcomes, error = risky.worst_case(v), None, model.reward_error
    if risky.rows.outcomes:
        listed = risky.rows_at(v).reweighted(lambda row: row.rewards, None)
        outcomes = OutcomeRewards.from_entries(listed)
        R, error = outcomes.means(P, R, P)
    return P, outcomes, spoiled(R, status == 0), error, status
