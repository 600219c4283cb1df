"""Models in the shapes of protocols: lists of pairs, with a question about a goal."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

import jaxdp


class Protocol(NamedTuple):
    """Action `actions[i]` in state `states[i]` moves by row i of P, and pays `rewards[i]`.

    `kind` is Pmax or Pmin, for the chance of `goal` before `avoid`; Rmax or Rmin, for the reward
    until `goal`; or LRAmax, for the long-run average.
    """

    states: np.ndarray
    actions: np.ndarray
    P: scipy.sparse.csr_array
    rewards: np.ndarray
    goal: np.ndarray
    avoid: np.ndarray
    kind: str = "Pmax"
    horizon: int = 0
    initial: int = -1
    reference: float | None = None

    @property
    def sign(self):
        return -1 if self.kind.endswith("min") else 1

    def mdp(self):
        terminal = self.goal if self.kind[0] == "R" else None
        R = self.sign * self.rewards
        return jaxdp.from_pairs(self.states, self.actions, self.P, R, terminal=terminal)

    def answer(self, mdp):
        """For each state."""
        if self.kind == "LRAmax":
            return jaxdp.solve_average(mdp, multichain=True).gain
        if self.kind[0] == "R":
            v = jaxdp.solve(mdp, 1.0, must_end=self.sign < 0).v
            return v if self.sign > 0 else -v
        timed = {"horizon": self.horizon, "first_only": True} if self.horizon else {}
        return jaxdp.reach(mdp, self.goal, avoid=self.avoid, minimize=self.sign < 0, **timed).v

    def shuffled(self, rng):
        """The same model, with its states numbered at random."""
        new = rng.permutation(len(self.goal))
        old, rows = np.argsort(new), np.lexsort((self.actions, new[self.states]))
        return self._replace(
            states=new[self.states][rows],
            actions=self.actions[rows],
            P=self.P[rows][:, old],
            rewards=self.rewards[rows],
            goal=self.goal[old],
            avoid=self.avoid[old],
            initial=new[self.initial],
        )


def read(path):
    """From an .npz file with the arrays that docs/benchmarks.md lists."""
    file = np.load(path)
    starts, kind = file["row_starts"], str(file["kind"])
    states = np.arange(len(starts) - 1).repeat(np.diff(starts))
    rows = file["data"], file["indices"], file["indptr"]
    P, rewards = scipy.sparse.csr_array(rows, (len(states), len(starts) - 1)), file["reward"]
    if kind == "LRAmax" and not rewards.any():  # the share of time in the goal
        rewards = file["goal"][states].astype(float)
    actions, question = np.arange(len(states)) - starts[states], (file["goal"], file["avoid"], kind)
    numbers = int(file["horizon"]), int(file["initial"]), float(file["reference"])
    return Protocol(states, actions, P, rewards, *question, *numbers)


def layered(rng, layers, width, back=0.0, free=0.0, most_actions=5, kind="Pmax"):
    """Each move goes down a layer or two, or with the chance `back` stays within its own.

    State 0 is the goal and state 1 a pit; for a reward, both are goals. Most states have one
    action, a few rows are long, and the share `free` of the pairs pay nothing.
    """
    S = layers * width
    counts = np.minimum(rng.geometric(0.6, S), most_actions)
    counts[:2] = 1
    states = np.arange(S).repeat(counts)
    actions = np.arange(len(states)) - (counts.cumsum() - counts)[states]
    lengths = np.where(rng.random(len(states)) < 0.01, 12, rng.integers(1, 3, len(states)))
    pairs = np.arange(len(states)).repeat(lengths)

    # The first action always has a way down, so that no state is trapped.
    is_first = np.append(True, np.diff(pairs) > 0) & (actions[pairs] == 0)
    stays = (rng.random(len(pairs)) < back) & ~is_first
    layer = states[pairs] // width - np.where(stays, 0, rng.integers(1, 3, len(pairs)))
    successors = layer * width + rng.integers(width, size=len(pairs))
    successors = np.where(layer < 0, rng.integers(2, size=len(pairs)), successors)
    successors = np.where(states[pairs] < 2, states[pairs], successors)
    p = rng.uniform(0.2, 1, len(pairs))
    P = scipy.sparse.csr_array(
        (p / np.bincount(pairs, p)[pairs], (pairs, successors)), (len(states), S)
    )

    rewards = rng.uniform(0.5, 2, len(states)) * (rng.random(len(states)) >= free) * (states >= 2)
    goal = np.arange(S) < (2 if kind[0] == "R" else 1)
    return Protocol(states, actions, P, rewards, goal, np.zeros(S, bool), kind)


def corridor(length, slip=0.0, kind="Rmin"):
    """A step left or right, reversed with the chance `slip`. State 0 is the goal."""
    states, actions = np.divmod(np.arange(2 * length), 2)
    steps = np.outer(2 * actions - 1, [1, -1])
    successors = np.clip(states[:, None] + steps, 0, length - 1)
    p = np.broadcast_to([1 - slip, slip], steps.shape)
    P = scipy.sparse.csr_array((p.ravel(), (np.arange(2 * length).repeat(2), successors.ravel())))
    P.eliminate_zeros()
    goal = np.arange(length) == 0
    return Protocol(states, actions, P, np.ones(2 * length), goal, np.zeros(length, bool), kind)
