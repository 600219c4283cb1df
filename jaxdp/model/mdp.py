"""The MDP that users build."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import MAX_BYTES, as_floats, as_owned, refuse_oversize, switch
from jaxdp.core.status import enforce
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.model.arguments import as_transitions, model_fields, wrapped
from jaxdp.model.checked import Model
from jaxdp.model.computed import Computed, over_pairs
from jaxdp.model.dense import Dense
from jaxdp.model.masks import Mask
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.prizes import without_prizes
from jaxdp.model.ragged import Ragged
from jaxdp.model.shocks import rank
from jaxdp.model.sparse import Searchable, Sparse
from jaxdp.model.timing import Timing
from jaxdp.model.transitions import Transitions
from jaxdp.xla.batching import for_members

AS_THEY_ARE = "solvers take sparse, exogenous and function models as they are"
NEW_RATES = "new jumps would keep the old durations; for other rates, call from_rates again"
# Whatever P and R become:
KEPT = "terminal", "terminal_value", "start", "counts", "dead_ends", "normalize"


class MDP(Tree):
    """A finite Markov decision process, as an immutable pytree.

    Args:
        P: `P[s, a, s']`, or a `Sparse` or `Exogenous` in its place. Leading axes are batch axes.
        R: Rewards `R[s, a]`, which are maximised; -inf forbids an action. One model may also
            have `R[s]`, or with a dense P, `R[s, a, s']`; `.R` is then their mean.
        mask: Bool `[S, A]`; false forbids an action. It is folded into `.R`, as -inf.
        terminal: Bool `[S]`, or state numbers. The episode ends there, whatever their rows say.
        terminal_value: What terminal states are worth, a number or `[S]`; 0 by default.
        dead_ends: Allow states with no action. They are worth -inf while steps remain, and so
            are the states that can't avoid them.
        normalize: Divide each row of P by its total: for counts, or rounded figures.
        discount: `[S]` or `[S, A]`: a step discounts by gamma times this. It may exceed 1.
        duration: `[S]` or `[S, A]`: a step takes this time, and discounts by gamma to that power.
            Its reward comes at its start. A gain and `stationary` are then per unit of time.
        start: A start distribution `[S]`, kept for the caller's use.
        counts: From `from_samples`: how often each pair was seen, `[S, A]`. Likewise only kept.
        reward_error: For rewards that were computed: their error `[S, A]`, in units of roundoff.
        outcome_rewards: For importers: the rewards of which R is the mean.

    One concrete model is checked here, and a fault raises `ValueError`. A batch or a traced model
    is checked when it is solved, and a fault fails that member alone.
    """

    P: Any
    R: Array
    terminal: Array | None = None
    start: Array | None = None
    reward_error: Array | None = None
    terminal_value: Array | None = None
    given_mask: Mask | None = None
    outcome_rewards: OutcomeRewards | None = None
    timing: Timing | None = None
    counts: Array | None = None
    dead_ends: bool = static(default=False)
    normalize: bool = static(default=False)
    _state_rewards = None  # R[s], if so given; no field, so the pytree's structure is the same

    def __init__(
        self,
        P: Any,
        R: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        terminal: ArrayLike | Sequence[int] | None = None,
        terminal_value: ArrayLike | None = None,
        dead_ends: bool = False,
        normalize: bool = False,
        discount: ArrayLike | None = None,
        duration: ArrayLike | None = None,
        start: ArrayLike | None = None,
        counts: ArrayLike | None = None,
        reward_error: Array | None = None,
        outcome_rewards: OutcomeRewards | None = None,
        _timing: Timing | None = None,  # tables from `replace` or `from_rates`
        _replaces: Array | None = None,  # the rewards of the model whose `replace` is calling
    ) -> None:
        dead_ends, normalize = switch(dead_ends, "dead_ends"), switch(normalize, "normalize")
        with jax.ensure_compile_time_eval():
            fields = model_fields(
                P,
                R,
                mask=mask,
                terminal=terminal,
                terminal_value=terminal_value,
                start=start,
                reward_error=reward_error,
                outcome_rewards=outcome_rewards,
                normalize=normalize,
                replaces=_replaces,
                timing=_timing,
                tables={"discount": discount, "duration": duration},
            )
            fields["counts"] = None if counts is None else as_owned(counts)
            if rank(R) == 1:
                fields["_state_rewards"] = as_floats(R, "R").astype(fields["R"].dtype)
        if counts is not None and fields["counts"].shape != fields["R"].shape:
            raise ValueError(f"counts must have shape {fields['R'].shape}, not {np.shape(counts)}")
        vars(self).update(fields, dead_ends=dead_ends, normalize=normalize)
        if self.R.ndim == 2 and is_concrete(self):
            with jax.core.eval_context():  # now, even inside a caller's jit
                self._check_now()

    def _check_now(self) -> None:
        model = self.model()
        if model.status:
            enforce(model.checks())
        if model.has_nan and not isinstance(self.P, Computed):
            # NaN in an ignored row would spoil the products that derivatives take with P.
            vars(self)["P"] = jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), self.P)
            model = self.model()
        # Not a field: JAX drops it whenever it rebuilds the pytree, perhaps around other arrays.
        vars(self)["_model"] = model

    def model(self) -> Model:
        """The form that solvers take."""
        if "_model" in vars(self):
            return vars(self)["_model"]
        if self.R.ndim < 2:
            raise ValueError("vmap mapped over the states of one model; give it in_axes=None")
        if self.R.ndim > 2:
            raise ValueError(
                f"this MDP is a batch of shape {self.R.shape[:-2]}; map over it, as in "
                "jax.vmap(jaxdp.solve, (0, None))(mdp, gamma)"
            )
        if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(self)):
            raise ValueError(
                "this MDP is sharded over explicit mesh axes; use jaxdp.split_states(mdp, mesh), "
                "or a mesh with axis_types=jax.sharding.AxisType.Auto"
            )
        ends, x = self.terminal, self.terminal_value
        x = None if x is None or ends is None else jnp.where(ends, x, 0)
        P, order = wrapped(self.P), None
        if isinstance(P, Searchable):
            P, order = P.replace(order=None), P.valid_order()
        facts = self.dead_ends, self.normalize or self.has_rates
        model = Model(P, self.R, ends, self.reward_error, x, order, self.timing, *facts)
        return model.audited()

    @property
    def num_states(self) -> int:
        """S."""
        return self.R.shape[-2]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.R.shape[-1]

    @property
    def mask(self) -> Array:
        """Which actions are allowed, `[S, A]`."""
        return ~jnp.isneginf(self.R)

    @property
    def discount(self) -> Array | None:
        """What each step discounts by beside gamma, if the model says."""
        return None if self.timing is None else self.timing.discount

    @property
    def duration(self) -> Array | None:
        """The time that each step takes, if the model says; for one from rates, its mean."""
        return None if self.timing is None else self.timing.mean_duration

    @property
    def has_rates(self) -> bool:
        """Whether the model is from `from_rates`."""
        return self.timing is not None and self.timing.rate is not None

    @property
    def explicit_mask(self) -> Array | None:
        """The `mask` that the model was given, if any: no new rewards allow what it forbids."""
        if self.given_mask is None:
            return None
        with jax.ensure_compile_time_eval():
            return self.mask if self.given_mask.table is None else self.given_mask.table

    def replace(self, **changes: Any) -> "MDP":
        """A new model, with some of the constructor's arguments changed.

        New rewards keep the forbidden actions forbidden, unless there is a new P or mask too. If
        they have -inf entries of their own, only an explicit `mask` still forbids more.
        A new P that lists the same outcomes keeps their rewards, and `.R` is their new mean.
        """
        if self.has_rates and "P" in changes:
            raise ValueError(NEW_RATES)
        fields = {name: getattr(self, name) for name in KEPT}
        fields["P"], mask = wrapped(self.P), self.explicit_mask
        if self.timing:
            dropped = changes.keys() & {"discount", "duration"}
            timing = self.timing.replace(**dict.fromkeys(dropped))
            if self.has_rates and "lump" in changes:
                timing = timing.replace(lump=changes.pop("lump"))
            fields["_timing"] = timing.replace(is_tame=False) if dropped else timing
        if isinstance(changes.get("P"), Sparse) and isinstance(self.P, Sparse | Ragged):
            old = self.P.padded() if isinstance(self.P, Ragged) else self.P
            changes["P"] = changes["P"].with_structure_of(old)
        if "R" not in changes:
            if "P" in changes:
                with jax.ensure_compile_time_eval():
                    normalize = (fields | changes)["normalize"]
                    changes["P"] = as_transitions(changes["P"], "P", normalize)
            R, error, outcomes = self.rewards_under(changes.get("P"))
            fields |= {"R": R, "reward_error": error, "outcome_rewards": outcomes, "mask": mask}
        elif not changes.keys() & {"P", "mask"}:
            fields |= {"mask": mask, "_replaces": self.R}
        if "R" in changes and not changes.keys() & {"P", "terminal", "terminal_value"}:
            changes["R"] = self._without_new_prizes(changes["R"])
        mdp = MDP(**(fields | changes))
        if self._state_rewards is not None and "R" not in changes:
            is_suspect = bool(changes.keys() & {"terminal", "terminal_value"})
            mdp._take_state_rewards(self._state_rewards, is_suspect)
        # `scan` and `cond` need the same structure, so what is now forbidden stands for the mask.
        if self.given_mask and self.given_mask.table is None and not is_concrete(mdp.R):
            vars(mdp)["given_mask"] = self.given_mask
        return mdp

    def _take_state_rewards(self, R: Array, is_suspect: bool) -> None:
        """Keep an old model's `R[s]`. A prize on a new terminal state raises, or makes R NaN."""
        vars(self)["_state_rewards"] = R
        has_no_worth = self.terminal is not None and self.terminal_value is None
        if not (is_suspect and has_no_worth and self.R.ndim == 2):
            return
        with jax.ensure_compile_time_eval():
            R = without_prizes(R, wrapped(self.P), self.num_actions, self.terminal)
        if not is_concrete(R):
            vars(self).pop("_model", None)
            vars(self)["R"] = jnp.where(jnp.isnan(R)[:, None], jnp.nan, self.R)

    def _without_new_prizes(self, R: Any) -> Any:
        """New rewards, in which a prize must not give way to the old `terminal_value`."""
        x = self.terminal_value
        if x is None or x.ndim > 1 or (by_state := as_floats(R, "R")).shape != x.shape:
            return R
        P, by_state = wrapped(self.P), by_state.astype(x.dtype)
        return without_prizes(by_state, P, self.num_actions, self.terminal, x)

    def rewards_under(self, P: Transitions | None) -> tuple[Array, Any, OutcomeRewards | None]:
        """R, its error and the rewards of outcomes, under other transitions, if any.

        Those may have a leading axis of time.
        """
        outcomes, old = self.outcome_rewards, wrapped(self.P)
        if P is None or outcomes is None:
            return self.R, self.reward_error, outcomes
        if not outcomes.fit(old, P):
            warnings.warn(
                "the new transitions don't list the model's outcomes, so each action keeps only "
                "its mean reward under the old ones; give rewards too, to say what they should be",
                stacklevel=3,
            )
            return self.R, self.reward_error, None
        members = self.R.ndim - 2
        means = functools.partial(for_members(OutcomeRewards.means, members), outcomes, old, self.R)
        R, error = for_members(means, len(P.layout()[0]) - members)(P.astype(self.R.dtype))
        return R, error, outcomes

    def to_sparse(self, max_bytes: int = MAX_BYTES) -> "MDP":
        """The same model with its transitions tabulated as `Sparse`."""
        if isinstance(self.P, Sparse):
            return self
        if isinstance(self.P, Ragged):
            return self.stored_as(self.P.padded(), self.outcome_rewards)
        P, outcomes = self.model().stored, self.outcome_rewards
        if outcomes and outcomes.source:
            return self.stored_as(outcomes.source, outcomes.replace(source=None))
        if isinstance(P, Dense) and is_concrete(P):
            sparse = Sparse.from_scipy(scipy.sparse.csr_array(np.asarray(P.P).reshape(-1, P.width)))
            return self.stored_as(sparse, outcomes and outcomes.gathered(sparse))
        shape = self.num_states, self.num_actions, P.width
        itemsize = self.R.dtype.itemsize * (2 if outcomes else 1) + 4
        refuse_oversize("a sparse P", shape, itemsize, AS_THEY_ARE, max_bytes)
        sparse = Sparse(*tabulated(P, shape, dense=False))
        return self.stored_as(sparse, outcomes and outcomes.tabulated(P, shape))

    def to_dense(self, max_bytes: int = MAX_BYTES) -> "MDP":
        """The same model with its transitions as the array `P[s, a, s']`."""
        if not isinstance(self.P, Transitions):
            return self
        shape = self.num_states, self.num_actions, self.num_states
        refuse_oversize("a dense P", shape, self.R.dtype.itemsize, AS_THEY_ARE, max_bytes)
        # Two outcomes with one next state may pay differently, so their list is kept.
        listed = self.to_sparse(max_bytes) if self.outcome_rewards else self
        outcomes = listed.outcome_rewards and listed.outcome_rewards.replace(source=listed.P)
        return self.stored_as(tabulated(listed.model().stored, shape, dense=True), outcomes)

    def stored_as(self, P: Any, outcome_rewards: OutcomeRewards | None) -> "MDP":
        """The same model, given its transitions and the rewards of outcomes in another form."""
        return Tree.replace(self, P=P, outcome_rewards=outcome_rewards).replace()

    def __repr__(self) -> str:
        if getattr(self.R, "ndim", 0) < 2:  # JAX also fills pytrees with placeholders
            return f"MDP(P={self.P!r}, R={self.R!r})"
        kind = type(wrapped(self.P)).__name__.lower()
        parts = [
            f"{self.num_states:,} states, {self.num_actions:,} actions, {kind}, {self.R.dtype}"
        ]
        parts += [f"batch {self.R.shape[:-2]}"] * (self.R.ndim > 2)
        parts += ["with terminal states"] * (self.terminal is not None)
        parts += ["with dead ends"] * self.dead_ends
        tables = ("discount", "duration", "rate") if self.timing else ()
        parts += [f"with {name}s" for name in tables if getattr(self.timing, name) is not None]
        return f"MDP({', '.join(parts)})"


@functools.partial(jax.jit, static_argnames=("shape", "dense"))
def tabulated(P: Transitions, shape: tuple[int, int, int], dense: bool) -> Any:
    """The array `P[s, a, s']`, or the next states and probabilities of every row."""

    def dense_row(state: Array, action: Array) -> Array:
        successors, p = P.row(state, action)
        return jnp.zeros(shape[0], p.dtype).at[successors].add(p, mode="drop")

    return over_pairs(dense_row if dense else P.row, shape)
