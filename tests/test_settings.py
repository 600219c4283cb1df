"""The library under JAX's strictest settings, and how often it is traced."""

import contextlib
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from benchmarks.protocols import layered
from jaxdp import MDP, problems
from jaxdp.operators.bellman import BellmanOperator
from tests.families import assert_close, random_mdp
from tests.oracles import Exact

S, A = 70, 3  # enough states for BiCGSTAB
P, R = random_mdp(0, S, A)
FIRST, UNIFORM, START = np.zeros(S, int), np.full((S, A), 1 / A), np.full(S, 1 / S)


@contextlib.contextmanager
def strictly():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def computed(P, R):
    def step(state, action, event):
        return event, R[state, action]

    return jaxdp.from_function(step, S, A, np.arange(S), lambda *pair: P[pair])


KINDS = {
    "dense": lambda P, R: MDP(P, R, terminal=[0]),
    "sparse": lambda P, R: MDP(jaxdp.Sparse(np.indices(P.shape)[2, ..., :2], P[..., :2]), R),
    "deterministic": lambda P, R: MDP(jaxdp.Sparse(np.zeros((S, A, 1), int), P[..., :1]), R),
    "exogenous": lambda P, R: MDP(jaxdp.Exogenous(P[:2, 0, :2], np.zeros((S, A), int)), R),
    "function": computed,
}
CALLS = {
    "solve": lambda m: jaxdp.solve(m, 0.9, v0=START, tol=1e-3, trace=2).v,
    "soft total": lambda m: jaxdp.solve(m, 1.0, temperature=0.1).log_probs,
    "evaluate": lambda m: jaxdp.evaluate(m, UNIFORM, 1.0, temperature=0.1).q,
    "average": lambda m: jaxdp.solve_average(m).gain,
    "policy iteration": lambda m: jaxdp.policy_iteration(m, 1.0, policy0=UNIFORM).v,
    "in place": lambda m: jaxdp.truncated_policy_iteration(m, 1.0, sweeps=2, in_place=True).v,
    "finite": lambda m: jaxdp.backward_induction(m, 3, final_value=m.R[:, 0], keep_q=True).q,
    "steps": lambda m: jaxdp.bellman(m, START, 0.9, jaxdp.greedy(jaxdp.q_values(m, START, 0.9))),
    "visits": lambda m: jaxdp.occupancy(m, UNIFORM, 1.0, 0, normalize=True),
    "finite visits": lambda m: jaxdp.occupancy(m, FIRST, 0.9, START, horizon=2),
    "stationary": lambda m: jaxdp.stationary(m, UNIFORM, START),
    "simulate": lambda m: jaxdp.simulate(jax.random.key(0), m, UNIFORM, START, 3).total(0.9),
}
CASES = [("dense", call) for call in CALLS] + [
    (kind, call) for kind in list(KINDS)[1:] for call in ("solve", "stationary")
]


@pytest.mark.parametrize(("kind", "call"), CASES)
def test_every_call_traces_strictly_under_vmap_and_grad(kind, call, float64):
    def loss(P, R):
        return CALLS[call](KINDS[kind](P, R)).sum()

    arrays = [jax.ShapeDtypeStruct((2, *x.shape), "float64") for x in (P, R)]
    with strictly():
        slopes = jax.eval_shape(jax.vmap(jax.grad(loss, (0, 1))), *arrays)
    chex.assert_trees_all_equal_shapes_and_dtypes(list(slopes), arrays)


def test_a_float32_model_stays_float32_beside_float64_numbers(float64):
    mdp = MDP(P.astype("f"), R.astype("f"), terminal=[0])
    with strictly():
        results = {name: jax.eval_shape(call, mdp) for name, call in CALLS.items()}
    assert {name: x.dtype for name, x in results.items()} == dict.fromkeys(CALLS, np.float32)


def test_a_layered_model_under_strict_settings(float64):
    model = layered(np.random.default_rng(0), 30, 10, 0.3)
    rows, rewards = model.P.astype("f"), -model.rewards.astype("f")
    uniform = np.ones((300, 61), "f")

    def calls(rewards):
        mdp = jaxdp.from_pairs(model.states, 15 * model.actions, rows, rewards, dead_ends=True)
        chances = [jaxdp.reach(mdp, [0], horizon=T, minimize=bool(T)).v for T in (None, 3)]
        gain = jaxdp.solve_average(mdp.replace(dead_ends=False), multichain=True).gain
        ended = jaxdp.solve(mdp, 1.0, must_end=True).v
        return *chances, gain, ended, jaxdp.evaluate(mdp, uniform, 0.9).v

    with strictly():
        assert {x.dtype for x in jax.eval_shape(calls, rewards)} == {np.dtype("f")}


