"""Models with many components, or few allowed actions, at sizes that have an order."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from benchmarks.protocols import corridor, layered
from jaxdp import MDP, Sparse
from jaxdp.model.ragged import Ragged
from jaxdp.xla import thresholds

TOLERANCE = {"float32": 7e-4, "float64": 3e-8}
SWEPT = 3  # the most rounds of a solve in order; the main loop needs more on all of these models


@functools.cache
def protocol(kind="Rmin", back=0.3, free=0.0, layers=60):
    rng = np.random.default_rng(0)
    return layered(rng, layers, 12, back, free, kind=kind).shuffled(rng)


def swept(model, rewards, gamma=1.0, start=0.0):
    """Value iteration in NumPy, down to rounding. The goals are worth 0."""
    v, firsts = np.where(model.goal, 0, start), np.flatnonzero(model.actions == 0)
    for _ in range(4000):
        old, v = v, np.maximum.reduceat(rewards + gamma * (model.P @ v), firsts) * ~model.goal
    assert (abs(v - old) <= 1e-14 * (abs(v) + abs(rewards[firsts]))).all()
    return v


def earned(model, rewards, policy, gamma=1.0):
    """A policy's values by sparse LU, and its system."""
    rows = np.flatnonzero(model.actions == np.asarray(policy)[model.states])
    chain = scipy.sparse.diags_array(gamma * ~model.goal) @ model.P[rows]
    system = scipy.sparse.csc_array(scipy.sparse.eye_array(len(rows)) - chain)
    return scipy.sparse.linalg.spsolve(system, rewards[rows] * ~model.goal), system


def with_rewards(model, rewards):
    return model._replace(rewards=model.sign * rewards).mdp()


def assert_right(solution, model, rewards, truth, gamma=1.0):
    sizes = earned(model, abs(rewards), solution.policy, gamma)[0]
    errors = abs(np.asarray(solution.v) - truth)
    assert (errors <= TOLERANCE[solution.v.dtype.name] * sizes + 1e-14 * (sizes < 1e-13)).all()
    assert errors.max() <= solution.error_bound + 1e-14 * sizes.max() < np.inf
    loss = truth - earned(model, rewards, solution.policy, gamma)[0]
    assert loss.max() <= solution.loss_bound + 1e-13 * sizes.max()


def test_components_come_after_all_that_they_lead_to():
    model = protocol()
    order = model.mdp().P.order
    stage = np.searchsorted(order.first_place, np.asarray(order.places), "right") - 1
    pairs, successors = model.P.nonzero()
    here, there = np.asarray(order.places)[[model.states[pairs], successors]]
    shares_a_cycle = (stage[model.states[pairs]] == stage[successors]) & np.asarray(
        order.has_cycle
    )[stage[successors]]
    assert order.is_layered and shares_a_cycle.any()
    assert ((there <= here) | shares_a_cycle).all()


def test_a_model_that_mixes_has_no_order():
    assert jaxdp.problems.garnet(jax.random.key(0), 2000, 3, 3).P.order is None


def test_walls_that_lead_into_one_room_make_no_layers():
    states = np.arange(600)[:, None, None]
    successors = (states + np.array([-1, 1])) % 400
    assert not Sparse(successors, np.full(successors.shape, 0.5)).order.is_layered


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_rewards_of_every_kind(precision, gamma):
    model, rng = protocol(), np.random.default_rng(1)
    costs, leaves = -model.rewards, model.actions == 0
    distance = swept(model, costs)
    potential = rng.normal(0, 20, len(model.goal)) * ~model.goal
    prizes = (model.P @ model.goal) * (rng.random(len(costs)) < 0.3)
    for rewards in [
        costs,
        costs * 10 ** (18 * distance / distance.min() - 12)[model.states],
        costs + model.P @ potential - potential[model.states],  # of both signs, yet no loop pays
        prizes + np.where(leaves, 0, costs),
    ]:
        solution = jaxdp.solve(with_rewards(model, rewards), gamma)
        assert_right(solution, model, rewards, swept(model, rewards, gamma), gamma)
        assert solution.iterations <= SWEPT


