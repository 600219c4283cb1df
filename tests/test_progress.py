"""What the user sees: the progress bar, and reprs."""

import re

import jax
import numpy as np

import jaxdp
from jaxdp import MDP
from tests.families import assert_within_bound, quick_jit, random_mdp
from tests.oracles import Exact

P, R = random_mdp()


def last_bars(capsys):
    """The final state of each bar that was drawn."""
    jax.effects_barrier()
    return [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n") if line.strip()]


def test_the_bar_fills_only_when_the_solve_converges(capsys):
    sol = jaxdp.value_iteration(MDP(P, R), 0.9, progress=True)
    assert_within_bound(sol, Exact(P, R, 0.9).optimal)
    (bar,) = last_bars(capsys)
    assert "100%" in bar
    assert f"{sol.error_bound:.2e}" in bar

    jaxdp.value_iteration(MDP(P, R), 0.9, progress=True, max_iterations=2, strict=False)
    (bar,) = last_bars(capsys)
    assert int(re.search(r"(\d+)%", bar)[1]) < 100


def test_a_batch_has_one_bar_with_its_worst_bound(capsys):
    run = quick_jit(jax.vmap(lambda gamma: jaxdp.solve(MDP(P, R), gamma, progress=True)))
    for _ in range(2):
        sol = run(np.array([0.1, 0.99, 0.5])).check()
        (bar,) = last_bars(capsys)
        assert "100%" in bar
        assert f"{sol.error_bound.max():.2e}" in bar


def test_the_bar_costs_nothing_when_off():
    def program(progress):
        return str(jax.make_jaxpr(lambda R: jaxdp.solve(MDP(P, R), 0.9, progress=progress))(R))

    assert "callback" in program(True)
    assert "callback" not in program(False)


def test_the_repr_of_a_model():
    assert repr(MDP(P, R)) == "MDP(6 states, 3 actions, dense, float32)"
    batch = jaxdp.stack([MDP(P, R, terminal=[0]), MDP(P, R)])
    assert "batch (2,), with terminal states" in repr(batch)
    assert "sparse" in repr(MDP(P, R).to_sparse())
    assert repr(jax.tree.map(lambda _: 0, MDP(P, R))).startswith("MDP(")


def test_the_repr_of_a_solution():
    sol = jaxdp.solve(MDP(P, R), 0.9)
    assert repr(sol).startswith("Solution(converged, error_bound=")
    assert f"policy={np.asarray(sol.policy)}" in repr(sol)
    batch = jax.tree.map(lambda x: np.stack([x] * 1000), sol)
    batch.status[7] = jaxdp.Status.BAD_REWARD
    assert "999 converged, 1 bad_reward" in repr(batch)
    assert len(repr(batch)) < 200
    assert repr(jax.tree.map(lambda x: x.shape, sol)).startswith("Solution(")
