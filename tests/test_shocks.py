"""Several shocks, lotteries and life cycles, against the dense model that they stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, Exogenous, lottery
from tests.families import assert_close, assert_within_bound
from tests.oracles import Exact, long_run

N, SIZES, A = 4, (2, 3), 3
Z, S = 6, 24


def parts(seed=0, K=2):
    rng = np.random.default_rng(seed)
    chains = tuple(rng.dirichlet(np.ones(n), n) for n in SIZES)
    chains[1][0] = 0.5, 0.5, 0
    lottery = rng.integers(N, size=(S, A, K)), rng.dirichlet(np.ones(K), (S, A))
    return chains, *lottery, rng.normal(size=(S, A))


def multiplied_out(chains, choices, weights):
    levels = (weights[..., None] * np.eye(N)[choices]).sum(2)
    shocks = np.tile(functools.reduce(np.kron, chains), (N, 1))
    return np.einsum("sai,sz->saiz", levels, shocks).reshape(S, -1, S)


@pytest.mark.parametrize("K", [2, 9])
def test_the_model_is_the_product(K, precision):
    *arrays, R = parts(K=K)
    mdp, P = MDP(Exogenous(*arrays), R), multiplied_out(*arrays)
    assert_close(mdp.to_dense().P, P, precision)
    sol = jaxdp.solve(mdp, 0.99999)  # near enough to 1 for the certificate
    assert Exact(P, R, 0.99999).error(sol.v) <= sol.error_bound < 1e-3 * abs(sol.v).max()


def test_total_reward_and_the_long_run():
    *arrays, R = parts()
    mdp, P = MDP(Exogenous(*arrays), -abs(R), terminal=[0, 7]), multiplied_out(*arrays)
    assert_within_bound(jaxdp.solve(mdp, 1.0), Exact(P, -abs(R), 1, mdp.terminal).optimal)
    probs = np.random.default_rng(0).dirichlet(np.ones(A), S)
    shares = jaxdp.stationary(mdp.replace(terminal=None), probs)
    assert_close(shares, long_run(np.einsum("sa,sat->st", probs, P))[0])


@pytest.mark.slow
def test_derivatives_in_the_shocks_and_the_weights(float64):
    chains, choices, weights, R = parts()

    def value(P):
        return jaxdp.solve(MDP(P, R), 0.9, temperature=0.5).v[0]

    def dense(chains, weights):
        levels = (weights[..., None] * np.eye(N)[choices]).sum(2)
        return jnp.einsum("sai,sz->saiz", levels, jnp.tile(jnp.kron(*chains), (N, 1)))

    ours = jax.grad(lambda c, w: value(Exogenous(c, choices, w)), (0, 1))(chains, weights)
    plain = jax.grad(lambda c, w: value(dense(c, w).reshape(S, A, S)), (0, 1))(chains, weights)
    assert_close(ours, plain, "float64")


def test_shocks_that_are_too_many_to_multiply_out():
    """The joint matrix would have 2.6e10 entries. Rewards add up by shock, and so do values."""
    rng = np.random.default_rng(0)
    chains = tuple(rng.dirichlet(np.ones(20), 20) for _ in range(4))
    pay = rng.random((4, 20))
    values = [np.linalg.solve(np.eye(20) - 0.9999 * c, r) for c, r in zip(chains, pay, strict=True)]
    R, v = (functools.reduce(np.add.outer, x).ravel() for x in (pay, values))
    sol = jaxdp.solve(MDP(Exogenous(chains), R), 0.9999, tol=0.1)
    assert_within_bound(sol, v, slack=1e-9)


def test_tables_by_level_and_shock():
    chains, choices, weights, R = parts()
    flat = MDP(Exogenous(chains, choices, weights), R, mask=R > -2, discount=R * 0 + 0.5)
    for axes in (N, *SIZES), (N, Z):
        c, w, r = (x.reshape(*axes, *x.shape[1:]) for x in (choices, weights, R))
        mdp = MDP(Exogenous(chains, c, w), r, mask=r > -2, discount=r * 0 + 0.5)
        assert_close(mdp, flat, factor=0)


def test_a_lottery_keeps_the_mean(precision):
    grid, x = np.array([-1.0, 0.0, 0.5, 4.0]), np.array([[-7, -1, -0.25], [0.5, 4, 9]])
    for choices, weights in lottery(grid, x), jax.jit(lottery)(grid, x):
        assert choices.shape == weights.shape == (2, 3, 2) and weights.dtype == precision
        assert (weights >= 0).all() and (np.diff(choices) == 1).all()
        assert_close((weights * grid[choices]).sum(-1), x.clip(-1, 4), precision)

    def mean(x):
        choices, weights = lottery(grid, x)
        return (weights * jnp.asarray(grid)[choices]).sum()

    assert_close(jax.grad(mean)(x), np.array([[0, 1, 1], [1, 1, 0.0]]), precision)


@pytest.mark.slow
def test_an_off_grid_policy_has_a_stationary_distribution_with_a_slope(precision):
    """Keeping a share k of the assets and saving all income gives a mean of income / (1 - k)."""
    grid, income = np.linspace(0, 20, 200), np.array([0.5, 1.5])

    def mean_assets(kept):
        saved = (kept * grid[:, None] + income).ravel()
        P = Exogenous([[0.9, 0.1], [0.1, 0.9]], *lottery(grid, saved))
        shares = jaxdp.stationary(MDP(P, np.zeros(400)), np.zeros(400, int))
        return shares @ grid.repeat(2)

    assert_close(jax.value_and_grad(mean_assets)(0.8), (5.0, 25.0), precision, factor=4)


def test_errors_name_the_remedy():
    chains, choices, weights, R = parts()
    for build, message in [
        (lambda: Exogenous(chains, weights[..., 0]), "jaxdp.lottery"),
        (lambda: Exogenous(chains, (choices, weights)), r"\*lottery"),
        (lambda: Exogenous(chains, choices, weights[:, :2]), r"both have shape \[S, A, K\]"),
        (lambda: Exogenous((chains[0], weights[0])), r"shock\[1\] must have shape"),
        (lambda: MDP(Exogenous([chains[0]] * 2), R), "independent shocks go in a tuple"),
        (lambda: MDP(Exogenous((chains[0] * 2, chains[1] / 2), choices, weights), R), "sum to 2"),
        (lambda: MDP(Exogenous(chains, choices, weights * 0.9), R), "sum to 0.9"),
        (lambda: MDP(Exogenous(chains, choices + 1, weights), R), "out of range"),
        (lambda: lottery([0, 2, 2], 1.0), r"grid\[1\] is 2.0 and grid\[2\] is 2.0"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()


@pytest.mark.slow
def test_a_life_cycle(precision):
    """Rewards, shocks and discounts by age, of which one is 0 and one is above 1."""
    (_, choices, weights, R), T, rng = parts(), 7, np.random.default_rng(0)
    shocks = tuple(rng.dirichlet(np.ones(n), (T, n)) for n in SIZES)
    rewards, gamma = 3 + rng.normal(size=(T, S, A)), np.array([0.9, 1.2, 0.5, 1, 0.99, 0, 0.7])
    P = [multiplied_out([x[t] for x in shocks], choices, weights) for t in range(T)]
    by_age = {"rewards": rewards, "transitions": shocks}

    for own in None, rng.uniform(0.5, 1.1, (S, A)):
        mdp = MDP(Exogenous(tuple(x[0] for x in shocks), choices, weights), R, discount=own)
        v = [np.ones(S)]
        for t in reversed(range(T)):
            v.insert(
                0, (rewards[t] + gamma[t] * (1 if own is None else own) * (P[t] @ v[0])).max(1)
            )
        sol = jaxdp.backward_induction(mdp, T, gamma, final_value=1.0, **by_age)
        assert abs(sol.v - np.array(v)).max() <= sol.error_bound < 1e-3

        visits = jaxdp.occupancy(mdp, sol.policy, gamma, 0, horizon=T, per_step=True, **by_age)
        assert_close((visits * rewards).sum(), v[0][0], precision)

    keys = jax.random.split(jax.random.key(0), 10_000)
    lives = jax.vmap(lambda key: jaxdp.simulate(key, mdp, sol.policy, 0, T, **by_age))(keys)
    totals = lives.total(gamma)
    assert abs(totals.mean() - v[0][0]) < 4 * totals.std() / len(keys) ** 0.5


def test_the_slope_in_each_steps_discount(float64):
    mdp, gamma = MDP(np.ones((1, 1, 1)), [2.0]), np.array([0.9, 1.5, 0.5])
    slope = jax.grad(lambda g: jaxdp.backward_induction(mdp, 3, g, final_value=4.0).v[0, 0])
    assert_close(slope(gamma), np.array([2 + 1.5 * 4, 0.9 * 4, 0.9 * 1.5 * 4]), "float64")
    with pytest.raises(ValueError, match=r"gamma\[1\] is -1.0"):
        jaxdp.backward_induction(mdp, 3, [0.9, -1, 0.5])
    with pytest.raises(ValueError, match="one for each of the 4 steps"):
        jaxdp.backward_induction(mdp, 4, gamma)


def test_tables_that_keep_the_parts_of_the_state_apart():
    rng, (T, N, Z, A) = np.random.default_rng(0), (7, 5, 2, 3)
    shock, amounts = rng.dirichlet(np.ones(Z), (T, Z)), rng.uniform(0, 4, (T, N, Z, A))
    for shocks in shock, shock[0]:
        apart = jaxdp.Exogenous(shocks, *jaxdp.lottery(np.arange(N), amounts))
        flat = jaxdp.Exogenous(shocks, *jaxdp.lottery(np.arange(N), amounts.reshape(T, -1, A)))
        assert np.array_equal(apart.weights, flat.weights)
    d, P = rng.random((N, Z)), jax.tree.map(lambda x: x[0], apart)
    assert np.allclose(jaxdp.MDP(P, amounts[0], discount=d).discount, d.ravel())