def test_against_linear_programming(float64):
    model = protocol()
    own = scipy.sparse.eye_array(len(model.goal), format="csr")[model.states]
    bounds = [(0, 0) if ends else (None, None) for ends in model.goal]
    lp = scipy.optimize.linprog(np.ones(len(bounds)), model.P - own, model.rewards, bounds=bounds)
    assert_allclose(jaxdp.solve(model.mdp(), 1.0).v, lp.x, 1e-7)


@pytest.mark.parametrize("must_end", [False, True])
@pytest.mark.slow
def test_free_loops(precision, must_end):
    model = protocol(back=0.6, free=0.6)
    # From far below, value iteration finds the best of the policies that end.
    truth = swept(model, -model.rewards, start=-1e4 if must_end else 0.0)
    assert (swept(model, -model.rewards) > swept(model, -model.rewards, start=-1e4) + 0.1).any()
    solution = jaxdp.solve(model.mdp(), 1.0, must_end=must_end)
    assert_allclose(solution.v, truth, TOLERANCE[precision])
    assert solution.iterations <= SWEPT
    if must_end:
        assert_right(solution, model, -model.rewards, truth)


def test_a_trap(precision):
    model = protocol(back=0.6, free=0.6)
    goal = model.goal & (np.arange(len(model.goal)) == model.goal.argmax())
    solution = jaxdp.solve(model._replace(goal=goal).mdp(), 1.0, must_end=True)
    fall = model.P @ (model.goal & ~goal)
    truth = swept(model, -model.rewards - 1e100 * fall, start=-1e100)
    truth[model.goal & ~goal] = -1e100
    assert 10 < (truth < -1e30).sum() < len(truth) - 10
    assert_allclose(solution.v, np.where(truth < -1e30, -np.inf, truth), TOLERANCE[precision])


def test_dead_ends(float64):
    model = protocol()
    pit = model.goal.argmax()
    mdp = model.mdp()
    stuck = MDP(
        mdp.P, mdp.R.at[pit].set(-np.inf), terminal=mdp.terminal.at[pit].set(False), dead_ends=True
    )
    truth = swept(model, -model.rewards - 1e200 * model.P[:, [pit]].toarray()[:, 0], 0.9)
    truth[pit] = -1e200
    assert_allclose(jaxdp.solve(stuck, 0.9).v, np.where(truth < -1e30, -np.inf, truth), 1e-7)


@pytest.mark.parametrize("kind", ["Pmax", "Pmin"])
@pytest.mark.slow
def test_chances(precision, kind):
    model = protocol(kind, back=0.6, layers=30)
    mdp, step = model.mdp(), model.sign * (model.P @ model.goal)
    truth = model.sign * swept(model, step) + model.goal
    solution = jaxdp.reach(mdp, model.goal, minimize=kind == "Pmin")
    assert_allclose(solution.v, truth, TOLERANCE[precision])
    assert_array_equal(solution.v == 1, truth > 1 - 1e-12)
    followed = model._replace(
        actions=model.actions * 0,
        P=model.P[model.actions == np.asarray(solution.policy)[model.states]],
    )
    followed = followed._replace(actions=np.zeros(len(truth), int))
    assert_allclose(
        swept(followed, followed.P @ model.goal) + model.goal, truth, TOLERANCE[precision]
    )


def test_a_stochastic_policy(precision):
    model = protocol()
    mdp = model.mdp()
    probs = np.asarray(mdp.mask) / np.asarray(mdp.mask).sum(1, keepdims=True)
    mixing = scipy.sparse.csr_array(
        (probs[model.states, model.actions], (model.states, np.arange(len(model.states))))
    )
    chain = model._replace(P=mixing @ model.P, actions=np.zeros(len(probs), int))
    solution = jaxdp.evaluate(mdp, probs, 1.0)
    assert_allclose(solution.v, swept(chain, mixing @ -model.rewards), TOLERANCE[precision])
    assert solution.iterations <= SWEPT