def test_plain_calls_are_right_under_strict_settings():
    with strictly():
        mdp = MDP(np.array([[[0.6, 0.4]], [[0.4, 0.6]]], "f"), np.array([[1], [3]], "f"))
        sol = jaxdp.solve(mdp, 0.99)
        slope = jax.grad(lambda R: jaxdp.solve(mdp.replace(R=R), 0.5).v[0])(mdp.R)
        found = sol.v, slope.sum(), jaxdp.backward_induction(mdp, 1).v[0]
        shares, fields = jaxdp.stationary(mdp, FIRST[:2]), (sol.optimal_actions, sol.log_probs)
    assert_close(found, (np.array([198.75312, 201.24688]), 2.0, np.array([1.0, 3])))
    assert_close(shares, np.full(2, 0.5))
    chex.assert_trees_all_equal(fields, (np.ones((2, 1), bool), np.zeros((2, 1))))


PROBLEMS = {name: getattr(problems, name) for name in problems.__all__} | {
    "garnet": lambda: problems.garnet(jax.random.key(0), 5, 2),
    "gridworld": lambda: problems.gridworld(".x #G", slip=0.1),
    "savings": lambda: problems.savings(np.linspace(0, 1, 4)),
    "arrays": lambda: jaxdp.from_arrays(jnp.asarray(P).swapaxes(0, 1), jnp.asarray(R), "ass"),
    "converted": lambda: MDP(jaxdp.Exogenous(np.eye(2)), R[:6]).to_sparse().to_dense(),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_models_build_strictly(name, precision):
    with strictly():
        mdp = PROBLEMS[name]()
    chex.assert_trees_all_close(jax.tree.leaves(mdp), jax.tree.leaves(PROBLEMS[name]()))


PARAMETERS = {
    "bus_engine": lambda x: problems.bus_engine(5, replacement_cost=x),
    "forest": lambda x: problems.forest(fire=x),
    "gambler": lambda x: problems.gambler(4, win=x),
    "gridworld": lambda x: problems.gridworld(".x #G", slip=x, step=x),
    "queue": lambda x: problems.queue(3, arrival=x, holding_cost=x, service=[x, x, x]),
    "inventory": lambda x: problems.inventory(demand=[x, 1 - x]),
    "perishable": lambda x: problems.perishable_inventory(demand_mean=x, order_cost=x),
    "savings": lambda x: problems.savings(np.linspace(0, 1, 4), risk_aversion=x, income=[x, x]),
    "jacks_car_rental": lambda x: problems.jacks_car_rental(3, 1, price=x, move_cost=x),
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_ready_made_problems_take_traced_parameters_strictly(name, float64):
    with strictly():
        mdp = jax.eval_shape(PARAMETERS[name], jax.ShapeDtypeStruct((), "float64"))
    chex.assert_trees_all_equal_shapes_and_dtypes(mdp.R, PARAMETERS[name](0.5).R)


def test_a_step_function_that_closes_over_a_tracer_leaks_none():
    def value(price):
        def step(state, action, event):
            return event, price * state

        return jaxdp.solve(jaxdp.from_function(step, 2, 1, np.arange(2), [0.5, 0.5]), 0.5).v[0]

    gc.freeze()  # the checker searches every object, after every trace
    try:
        with jax.checking_leaks():
            assert_close(jax.jit(value)(2.0), 1.0)
    finally:
        gc.unfreeze()


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_every_way_of_calling_gives_the_same_answer(self):
        P, R = random_mdp()
        sol = self.variant(lambda P, R: jaxdp.solve(MDP(P, R), 0.9))(P, R)
        assert Exact(P, R, 0.9).error(sol.v) <= sol.error_bound < 1e-3
        chex.assert_trees_all_close(sol, jaxdp.solve(MDP(P, R), 0.9), atol=1e-4)


def test_new_numbers_trace_nothing():
    chex.clear_trace_counter()
    solve = jax.jit(chex.assert_max_traces(jaxdp.solve, 1))
    for seed, gamma, tol in (0, 0.5, 1e-2), (1, 0.9, 1e-3):
        assert solve(MDP(*random_mdp(seed)), gamma, tol=tol).converged


@pytest.mark.parametrize("gamma", [0.999, 1.0])
def test_the_main_run_and_the_certificate_share_one_backup(gamma, monkeypatch):
    chex.clear_trace_counter()
    backups = 1 + (gamma == 1)  # the last resort has its own
    counted = chex.assert_max_traces(BellmanOperator.backup.__wrapped__, backups)
    monkeypatch.setattr(BellmanOperator, "backup", jax.jit(counted))
    # A shape that no other test has, so that nothing is cached.
    mdp = MDP(*random_mdp(0, 67, 5))
    program = jax.make_jaxpr(jax.vmap(lambda R: jaxdp.solve(mdp.replace(R=R), gamma)))
    assert str(program(jnp.stack([mdp.R] * 2))).count("name=backup") == backups
