"""Transitions in which the action sets one part of the state and Markov shocks move the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_indices, as_probabilities
from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import is_concrete
from jaxdp.model import shocks
from jaxdp.model.folds import (
    Fold,
    Terms,
    audit_rows,
    finish,
    fold_last,
    fold_listed,
    shares,
    weighted,
)
from jaxdp.model.shocks import rank
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.xla.arrays import pick
from jaxdp.xla.thresholds import FEW_SUCCESSORS

AtLevel = Callable[[Array], Array]  # from a table [Z, N] to its entry for each pair, [S, A]


class Exogenous(Transitions):
    """In place of P: state (i, z) has index `i * Z + z`. The action sets i, and chance moves z.

    Args:
        shock: `shock[z, z']`; or a tuple of independent chains, of which the last varies fastest
            in z. Their joint matrix is never formed.
        choices: `[S, A]`: action a in state s makes i equal to `choices[s, a]`; by default, to a.
        weights: With these, both are `[S, A, K]`, and i becomes `choices[s, a, k]` with
            probability `weights[s, a, k]`; see `lottery`. `[S, K]` stands for one action.
    """

    shock: Array | tuple[Array, ...]
    choices: Array | None = None
    weights: Array | None = None

    def __init__(
        self,
        shock: ArrayLike | Sequence[ArrayLike],
        choices: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        chains = shocks.as_chains(shock)
        tables = _as_tables(choices, weights, chains)
        own_axes = [2] * len(chains) + [1 + len(tables)] * len(tables)
        arrays = _in_one_batch([*chains, *tables], own_axes)
        choices, weights, *_ = *arrays[len(chains) :], None, None
        shock = tuple(arrays[: len(chains)]) if len(chains) > 1 else arrays[0]
        vars(self).update(shock=shock, choices=choices, weights=weights)

    @property
    def chains(self) -> shocks.Chains:
        """The shocks, however many."""
        return self.shock if isinstance(self.shock, tuple) else (self.shock,)

    @property
    def num_shocks(self) -> int:
        """Z."""
        return shocks.joint_size(self.chains)

    @property
    def width(self) -> int:
        return self.num_shocks * (1 if self.weights is None else self.weights.shape[-1])

    @property
    def error(self) -> float:
        parts = self.chains if self.weights is None else (*self.chains, self.weights)
        return sum(mean_error(part.shape[-1]) for part in parts)

    @property
    def is_costly(self) -> bool:
        return False

    def layout(self) -> tuple[tuple[int, ...], int | None, int | None]:
        batch = self.chains[0].shape[:-2]
        S, A = (None, None) if self.choices is None else self.choices.shape[len(batch) :][:2]
        return batch, S, A

    def check_size(self, S: int, A: int) -> None:
        """Refuse a number of states or actions that doesn't fit the shock."""
        Z = self.num_shocks
        if S % Z:
            raise ValueError(
                f"{S} states are not a multiple of the {Z} shocks; R must be [N * Z, A]"
            )
        if self.choices is None and A * Z != S:
            raise ValueError(
                f"action a makes i = a, so {S // Z} levels need {S // Z} actions, not {A}; "
                "pass Exogenous(shock, choices) for another rule"
            )

    def by_pair(self, table: Any) -> Any:
        """A table `[i, z, a]` as `[S, A]`. Any other is left as it is."""
        return _with_flat_states(table, self.chains, 1)

    def by_state_or_pair(self, table: Any, pairs: tuple[int, ...]) -> Any:
        """Likewise, and a table `[i, z]` as `[S]`, in a model whose R has the shape `pairs`."""
        table = self.by_pair(table)
        if table is None or len(pairs) != 2 or rank(table) < 2 or np.shape(table) == pairs:
            return table
        return _with_flat_states(table, self.chains, 0)

    def _levels(self, states: int) -> Array:
        """The next levels of each pair, `[S, A, K]`."""
        if self.choices is None:
            N = states // self.num_shocks
            return jax.lax.broadcasted_iota(jnp.int32, (states, N, 1), 1)
        return self.choices[..., None] if self.weights is None else self.choices

    def audit(self, states: int) -> list[Array]:
        def worse(a: Array, b: Array) -> Array:
            """Each part must sum to 1 by itself, whatever their product does."""
            return jnp.where(jnp.isnan(a) | (abs(a - 1) > abs(b - 1)), a, b)

        levels, N = self._levels(states), states // self.num_shocks
        weights = self.weights
        weights = jnp.ones(levels.shape, self.chains[0].dtype) if weights is None else weights
        total, negative, stray = audit_rows(levels, weights, N)
        totals = shocks.jointly([chain.sum(1) for chain in self.chains], worse)
        negatives = shocks.jointly([(chain < 0).any(1) for chain in self.chains], jnp.logical_or)
        totals, negatives = (jnp.tile(x, N)[:, None] for x in (totals, negatives))
        return [worse(total, totals), negative | negatives, stray]

    def normalized(self) -> Transitions:
        shock, weights = jax.tree.map(shares, (self.shock, self.weights))
        return self.replace(shock=shock, weights=weights)

    def _over_levels(self, outcome: Callable[[AtLevel], list[Array]], how: Fold) -> list[Array]:
        """Fold over the next levels, given the terms at any one of them."""

        def at(levels: Array | None) -> list[Array]:
            def entries(table: Array) -> Array:
                Z, N = table.shape
                if levels is None:
                    return jnp.tile(table, (N, 1))
                z = jnp.arange(N * Z, dtype=jnp.int32)[:, None] % Z
                return table.at[z, levels].get(mode="clip", wrap_negative_indices=False)

            return outcome(entries)

        levels, p = self.choices, self.weights
        if levels is None or p is None:
            return at(levels)
        if p.shape[-1] > FEW_SUCCESSORS:
            return finish(fold_last(p, jax.vmap(at, 2, 2)(levels), how), how)
        outcomes = [weighted(p[..., k], at(levels[..., k]), how) for k in range(p.shape[-1])]
        return finish(fold_listed(outcomes, how), how)

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        if how != "change":
            ahead = shocks.most_ahead if how == "max" else shocks.mean_ahead
            tables = [ahead(self.chains, x) for x in terms(None, v)]
            return self._over_levels(lambda at: list(map(at, tables)), how)

        # The way from (i, z) to (i', z') goes through (i', z).
        rest = shocks.changes_ahead(self.chains, terms, v)
        by_shock = v.reshape(-1, self.num_shocks).T

        def along_the_way(at: AtLevel) -> list[Array]:
            return [x + at(y) for x, y in zip(terms(v[:, None], at(by_shock)), rest, strict=True)]

        return self._over_levels(along_the_way, how)

    def stay(self, states: int) -> Array:
        Z, dtype = self.num_shocks, self.chains[0].dtype
        own = jnp.arange(states, dtype=jnp.int32)[:, None, None] // Z
        same = (self._levels(states) == own).astype(dtype)
        p = jnp.ones_like(same) if self.weights is None else self.weights
        (keeps_level,) = finish(fold_last(p, [same], "mean"), "mean")
        keeps_shock = shocks.jointly([jnp.diagonal(shares(chain)) for chain in self.chains])
        return keeps_level * jnp.tile(keeps_shock, states // Z)[:, None]

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        Z = self.num_shocks
        levels = jnp.atleast_1d(action if self.choices is None else self.choices[state, action])
        p = shocks.joint_row(self.chains, state % Z)
        successors = shocks.jointly([levels * Z, jnp.arange(Z, dtype=jnp.int32)], jnp.add)
        if self.weights is None:
            return successors, p
        return successors, shocks.jointly([self.weights[state, action], p])

    def restrict(self, policy: Array) -> Transitions:
        if policy.ndim == 2:
            return Followed(self, policy)
        if self.choices is None:
            return self.replace(choices=policy[:, None])
        tables = jax.tree.map(lambda x: pick(x, policy)[:, None], (self.choices, self.weights))
        return self.replace(choices=tables[0], weights=tables[1])

    def sole_successor(self) -> Array | None:
        if self.width > 1 or self.choices is None:
            return None
        return self._levels(len(self.choices))[:, 0, 0]


def _as_tables(choices: Any, weights: Any, chains: shocks.Chains) -> list[Array]:
    """The choices and the weights, or as many of them as there are."""
    if choices is None:
        if weights is not None:
            raise ValueError("weights need choices, as in Exogenous(shock, *lottery(grid, x))")
        return []
    if isinstance(choices, tuple) and [_is_fractional(x) for x in choices] == [False, True]:
        raise ValueError("a lottery is two arguments: Exogenous(shock, *lottery(grid, x))")
    if _is_fractional(choices):
        raise ValueError(
            "choices must be integers, the numbers of levels; for amounts that fall between the "
            "points of a grid, use Exogenous(shock, *jaxdp.lottery(grid, amounts))"
        )
    tables = [as_indices(choices, "choices")]
    if weights is not None:
        tables.append(as_probabilities(weights, "weights"))
        if tables[0].shape != tables[1].shape or not tables[0].size:
            shapes = " and ".join(str(x.shape) for x in tables)
            raise ValueError(f"choices and weights must both have shape [S, A, K], not {shapes}")
        tables = [x[:, None] if x.ndim == 2 else x for x in tables]
    if tables[0].ndim <= len(tables):
        form = "[S, A]" if weights is None else "[S, A, K]"
        raise ValueError(f"choices must have shape {form}, not {tables[0].shape}")
    return [_with_flat_states(x, chains, len(tables), may_be_batch=True) for x in tables]


def _is_fractional(values: Any) -> bool:
    values = np.asarray(values) if is_concrete(values) and not hasattr(values, "dtype") else values
    return jnp.issubdtype(jnp.result_type(*jax.tree.leaves(values)), jnp.floating)


def _with_flat_states(
    table: Any, chains: shocks.Chains, other_axes: int, may_be_batch: bool = False
) -> Any:
    """A table with one axis for the states, if it has one for i and more for z."""
    forms = tuple(chain.shape[-1] for chain in chains), (shocks.joint_size(chains),)
    if table is None:
        return table
    shape = np.shape(table) if is_concrete(table) else jnp.asarray(table).shape
    end, least = len(shape) - other_axes, max(chain.ndim for chain in chains) - 2
    for first in range(least, max(least, may_be_batch) + 1):
        if shape[first + 1 : end] in forms:
            array = (
                table
                if hasattr(table, "shape")
                else (np if is_concrete(table) else jnp).asarray(table)
            )
            return array.reshape(*shape[:first], -1, *shape[end:])
    return table


def _in_one_batch(arrays: list[Array], own_axes: list[int]) -> list[Any]:
    """The arrays, with the batch axes of those that have some."""
    batches = [x.shape[:-rank] for x, rank in zip(arrays, own_axes, strict=True)]
    if len(set(batches) - {()}) > 1:
        raise ValueError(
            "the shocks, choices and weights must have the same batch axes or none, but their "
            f"shapes are {[x.shape for x in arrays]}"
        )
    batch = max(batches)
    return [
        x if own == batch else jnp.broadcast_to(x, batch + x.shape)
        for x, own in zip(arrays, batches, strict=True)
    ]
