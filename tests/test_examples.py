"""Each example runs as a program, and what it finds is right."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxdp

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(request, tmp_path, monkeypatch, capsys):
    """Runs the example that the test is named for; gives its variables, and `printed`."""
    name = request.node.name.removeprefix("test_")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    was_x64 = jax.config.jax_enable_x64
    try:
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    finally:
        jax.config.update("jax_enable_x64", was_x64)
        plt.close("all")
    if "plt" in variables:
        assert plt.imread(f"{name}.png").std() > 0.05
    return SimpleNamespace(**variables, printed=capsys.readouterr().out)


def test_every_example_has_a_test():
    assert [p.name for p in EXAMPLES.glob("*.py") if f"test_{p.stem}" not in globals()] == []


def test_batch(example):
    assert example.printed.count("worst error bound") == 2
    last = jax.tree.map(lambda x: x[-1], example.models)
    cases = [(last, 0.99, example.batch), (example.model, example.gammas[-1], example.sweep)]
    for mdp, gamma, solutions in cases:
        P, R = np.asarray(mdp.P, float), np.asarray(mdp.R, float)
        chosen = np.arange(len(R)), np.asarray(solutions.policy[-1])
        chain = P[chosen] / P[chosen].sum(1, keepdims=True)
        earned = np.linalg.solve(np.eye(len(R)) - gamma * chain, R[chosen])
        assert abs(solutions.v[-1] - earned).max() <= solutions.error_bound[-1]


def test_slippery_lake(example):
    P, v = np.asarray(example.lake.to_dense().P, float), example.goal.astype(float)
    for step in range(1, 5000):
        v = np.where(
            example.goal | example.holes, example.goal, (P / P.sum(2)[..., None] @ v).max(1)
        )
        if step == example.DEADLINE:
            np.testing.assert_allclose(example.hurried.v, v, 1e-5)
    np.testing.assert_allclose(example.patient.v, v, 7e-4)
    assert 0 < example.hurried.v[0] < example.patient.v[0]


def test_random_walk(example):
    assert "the limit\n[[  0. -14. -20. -22.]" in example.printed
    assert "k = 10\n[[ 0.  -6.1 -8.4 -9. ]" in example.printed


def test_three_methods(example):
    iterations = [int(run.iterations) for run in example.runs.values()]
    assert (np.diff(iterations) < 0).all()
    for run in example.runs.values():
        assert run.v[0] == pytest.approx(10 * 0.9**10, abs=1e-3)  # eleven moves from the target


def test_gambler(example):
    assert "with 50, win with probability 0.4000 by staking [50]" in example.printed
    assert np.flatnonzero(example.optimal[51]).tolist() == [1, 49]


def test_life_cycle(example):
    lived = np.append(1, example.survival.cumprod()[:-1])
    np.testing.assert_allclose(example.alive.sum((1, 2)), lived, 1e-4)
    assert example.ages[example.mean_wealth.argmax()] == example.RETIRES
    errors = example.wealth.std(0) / len(example.keys) ** 0.5
    assert (abs(example.wealth.mean(0) - example.mean_wealth) <= 4 * errors + 1e-4).all()
    totals, value = example.cohort.total(example.gamma), example.solution.v[0, example.start]
    assert abs(totals.mean() - value) < 4 * totals.std() / len(totals) ** 0.5


def test_queue_control(example):
    speeds, arrival = np.asarray(example.solutions.policy[14]), example.arrivals[14]
    assert (np.diff(speeds[1:20]) >= 0).all()
    shares = np.cumprod([1, *(arrival / example.service[speeds[1:]])])  # of a birth and death chain
    costs = np.arange(50) + (np.arange(50) > 0) * example.effort[speeds]
    cost, bound = -example.solutions.gain[14], example.solutions.error_bound[14]
    assert abs(cost - np.average(costs, weights=shares)) <= bound


def test_posterior_sampling(example):
    sampled, greedy = (regret[:, -10:].mean() for regret in example.regrets.values())
    assert 0 <= sampled < 0.1 * example.best and greedy > 2 * sampled


def test_policy_gradient(example):
    assert example.right == pytest.approx(2 - np.sqrt(2), abs=1e-3)
    assert "-11.657" in example.printed


def test_inverse_rl(example):
    errors = abs(example.reward - example.true_reward)[~example.world.terminal]
    assert errors.mean() < 0.1 and errors.max() < 0.5  # the rewards are 1, 0 and -2


def test_bus_engine(example):
    assert (abs(example.estimate - example.truth) < 3 * example.errors).all()
    assert (example.errors < 0.05 * example.truth).all()
    assert (abs(np.linalg.solve(example.hessian, example.gradient)) < 0.01 * example.errors).all()


def test_aiyagari(example):
    assert abs(example.excess) < 1e-3 and 0 < example.rate < 1 / example.BETA - 1
    above, below = (example.excess_and_slope(example.rate + x)[0][0] for x in (1e-4, -1e-4))
    assert example.slope == pytest.approx(float(above - below) / 2e-4, rel=0.02)
    demand = example.labour * example.capital_per_worker(example.rate)
    assert example.wealth @ example.assets == pytest.approx(demand, rel=2e-3)


def test_perishable_inventory(example):
    general = jaxdp.problems.perishable_inventory(3, max_demand=30, issue="fifo")
    v, bound = example.solution.v, example.solution.error_bound
    rounding = 8 * np.spacing(abs(v).max())
    assert abs(jaxdp.bellman(general, v, 0.99) - v).max() <= 2 * bound + rounding
    np.testing.assert_allclose(example.mdp.R, general.R, rtol=1e-5)
    assert "with empty shelves, order 4" in example.printed


def test_robust_treatment(example):
    assert example.losses.min() > -1e-2
    assert example.losses[8].mean() < example.losses[0].mean() / 4


def test_frontier(example):
    best, budgets = example.best.check(), example.budgets
    assert (best.costs <= budgets * 1.001).all() and (np.diff(best.multipliers) < 0.1).all()
    free = example.lake.start @ jaxdp.solve(example.lake, 1.0).v
    np.testing.assert_allclose(best.value[-1], free, 1e-4)
    slopes = np.diff(best.value) / np.diff(budgets)
    assert (slopes < best.multipliers[:-1] + 1).all() and (slopes > best.multipliers[1:] - 1).all()
