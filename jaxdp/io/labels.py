"""The names that a user gave to states and actions, and results under those names."""

from typing import Any, NamedTuple

import numpy as np

from jaxdp.core.optional import require
from jaxdp.driver.solution import Solution
from jaxdp.model.computed import Computed
from jaxdp.model.mdp import MDP


class Labels(NamedTuple):
    """What the numbers of a model stand for.

    Attributes:
        states: A pandas Index. State s is `states[s]`, and `states.get_loc(label)` is its number.
        actions: A pandas Index. Action a in state s is `actions[choices[s, a]]`.
        choices: Int `[S, A]`. `choices[s, a]` is a, except in a large model whose states share
            few of their actions: there each state numbers its own, and -1 fills the rest.
        batch: A pandas Index of the members of a batch, or None.
    """

    states: Any
    actions: Any
    choices: np.ndarray
    batch: Any = None


def labelled(mdp: MDP, labels: Labels) -> MDP:
    """Keep labels beside a new model. As a field, they would make each table compile afresh."""
    vars(mdp)["_labels"] = labels
    return mdp


def labels(mdp: MDP) -> Labels:
    """The labels of a model's states and actions.

    Args:
        mdp: From `from_table`, `read_csv`, `from_samples` or `explore`; or from `from_function`,
            whose labels are the points of its grids.
    """
    if "_labels" not in vars(mdp) and isinstance(mdp.P, Computed):
        states, actions = (
            list(np.ndindex(grid)) if isinstance(grid, tuple) else range(grid)
            for grid in mdp.P.grids
        )
        choices = np.broadcast_to(np.arange(len(actions)), (len(states), len(actions)))
        labelled(mdp, Labels(states, actions, choices))
    if "_labels" not in vars(mdp):
        raise ValueError(
            "this model has no labels; pass the very one that from_table, read_csv, from_samples "
            "or explore returned, since labels don't survive jit, vmap, stack, replace or to_dense;"
            " for one from arrays, use pandas.DataFrame({'value': sol.v, 'action': sol.policy})"
        )
    # Only now is pandas needed.
    found = vars(mdp)["_labels"]
    found = found._replace(states=as_index(found.states), actions=as_index(found.actions))
    return vars(labelled(mdp, found))["_labels"]


def as_index(values: Any) -> Any:
    """A pandas Index, in which a tuple is one label, and 1 doesn't become 1.0."""
    pd = require("pandas")
    if isinstance(values, pd.Index | range):
        return values if isinstance(values, pd.Index) else pd.Index(values)
    is_uniform = set(map(type, values)) in ({int}, {float}, {str})
    return pd.Index(values if is_uniform else np.fromiter(values, object), tupleize_cols=False)


def to_frame(mdp: MDP, solution: Solution, *, per_action: bool = False) -> Any:
    """A solution as a DataFrame of each state's value and action.

    A terminal state has no action, nor has one that can't avoid a dead end.

    Args:
        mdp: A model with `labels`.
        solution: Its batch axes and its time become outer levels of the index.
        per_action: Give the q and the probability of every allowed action instead.
    """
    pd, names = require("pandas"), labels(mdp)
    v, S = np.asarray(solution.v), len(names.states)
    if v.shape[-1] != mdp.num_states:
        raise ValueError(
            f"the solution has {v.shape[-1]} states, but the model has {mdp.num_states}"
        )
    # The members of a table's batch share their terminal states.
    acts = np.ones(S, bool) if mdp.terminal is None else ~np.ravel(mdp.terminal)[:S]
    is_whole = names.actions.dtype.kind == "i"  # in pandas' own type, those too can be missing
    actions = pd.array(names.actions, "Int64" if is_whole else None)

    if per_action:
        probs, q = (np.asarray(x)[..., :S, :] for x in (solution.probs, solution.q))
        kept = (q != -np.inf) & acts[:, None] & (names.choices >= 0)
        *_, state, slot = np.nonzero(kept)
        index = _index(names, q.shape[:-2], solution).repeat(kept.sum(-1).ravel())
        action = actions.take(names.choices[state, slot])
        columns = {"action": action, "q": q[kept], "probability": probs[kept]}
        return pd.DataFrame(columns, index).set_index("action", append=True)

    v, policy = v[..., :S], np.asarray(solution.policy)[..., :S]
    if policy.shape != v.shape:  # nothing is chosen at the horizon
        policy = np.concatenate([policy, np.full_like(v[..., :1, :], -1, int)], axis=-2)
    is_doomed = (v == -np.inf) & mdp.dead_ends
    chosen = np.where(acts & (policy >= 0) & ~is_doomed, names.choices[np.arange(S), policy], -1)
    columns = {"value": v.ravel(), "action": actions.take(chosen.ravel(), allow_fill=True)}
    if solution.gain is not None:
        gain = np.asarray(solution.gain)
        gain = gain[..., :S] if gain.ndim > solution.status.ndim else gain[..., None]
        columns["gain"] = np.broadcast_to(gain, v.shape).ravel()
    return pd.DataFrame(columns, _index(names, v.shape[:-1], solution))


def _index(names: Labels, leading: tuple[int, ...], solution: Solution) -> Any:
    """The states, under a level for each batch axis and for time."""
    pd, batch = require("pandas"), solution.status.shape
    levels = [pd.RangeIndex(size, name=f"axis_{axis}") for axis, size in enumerate(batch)]
    if names.batch is not None and batch.count(len(names.batch)) == 1:
        levels[batch.index(len(names.batch))] = names.batch.rename("model")
    levels += [pd.RangeIndex(size, name="step") for size in leading[len(batch) :]]
    states = names.states.rename("state")
    return pd.MultiIndex.from_product([*levels, states]) if levels else states
