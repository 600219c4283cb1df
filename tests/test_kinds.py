"""One contract for every kind of transitions, and models too large to be dense."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxdp
from jaxdp import MDP, Exogenous, Sparse
from tests.families import (
    assert_close,
    assert_within_bound,
    masked,
    members,
    quick_jit,
    random_policy,
)
from tests.oracles import Exact, backup, chain_of, long_run

N, Z = 14, 2
S = N * Z
rng = np.random.default_rng(7)
SHOCK, CHOICES = rng.dirichlet(np.full(Z, 3.0), Z), rng.integers(N, size=(S, 3))
CHOICES[:, 0] = (np.arange(S) // Z + 1) % N
R = np.column_stack([-rng.random(S), masked(rng, -rng.random((S, 2)))])
TERMINAL = np.arange(S) == 5
POLICY = (random_policy(rng, R) + np.eye(3)[0]) / 2
SUCCESSORS = CHOICES[..., None] * Z + np.arange(Z)
SHOCK_OF = np.repeat(np.arange(S)[:, None] % Z, 3, 1)
P = np.einsum("sak,sakt->sat", SHOCK[SHOCK_OF], np.eye(S)[SUCCESSORS])


def dense(shock, R, terminal=None):
    P = (shock[SHOCK_OF][..., None] * np.eye(S)[SUCCESSORS]).sum(2)
    return MDP(P, R, terminal=terminal)


def sparse(shock, R, terminal=None):
    """With each successor listed twice, and padding that is out of range."""
    p = shock[SHOCK_OF]
    successors = np.concatenate([SUCCESSORS, SUCCESSORS, np.full((S, 3, 1), -1)], -1)
    probabilities = jnp.concatenate([p / 4, 3 * p / 4, np.zeros((S, 3, 1))], -1)
    return MDP(Sparse(successors, probabilities), R, terminal=terminal)


def exogenous(shock, R, terminal=None):
    return MDP(Exogenous(shock, CHOICES), R, terminal=terminal)


def function(shock, R, terminal=None):
    shock, rewards = jnp.asarray(shock), jnp.asarray(R).reshape(N, Z, 3)
    choices = jnp.asarray(CHOICES).reshape(N, Z, 3)
    allowed = rewards > -jnp.inf

    def step(state, action, event):
        pair = (*state, action)
        return (choices[pair], event), jnp.where(allowed[pair], rewards[pair], 0)

    return jaxdp.from_function(
        step,
        (N, Z),
        3,
        np.arange(Z),
        lambda state, _: shock[state[1]],
        allowed=lambda state, action: allowed[(*state, action)],
        terminal=None
        if terminal is None
        else lambda state: jnp.asarray(terminal).reshape(N, Z)[tuple(state)],
    )


BUILDERS = {build.__name__: build for build in (dense, sparse, exogenous, function)}
KINDS = [*BUILDERS, "spilled"]


@functools.cache
def form(kind, ends=False):
    """The model in one form, and its P. The spilled form has two rows that reach every state."""
    terminal = TERMINAL if ends else None
    if kind != "spilled":
        return BUILDERS[kind](SHOCK, R, terminal), P
    long = P.copy()
    long[[3, 20], 0] = np.random.default_rng(0).dirichlet(np.ones(S), 2)
    transitions = Sparse.from_scipy(scipy.sparse.csr_array(long.reshape(-1, S)))
    assert transitions.successors.shape == (S, 3, Z)
    return MDP(transitions, R, terminal=terminal), long


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.slow
def test_discounted_and_total_reward(kind):
    mdp, P = form(kind, ends=True)
    solve = quick_jit(jaxdp.solve)
    for gamma in (0.0, 0.9, 0.999, 1.0):
        sol, truth = solve(mdp, gamma).check(), Exact(P, R, gamma, TERMINAL)
        assert truth.error(sol.v) <= sol.error_bound
        assert truth.loss(sol.policy) <= sol.loss_bound
        q = np.where(TERMINAL[:, None], 0, backup(P, R, truth.optimal.astype(float), gamma))
        np.testing.assert_allclose(sol.q[~TERMINAL], q[~TERMINAL], 1e-6, 2 * float(sol.error_bound))


@pytest.mark.parametrize("kind", ["exogenous", "function", "spilled"])
@pytest.mark.slow
def test_every_other_question(kind):
    mdp, P = form(kind)
    truth, chain = Exact(P, R, 0.9), chain_of(P, R, POLICY)[0]

    sol = jaxdp.evaluate(mdp, POLICY, 0.9)
    assert truth.distance(sol.v, truth.of(POLICY)) <= sol.error_bound
    sol = jaxdp.value_iteration(mdp, 0.9, in_place=True, temperature=0.2)
    assert Exact(P, R, 0.9, temperature=0.2).error(sol.v) <= sol.error_bound
    sol = jaxdp.solve_average(mdp)
    assert Exact(P, R, average=True).error(sol.gain) <= sol.error_bound
    sol = jaxdp.backward_induction(mdp, 4, 0.9)
    assert truth.distance(sol.v, truth.finite(4, np.zeros(S))) <= sol.error_bound
    assert_close(jaxdp.stationary(mdp, POLICY), long_run(chain)[0])

    path = jax.device_get(jaxdp.simulate(jax.random.key(0), mdp, POLICY, 0, 50_000))
    counts = np.zeros((S, S))
    np.add.at(counts, (path.states[:-1], path.states[1:]), 1)
    expected = counts.sum(1, keepdims=True) * chain
    assert (abs(counts - expected) <= 5 * np.sqrt(expected) + (chain > 0)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_conversions_keep_the_model(kind):
    mdp, P = form(kind)
    assert_close(mdp.to_dense().P[-np.inf < R], P[-np.inf < R])
    assert isinstance(mdp.to_sparse().P, Sparse)
    assert_close(mdp.to_sparse().to_dense().P[-np.inf < R], P[-np.inf < R])
    assert_close(mdp.R, R)


def values_and_gradients(value):
    logits = np.log(SHOCK) * np.array([1, 0.5, 2])[:, None, None]
    return quick_jit(jax.vmap(jax.value_and_grad(value, (0, 1)), (0, None)))(logits, R)


@functools.cache
def unrolled_on_the_dense_form():
    def value(logits, R):
        P = (jax.nn.softmax(logits)[SHOCK_OF][..., None] * np.eye(S)[SUCCESSORS]).sum(2)
        sweep = lambda v, _: (backup(P, R, v, 0.9).max(1), None)  # noqa: E731
        return jax.lax.scan(sweep, jnp.zeros(S), length=400)[0][0]

    return values_and_gradients(value)


@pytest.mark.parametrize("kind", ["sparse", "exogenous", "function"])
@pytest.mark.slow
def test_batched_values_and_gradients(kind, float64):
    def value(logits, R):
        return jaxdp.solve(BUILDERS[kind](jax.nn.softmax(logits), R), 0.9).v[0]

    assert_close(values_and_gradients(value), unrolled_on_the_dense_form(), "float64", factor=10)


def test_a_batch_over_the_parameter_of_a_step_function():
    """The parameter sets where an order leads, and what it costs."""
    law, sizes = np.array([0.2, 0.5, 0.3]), np.array([1, 2, 4])

    def step(stock, order, demand, size):
        left = stock + order * size - demand
        return left.clip(0, 5), demand + left.clip(None, 0) - order * size / 3 - stock / 10

    def solve(size):
        mdp = jaxdp.from_function(functools.partial(step, size=size), 6, 2, np.arange(3), law)
        return jaxdp.solve(mdp, 0.9)

    for size, sol in zip(sizes, members(quick_jit(jax.vmap(solve))(sizes)), strict=True):
        following, rewards = step(*np.ogrid[:6, :2, :3], size)
        assert_within_bound(sol, Exact(law @ np.eye(6)[following], rewards @ law, 0.9).optimal)


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_terminal_state_is_worth_nothing_whatever_its_row(kind):
    rewards = np.where(TERMINAL[:, None], 5, R)
    q = jaxdp.q_values(BUILDERS[kind](SHOCK, rewards, TERMINAL), np.ones(S), 0.9)
    assert_close(q, np.where(TERMINAL[:, None], 0, backup(P, R, 1.0 * ~TERMINAL, 0.9)))


def test_repeated_successors_add_up():
    transitions = Sparse([[[0, 0, 1]], [[1, 1, 1]]], np.full((2, 1, 3), 1 / 3))
    assert_within_bound(
        jaxdp.solve(MDP(transitions, [[1 / 3], [5]], terminal=[1]), 0.9), [5 / 6, 0]
    )


def test_a_grid_numbers_its_points_like_numpy():
    grid, index = jaxdp.Grid((3, 4, 2)), np.arange(24)
    points = np.transpose(np.unravel_index(index, grid.shape))
    np.testing.assert_array_equal(grid.point(index), points)
    np.testing.assert_array_equal(grid.index(points), index)
    assert grid.index([[0, 4, 0], [1, -1, 0]]).tolist() == [-1, -1]


LONG = 2100  # too long for a dense factorisation
STATES = np.arange(LONG)


def walk(forward, stay_reward, go_reward, slip):
    """Stay, or try to go forward."""
    successors = np.stack([np.stack([STATES, STATES], -1), np.stack([forward, STATES], -1)], 1)
    probabilities = np.broadcast_to([1 - slip, slip], successors.shape)
    rewards = np.stack(np.broadcast_arrays(stay_reward, go_reward, STATES)[:2], -1)
    return MDP(Sparse(successors, probabilities), rewards)


@pytest.mark.parametrize("slip", [0, 0.25])
@pytest.mark.slow
def test_a_long_ring_and_a_long_corridor(slip, precision):
    gamma, last = 0.999, STATES == LONG - 1
    per_state = gamma * (1 - slip) / (1 - gamma * slip)
    ring = walk((STATES + 1) % LONG, -1, last, slip)
    v = per_state ** STATES[::-1] / (1 - gamma * slip) / (1 - per_state**LONG)
    assert_within_bound(jaxdp.solve(ring, gamma), v, slack=1e-11)
    corridor = walk(STATES + ~last, np.where(last, 1, 1e-3), last, slip)
    assert_within_bound(
        jaxdp.solve(corridor, gamma), per_state ** STATES[::-1] / (1 - gamma), 1e-11
    )


@pytest.mark.parametrize("slip", [0, 0.25])
@pytest.mark.slow
def test_a_long_corridor_undiscounted_and_the_visits_to_a_long_ring(slip):
    last = STATES == LONG - 1
    corridor = walk(STATES + ~last, -1.0 * ~last, -1.0 * ~last, slip)
    assert_within_bound(jaxdp.solve(corridor, 1.0), -STATES[::-1] / (1 - slip))
    ring, onward = walk((STATES + 1) % LONG, -1, last, slip), np.ones(LONG, int)
    per_state = 0.999 * (1 - slip) / (1 - 0.999 * slip)
    visits = per_state**STATES / (1 - 0.999 * slip) / (1 - per_state**LONG)
    assert_close(jaxdp.occupancy(ring, onward, 0.999, 0)[:, 1], visits, factor=10)


@pytest.mark.slow
def test_a_long_ring_on_average():
    ring = walk((STATES + 1) % LONG, -1, STATES == LONG - 1, slip=0)
    sol = jaxdp.solve_average(ring)
    assert abs(float(sol.gain) - 1 / LONG) <= sol.error_bound
    assert_close(jaxdp.stationary(ring, np.ones(LONG, int)), np.full(LONG, 1 / LONG), factor=10)


@pytest.mark.parametrize("goal_absorbs", [True, False])
def test_an_enclosed_cell_in_a_large_maze_is_noticed_promptly(goal_absorbs):
    """Head east or south on a torus, and sometimes slip back. It has the ring's shape."""
    cells, here = STATES.reshape(42, 50), STATES[:, None, None]
    ways = [[np.roll(cells, step, axis).ravel() for step in (-1, 1)] for axis in (1, 0)]
    successors, enclosed = np.transpose(ways, (2, 0, 1)), cells[20, 30]
    walls = (cells // 50 % 4 == 1) & (cells % 10 > 2)
    blocked = walls.ravel()[successors] | (successors == enclosed) | (here == enclosed)
    successors = np.where(blocked | (goal_absorbs & (here == 0)), here, successors)
    P = Sparse(successors, np.broadcast_to([0.8, 0.2], successors.shape))
    with pytest.raises(jaxdp.ConvergenceError, match="GAIN_VARIES") as failure:
        jaxdp.solve_average(MDP(P, np.outer(STATES == 0, [1.0, 1.0])), max_iterations=200)
    # A prize that is revisited shows its gain only once news of it has crossed the maze.
    assert failure.value.solution.iterations <= (10 if goal_absorbs else 30)


def test_a_ring_of_200_000_states_takes_megabytes():
    states = np.arange(200_000)
    matrix = scipy.sparse.csr_array((np.ones(len(states)), (states, np.roll(states, -1))))
    mdp = MDP(matrix, np.ones(len(states)))
    solve = jax.jit(lambda mdp: jaxdp.solve(mdp, 0.9)).lower(mdp).compile()
    assert solve.memory_analysis().temp_size_in_bytes < 100e6
    assert_within_bound(solve(mdp), np.full(len(states), 10))
    with pytest.raises(ValueError, match="160 GB"):
        mdp.to_dense()


def test_one_long_row_does_not_widen_the_others():
    matrix = scipy.sparse.vstack(
        [np.full((1, 20_000), 1 / 20_000), scipy.sparse.eye(20_000).tocsr()[1:]]
    )
    assert sum(x.nbytes for x in jax.tree.leaves(Sparse.from_scipy(matrix))) < 1e6


def test_savings_whose_dense_arrays_could_not_be_built():
    levels = np.arange(2000, dtype=np.float32)
    mdp = MDP(Exogenous(np.full((10, 10), 0.1)), 1 - abs(levels - levels.repeat(10)[:, None]))
    sol = jaxdp.solve(mdp, 0.95)
    assert_within_bound(sol, np.full(20_000, 20))
    np.testing.assert_array_equal(sol.policy, levels.repeat(10))
    with pytest.raises(ValueError, match=r"3\.2 TB"):
        mdp.to_dense()