@pytest.mark.slow
def test_the_order_survives_transformations(float64):
    model = protocol()
    mdp = model.mdp().to_sparse()
    successors, p, spill = mdp.P.successors, mdp.P.probabilities, mdp.P.spill
    skewed = p.at[..., 0].mul(2)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, 0, 0))
    def solve(mdp, p, scale, gamma):
        P = Sparse(mdp.P.successors, p, mdp.P.spill)
        return jaxdp.solve(mdp.replace(P=P, normalize=True).replace(R=scale * mdp.R), gamma)

    members = jnp.stack([p, skewed]), jnp.array([1.0, 3.0]), jnp.array([0.9, 0.99])
    solutions = solve(mdp, *members).check()
    assert solutions.iterations.max() <= SWEPT
    for v, p, scale, gamma in zip(solutions.v, *members, strict=True):
        dense = MDP(
            Sparse(successors, p, spill), mdp.R, normalize=True, terminal=mdp.terminal
        ).to_dense()
        assert_allclose(v, scale * jaxdp.solve(dense, float(gamma)).v, 1e-7)


@pytest.mark.slow
def test_derivatives(float64):
    model = protocol()
    mdp, start = model.mdp(), model.initial

    def value(R):
        solution = jaxdp.solve(mdp.replace(R=R), 1.0)
        return solution.v[start], solution

    gradient, solution = jax.grad(value, has_aux=True)(mdp.R)
    system = earned(model, model.rewards, solution.policy)[1]
    visits = (
        scipy.sparse.linalg.spsolve(system.T, np.arange(len(model.goal)) == start) * ~model.goal
    )
    assert solution.iterations <= SWEPT
    assert_allclose(gradient, visits[:, None] * solution.probs, atol=1e-7)


def test_an_order_that_no_longer_fits_changes_no_answer(float64):
    model = protocol()
    mdp = model.mdp().to_sparse()
    # A new way back to the top, which the order doesn't list or allow for.
    state = np.flatnonzero(model.P @ model.goal == 1)
    state, action = (
        x[state[~model.goal[model.states[state]]][0]] for x in (model.states, model.actions)
    )
    successors = mdp.P.successors.at[state, action, 1].set(int(model.initial))
    p = mdp.P.probabilities.at[state, action].set(0).at[state, action, :2].set(0.5)
    stale = mdp.P.replace(successors=successors, probabilities=p)
    solve = jax.jit(lambda P, R: jaxdp.solve(MDP(P, R, terminal=mdp.terminal), 0.99).v)
    assert_allclose(solve(stale, mdp.R), jaxdp.solve(mdp.replace(P=stale).to_dense(), 0.99).v, 1e-7)


def test_an_order_for_another_shape_is_dropped():
    P = corridor(300).mdp().P
    wider = jax.tree.map(
        lambda x: jnp.pad(x, [(0, 0), (0, 0), (1, 0)]), [P.successors, P.probabilities]
    )
    stale = P.replace(successors=wider[0], probabilities=wider[1])
    assert P.valid_order() and not MDP(stale, np.zeros((300, 2))).model().order


def test_ignored_rows_hide_no_order():
    S = 400
    successors = np.stack([np.arange(S) - 1, np.arange(S) + 1], 1)[..., None] % S
    P = Sparse(successors, np.ones(successors.shape))
    mdp = MDP(P, -np.ones((S, 2)), mask=np.broadcast_to([True, False], (S, 2)), terminal=[0])
    assert mdp.P.order.is_layered and not P.order.is_layered
    assert not mdp.replace(mask=np.ones((S, 2), bool), R=-np.ones((S, 2))).P.order.is_layered


