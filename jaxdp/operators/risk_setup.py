"""A user's measure of risk, fitted to a model and checked against it."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxdp.core.inputs import as_floats, switch
from jaxdp.core.status import Check, Status
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.model.arguments import as_transitions, wrapped
from jaxdp.model.checked import Model
from jaxdp.model.checks import used_pairs
from jaxdp.model.dense import Dense
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.ragged import Ragged
from jaxdp.model.sparse import Sparse
from jaxdp.model.split import Split
from jaxdp.model.transitions import Transitions
from jaxdp.operators.discount import Discount
from jaxdp.operators.risky import Risky
from jaxdp.operators.rows import Row, Rows
from jaxdp.risk.measure import Measure
from jaxdp.xla.calculus import with_derivative_of
from jaxdp.xla.rows import row_least

HARMLESS = 0.5  # stands for a parameter that breaks its rule, as in a pair that is never used


class Risk(Tree):
    """A measure whose parameters are arrays, and the rewards of the model's outcomes.

    Attributes:
        keeps_support: Whether the measure is known to reach the next states that P does, no more.
    """

    measure: Measure
    outcomes: OutcomeRewards | None
    keeps_support: bool = static()

    @classmethod
    def of(
        cls, measure: Any, mdp: MDP, has_own_rewards: bool = True, P: Transitions | None = None
    ) -> Self | None:
        """From the user's argument. A finite horizon may have other rewards, or another P."""
        if measure is None:
            return None
        if not isinstance(measure, Measure):
            raise TypeError(f"risk must be a measure, such as jaxdp.risk.L1(0.1), not {measure!r}")
        for name in "optimistic", "anywhere":
            switch(getattr(measure, name), name)
        if mdp.has_rates:
            raise ValueError(
                "risk= weighs a step's next states, but with rates its time is uncertain too; "
                "uniformise the model, and pass that"
            )
        if measure.is_by_outcome and P is not None:
            raise ValueError(
                "these bounds take the place of P in every step, so leave out transitions="
            )
        outcomes, P = mdp.outcome_rewards if has_own_rewards else None, _listed(P or wrapped(mdp.P))
        if measure.is_by_outcome and outcomes and outcomes.source:
            raise ValueError("this model's outcomes are a sparse one's; use mdp.to_sparse()")
        fit = _by_outcome if measure.is_by_outcome else _by_pair
        fitted = {name: fit(x, name, P, mdp.R) for name, x in measure.parameters().items()}
        risk = cls(measure.replace(**fitted), outcomes, not measure.anywhere)
        if not measure.is_by_outcome:
            return risk
        with jax.core.eval_context():  # now, even inside a caller's jit
            keeps = is_concrete(risk, mdp) and bool(_keeps_support(risk, mdp.model()))
        return risk.replace(keeps_support=keeps)

    def rows(self, model: Model, gamma: Array) -> Rows:
        """The model's rows, with the measure as it was given."""
        outcomes, (S, A) = self.outcomes, model.rewards.shape
        P = (outcomes and outcomes.source) or _listed(model.stored)
        P = jax.tree.map(lax.optimization_barrier, P)  # or XLA computes on it as it compiles
        means = jnp.where(jnp.isfinite(model.rewards), model.rewards, 0) if outcomes else None
        rows = Rows(P, self.measure, gamma, outcomes, means, None, (S, A))
        tables = [gamma, *([] if self.measure.is_by_outcome else jax.tree.leaves(self.measure))]
        if not isinstance(P, Exogenous) or P.weights is not None or any(x.ndim for x in tables):
            return rows
        # All that matters is then the next level and the shock, and those make a state.
        states, Z = jnp.arange(S, dtype=jnp.int32)[:, None], P.num_shocks
        levels = jnp.arange(A, dtype=jnp.int32)[None] if P.choices is None else P.choices
        shared = jnp.clip(levels * Z + states % Z, 0, S - 1)
        return rows.replace(P=P.replace(choices=states // Z), shared=shared, shape=(S, 1))

    def expectation(self, model: Model, discount: Discount) -> tuple[Risky, Array, Array | None]:
        """The operator's expectation, its R, and the error of that in roundoffs."""
        gamma, R = discount.gamma, model.R
        gamma = with_derivative_of(jnp.where(abs(gamma) < jnp.inf, gamma, HARMLESS), gamma)
        rows = self.replace(measure=_harmless(self.measure)).rows(model, gamma)
        band = model.stored.banded(len(R)) if self.keeps_support else None
        risky = Risky(
            model.is_normalized,
            rows=rows,
            paid=None,
            terminal=model.terminal,
            terminal_value=model.terminal_value,
            band=band,
            keeps_support=self.keeps_support,
        )
        if not (self.outcomes or risky.has_offsets):
            return risky, R, model.reward_error

        used, error = used_pairs(R, model.terminal), model.reward_error
        if self.outcomes:
            # What all outcomes pay goes into R, so that no reward cancels another.
            least, most = lax.stop_gradient(risky).fixed().rows.table(_reward_range)
            paid = jnp.clip(0, least, most)
            risky, R, error = risky.replace(paid=paid), jnp.where(used, paid, R), abs(paid)
        fixed = lax.stop_gradient(risky).fixed()
        size = fixed.rows.table(lambda row: -row_least(-abs(fixed.offsets(row)), row.support))
        if rows.measure.anywhere and model.terminal_value is not None:
            size += lax.stop_gradient(gamma * abs(model.terminal_value).max())
        size *= 2 * risky.error(model.stored)
        return risky, R, jnp.where(used, size if error is None else size + error, 0)

    def checks(self, model: Model, has_ruin: Array | bool) -> list[Check]:
        """The rules for the measure. The values `has_ruin` if some may be -inf."""
        used, measure = used_pairs(model.rewards, model.terminal), self.measure
        if measure.is_by_outcome:
            rules = _outcome_checks(self.rows(model, jnp.ones((), model.rewards.dtype)), used)
        else:
            rules = [_pair_check(measure, holds, words, used) for holds, words in measure.rules()]
        if has_ruin is False:
            return rules
        is_lenient = (
            has_ruin
            & used
            & jnp.logical_not(measure.is_averse & (measure.fears_the_worst and self.keeps_support))
        )
        return [*rules, Check(Status.BAD_RISK, is_lenient, lambda *_: AVOIDS_RUIN)]


AVOIDS_RUIN = (
    "with dead ends or values of -inf, risk= must be pessimistic, fear the worst, and keep to P's "
    "successors; or give those states a finite, low value"
)


def _listed(P: Transitions) -> Transitions:
    """With a row of its own for every pair."""
    P = P.P if isinstance(P, Split) else P
    P = P.padded() if isinstance(P, Ragged) else P
    return P.replace(order=None, band=None) if isinstance(P, Sparse) else P


def _by_pair(values: Any, name: str, P: Transitions, R: Array) -> Array:
    """A number, `[S, 1]` or `[S, A]`."""
    values = P.by_pair(values) if isinstance(P, Exogenous) else values
    table = as_floats(values, name).astype(R.dtype)
    if table.shape not in ((), R.shape, R.shape[:1]):
        raise ValueError(
            f"{name} must be one number, or have shape {R.shape[:1]} or {R.shape}, not "
            f"{table.shape}; for several measures, use jax.vmap"
        )
    return table[:, None] if table.ndim == 1 else table


def _by_outcome(values: Any, name: str, P: Transitions, R: Array) -> OutcomeRewards:
    """An entry for each of P's, in the record that lines those up."""
    parts = values if isinstance(values, list | tuple) else [values]
    if isinstance(P, Sparse) and (isinstance(values, Sparse) or scipy.sparse.issparse(parts[0])):
        own: Any = as_transitions(values, name).astype(R.dtype)
        if not OutcomeRewards.from_entries(own).fit(P, own):
            raise ValueError(f"{name} must store the same entries as P, explicit zeros included")
        return OutcomeRewards.from_entries(own)
    stored = None
    if isinstance(P, Dense):
        stored = P.P
    elif isinstance(P, Sparse) and P.spill is None:
        stored = P.probabilities
    elif isinstance(P, Exogenous) and P.weights is None and len(P.chains) == 1:
        stored = P.chains[0]
    if stored is None:
        raise ValueError(
            f"this P has no one array of probabilities for {name} to be shaped like; use "
            "risk.Linf(radius), or mdp.to_dense()"
        )
    table = as_floats(values, name).astype(R.dtype)
    if table.shape != stored.shape:
        raise ValueError(
            f"{name} must have the shape of the stored probabilities, {stored.shape}, not "
            f"{table.shape}"
        )
    return OutcomeRewards(table)


@jax.jit
def _keeps_support(risk: Risk, model: Model) -> Array:
    rows = risk.rows(model, jnp.ones((), model.rewards.dtype))
    differs = rows.table(lambda row: (row.support != (row.p > 0)).any())
    return ~(differs & used_pairs(model.rewards, model.terminal)).any()


def _harmless(measure: Measure) -> Measure:
    """With no parameter that could put NaN into the derivatives of other pairs or members."""
    if measure.is_by_outcome or not measure.rules():
        return measure
    holds = jnp.stack(jnp.broadcast_arrays(*(holds for holds, _ in measure.rules()))).all(0)
    return jax.tree.map(
        lambda x: with_derivative_of(*jnp.broadcast_arrays(jnp.where(holds, x, HARMLESS), x)),
        measure,
    )


def _reward_range(row: Row) -> tuple[Array, Array]:
    assert row.rewards is not None
    return row_least(row.rewards, row.support), -row_least(-row.rewards, row.support)


def _said(words: str, parameters: dict[str, Any]) -> str:
    return words.format(**{name: f"{float(x):.7g}" for name, x in parameters.items()})


def _pair_check(measure: Measure, holds: Array, words: str, used: Array) -> Check:
    def describe(*pair: int) -> str:
        own = jax.tree.map(lambda x: np.broadcast_to(x, used.shape)[pair or (0, 0)], measure)
        place = "state {}, action {}: ".format(*pair) if pair else ""
        return place + _said(words, own.parameters())

    return Check(Status.BAD_RISK, ~holds & used if holds.ndim else ~holds, describe)


def _outcome_checks(rows: Rows, used: Array) -> list[Check]:
    S = rows.shape[0]

    def rules(row: Row) -> list[tuple[Array, str]]:
        is_state = (row.successors >= 0) & (row.successors < S)
        return [*row.measure.rules(), (is_state | ~row.support, "there is no such state")]

    def describe(state: int, action: int) -> str:
        pair = (state, action) if rows.shared is None else (rows.shared[state, action], 0)
        row = rows.row(*map(jnp.int32, pair))
        holds, words = next(rule for rule in rules(row) if not rule[0].all())
        k = int(holds.argmin())
        outcome = f", next state {row.successors[k]}" if holds.ndim else ""
        own = {name: x[k] for name, x in row.measure.parameters().items()}
        return f"state {state}, action {action}{outcome}: {_said(words, own)}"

    holds = rows.table(lambda row: jnp.stack([holds.all() for holds, _ in rules(row)]).all())
    return [Check(Status.BAD_RISK, used & ~holds, describe)]
