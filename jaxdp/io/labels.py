"""The names that a table gave its states and actions, and results under those names."""

from typing import Any, NamedTuple

import numpy as np

from jaxdp.core.optional import require
from jaxdp.driver.solution import Solution
from jaxdp.model.mdp import MDP


class Labels(NamedTuple):
    """What the numbers of a model from a table stand for.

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
    """The labels of a model that `from_table` or `read_csv` returned."""
    if "_labels" not in vars(mdp):
        raise ValueError(
            "this model has no labels; pass the very one that from_table or read_csv returned, "
            "since labels don't survive jit, vmap, stack, replace or to_dense"
        )
    return vars(mdp)["_labels"]


def to_frame(mdp: MDP, solution: Solution, *, per_action: bool = False) -> Any:
    """A solution as a DataFrame of each state's value and action, under the table's labels.

    Batch axes and time are outer levels of the index. A terminal state has no action, nor has one
    that can't avoid a dead end. `per_action=True` gives the q and the probability of every allowed
    action instead.
    """
    pd, names = require("pandas"), labels(mdp)
    v, S = np.asarray(solution.v), len(names.states)
    if v.shape[-1] != mdp.num_states:
        raise ValueError(
            f"the solution has {v.shape[-1]} states, but the model has {mdp.num_states}"
        )
    # The members of a table's batch share their terminal states.
    acts = np.ones(S, bool) if mdp.terminal is None else ~np.ravel(mdp.terminal)[:S]
    actions = pd.array(names.actions)  # integers too can then be missing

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
        columns["gain"] = np.repeat(np.asarray(solution.gain), S)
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