def test_a_level_at_a_time(monkeypatch, float64):
    model = protocol(free=0.3)
    with monkeypatch.context() as as_on_a_gpu:
        as_on_a_gpu.setattr(thresholds, "on_cpu", lambda: False)
        mdp = model.mdp()
    monkeypatch.setattr("jaxdp.methods.topological.LEVEL_WINDOW", 16)
    solution = jaxdp.solve(mdp, 0.99)
    assert mdp.P.order.widest and solution.iterations <= SWEPT
    assert_right(solution, model, -model.rewards, swept(model, -model.rewards, 0.99), 0.99)


def test_a_long_one_way_street_in_single_precision():
    S = 200_000
    P = Sparse(np.maximum(np.arange(S)[:, None, None] - [1, 0], 0), np.full((S, 1, 2), [0.7, 0.3]))
    solution = jaxdp.solve(MDP(P, np.full(S, -0.1), terminal=[0]), 1.0)
    errors = abs(solution.v + np.arange(S) / 7)
    assert (errors <= 7e-4 * np.arange(S) / 7).all() and errors.max() <= solution.error_bound
    assert solution.iterations <= SWEPT


@pytest.mark.slow
def test_a_long_corridor_is_searched_in_a_few_sweeps(float64):
    """With a pass for each step, this would read 1e11 entries."""
    S = 200_000
    model = corridor(S, slip=0.1).shuffled(np.random.default_rng(0))
    mdp = model.mdp()
    assert_allclose(np.sort(model.answer(mdp))[:1000], np.arange(1000) / 0.8, 1e-7)
    assert (jaxdp.reach(mdp, model.goal).v == 1).all()


@pytest.fixture(scope="module")
def few_allowed():
    model = layered(np.random.default_rng(2), 6, 50, 0.5)
    model = model._replace(actions=model.actions * 20 + model.states % 20)
    ragged = jaxdp.from_pairs(model.states, model.actions, model.P, model.rewards)
    P = np.zeros((300, ragged.num_actions, 300))
    P[model.states, model.actions] = model.P.toarray()
    return model, ragged, P


def test_ragged_storage_follows_the_entries(few_allowed):
    model, ragged, P = few_allowed
    assert isinstance(ragged.P, Ragged) and ragged.P.table.spill
    assert sum(x.size for x in jax.tree.leaves(ragged.P.table)) < 4 * model.P.nnz
    assert_allclose(ragged.to_dense().P, P, 1e-6)
    assert_allclose(ragged.to_sparse().to_dense().P, P, 1e-6)


def test_ragged_solvers_and_analysis(few_allowed):
    _, ragged, P = few_allowed
    solution, R = jaxdp.policy_iteration(ragged, 0.9), np.asarray(ragged.R)
    v = np.asarray(solution.v, float)
    assert_allclose((R + 0.9 * P @ v).max(1), v, 1e-5, 1e-6)
    visits = jaxdp.occupancy(ragged, solution.policy, 0.9, 299)
    assert_allclose((visits * np.where(R > -np.inf, R, 0)).sum(), v[299], 1e-3)
    path = jaxdp.simulate(jax.random.key(0), ragged, solution.policy, 299, 20)
    assert (P[path.states[:-1], path.actions, path.states[1:]] > 0).all()


def test_ragged_stack(few_allowed):
    model, ragged, _ = few_allowed
    other = jaxdp.from_pairs(model.states, model.actions, model.P, -model.rewards)
    batch = jaxdp.stack([ragged, other])
    chex.assert_trees_all_equal(jax.tree.map(lambda x: x[1], batch), other)
    assert_array_equal(batch.to_sparse().P.probabilities[1], other.P.probabilities)


def test_ragged_inside_jit(few_allowed):
    model, ragged, _ = few_allowed

    def backup(mdp):
        return jaxdp.bellman(mdp, np.arange(300.0), 0.9)

    built = jax.jit(lambda R: backup(jaxdp.from_pairs(model.states, model.actions, model.P, R)))
    assert_allclose(built(model.rewards), backup(ragged), 1e-6)
    assert_allclose(jax.jit(lambda P: backup(MDP(P, ragged.R)))(ragged.P), backup(ragged), 1e-6)
