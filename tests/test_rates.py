"""Models in continuous time, against their generators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

import jaxdp
from jaxdp import Status, from_rates
from tests.families import assert_close, assert_within_bound

MACHINE = np.array([[[0.0, 1.0]], [[4.0, 0.0]]])
S, A = 8, 3


def generator(Q):
    return Q - Q.sum(-1, keepdims=True) * np.eye(len(Q))[:, None]


def random_rates(seed=0):
    """Rates over six orders of magnitude, of which one pair has none; rewards; and lumps."""
    rng = np.random.default_rng(seed)
    Q = (
        10 ** rng.uniform(-3, 3, (S, A, S))
        * (rng.random((S, A, S)) < 0.4)
        * (1 - np.eye(S)[:, None])
    )
    Q[np.arange(S), :, np.arange(S) - 1] += 0.1
    Q[0, 1] = 0
    return Q, rng.normal(size=(S, A)), rng.normal(size=(S, A)) / (1 + Q.sum(-1))


def test_a_machine_that_fails_and_is_repaired(precision):
    mdp = from_rates(MACHINE, [10, 0])
    assert_within_bound(jaxdp.solve(mdp, np.exp(-0.1)), [80.392157, 78.431373], slack=1e-8)
    average = jaxdp.solve_average(mdp)
    assert abs(average.gain - 8) <= average.error_bound < 1e-3
    assert_close(jaxdp.stationary(mdp, [0, 0]), np.array([0.8, 0.2]), precision)
    assert mdp.duration.tolist() == [[1], [0.25]]


def queue(size, arrival=3.0):
    present = np.arange(size)[:, None]
    successors = np.broadcast_to((present[..., None] + [-1, 1]).clip(0, size - 1), (size, 3, 2))
    rates = jnp.stack(jnp.broadcast_arrays(jnp.array([2.0, 4, 8]), arrival + 0.0 * present), -1)
    return from_rates(jaxdp.Sparse(successors, rates), -present - (present > 0) * [9.0, 13, 21])


@pytest.mark.slow
def test_a_queue_with_three_speeds(precision):
    for size in 50, 5000:
        sol = jaxdp.solve_average(queue(size))
        assert abs(sol.gain + 8.475) <= sol.error_bound + 1e-9 < 1e-2


@pytest.mark.slow
def test_the_slope_of_a_queues_cost(float64):
    def cost(arrival):
        return -jaxdp.solve_average(queue(50, arrival)).gain

    difference = (cost(3 + 1e-5) - cost(3 - 1e-5)) / 2e-5
    assert jax.grad(cost)(3.0) == pytest.approx(float(difference), rel=1e-6)


@pytest.mark.slow
def test_against_linear_programmes(precision):
    for seed in range(6):
        Q, R, lump = random_rates(seed)
        mdp, G, rates = from_rates(Q, R, lump=lump), generator(Q).reshape(-1, S), Q.sum(-1)
        own = np.eye(S).repeat(A, 0)
        paid = (R + lump * (rates + 0.05)).ravel()
        v = scipy.optimize.linprog(np.ones(S), G - 0.05 * own, -paid, bounds=(None, None)).x
        sol = jaxdp.solve(mdp, np.exp(-0.05))
        assert_within_bound(sol, v, slack=1e-9)
        q = lump + (R + Q @ v) / (0.05 + rates)
        assert_close(sol.q, q, precision, factor=10)

        equations = np.vstack([G.T, np.ones(S * A)])
        shares = scipy.optimize.linprog(
            -(R + lump * rates).ravel(), None, None, equations, np.eye(S + 1)[S]
        )
        sol = jaxdp.solve_average(mdp)
        assert abs(sol.gain + shares.fun) <= sol.error_bound + 1e-9 < 1e-2


def test_every_form_of_the_rates():
    Q, R, _ = random_rates()
    first = from_rates(Q, R)
    matrices = [scipy.sparse.csr_array(generator(Q)[:, a]) for a in range(A)]
    listed = jaxdp.Sparse(np.broadcast_to(np.arange(S), Q.shape), Q + 7 * np.eye(S)[:, None])
    for form in generator(Q), matrices, dict(enumerate(matrices)), listed:
        mdp = from_rates(form, R).to_dense()
        assert_close((mdp.P, mdp.duration), (first.P, first.duration))
    traced = jax.jit(lambda q: from_rates(listed.replace(probabilities=q), R))(listed.probabilities)
    assert_close(traced.to_dense().P, first.P)
    assert_close(from_rates(np.stack([Q, 2 * Q]), np.stack([R, R])).duration[1], first.duration / 2)


@pytest.mark.slow
def test_time_spent_and_derivatives(float64):
    Q, R, _ = random_rates()
    policy, states = np.ones(S, int), np.arange(S)

    def by_formula(Q, gamma):
        G = (Q - Q.sum(-1, keepdims=True) * jnp.eye(S)[:, None])[states, policy]
        return jnp.linalg.inv(-jnp.log(gamma) * jnp.eye(S) - G)[3]

    mdp = from_rates(Q, R)
    assert_close(jaxdp.occupancy(mdp, policy, 0.9, 3)[:, 1], by_formula(Q, 0.9), "float64")
    ours = jax.grad(lambda Q, g: jaxdp.evaluate(from_rates(Q, R), policy, g).v[3], (0, 1))
    plain = jax.grad(lambda Q, g: by_formula(Q, g) @ R[:, 1], (0, 1))
    assert_close(ours(Q, 0.9), plain(Q, 0.9), "float64")

    shares = scipy.linalg.null_space(generator(Q)[:, 0].T)[:, 0]
    np.testing.assert_allclose(jaxdp.stationary(mdp, 0 * policy), shares / shares.sum(), 1e-7)


@pytest.mark.slow
def test_a_state_that_is_never_left():
    """Work costs 1 an hour for two hours on average, and then a prize of 5 is paid once."""
    mdp = from_rates([[[0, 0.5]], [[0, 0]]], [-1, 0], lump=[0, 5])
    assert_within_bound(jaxdp.solve(mdp, 1.0), [3, 5])
    assert_within_bound(jaxdp.solve(mdp, np.exp(-0.5)), [1.5, 5])
    assert jaxdp.solve_average(mdp).gain == pytest.approx(0, abs=1e-6)
    path = jaxdp.simulate(jax.random.key(0), mdp, [0, 0], 0, 4)
    assert path.alive.tolist() == [True, True, False, False]
    assert path.durations[1] == np.inf
    assert path.total() == pytest.approx(5 - path.durations[0])


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.slow
def test_the_slope_at_a_rate_of_zero(form, precision):
    """A machine that fails at rate 2 is up for x / (2 + x) of the time, if repaired at rate x."""

    def machine(x):
        rates = jnp.array([2.0, x])[:, None, None]
        Q = rates * (MACHINE > 0) if form == "dense" else jaxdp.Sparse([[[1]], [[0]]], rates)
        return from_rates(Q, [10, 1])

    assert_close(jax.grad(lambda x: jaxdp.solve_average(machine(x)).gain)(0.0), 9 / 2)
    assert_close(jax.grad(lambda x: jaxdp.stationary(machine(x), [0, 0])[0])(0.0), 1 / 2)


@pytest.mark.slow
def test_slopes_beside_a_large_level():
    """In float32, the values' common level is 1e7 times what a change of the rates acts on."""
    up, down, r = np.eye(50, k=1), np.eye(50, k=-1), 1e-5
    system = r * np.eye(50) - generator((80 * up + 100 * down)[:, None])[:, 0]
    v = np.linalg.solve(system, -np.arange(50))
    exact = [np.linalg.solve(system, generator(x[:, None])[:, 0] @ v)[0] for x in (up, down)]

    def value(rates):
        mdp = from_rates((rates[0] * up + rates[1] * down)[:, None], -np.arange(50))
        return jaxdp.solve(mdp, float(np.exp(-r))).v[0]

    assert_close(jax.grad(value)(jnp.array([80.0, 100.0])), np.array(exact))


@pytest.mark.slow
def test_a_choice_of_staying_for_ever():
    Q, ends = [[[0, 1], [0, 0]], [[0, 0], [0, 0]]], [False, True]
    paid = from_rates(Q, [[-1, 0], [0, 0]], lump=[[0, 5], [0, 0]], terminal=ends)
    assert_within_bound(jaxdp.solve(paid, 1.0), [5, 0])
    assert_within_bound(jaxdp.solve(paid, 1.0, must_end=True), [-1, 0])
    assert_within_bound(jaxdp.evaluate(paid, np.full((2, 2), 0.5), 1.0), [2, 0])
    for walk in jaxdp.stationary, lambda mdp, policy: jaxdp.evaluate(mdp, policy, 1.0):
        with pytest.raises(ValueError, match="state 0, action 1 has no rate"):
            walk(paid.replace(lump=None), np.full((2, 2), 0.5))
    for rate, gamma in (0, 1.0), (0.01, [1.05]):
        with pytest.raises(ValueError, match="state 1, action 0 is left too slowly"):
            jaxdp.backward_induction(from_rates([[[0, 1]], [[rate, 0]]], [0, 1]), 1, gamma)


def test_nothing_is_mismatched_or_dropped():
    Q, R = (
        {"slow": [[0, 1], [1, 0]], "fast": [[0, 9], [9, 0]]},
        {"fast": [-9, -9], "slow": [-1, -1]},
    )
    mdp = from_rates(Q, R)
    assert mdp.R[0].tolist() == [-1, -9]
    for changes, message in [
        ({"R": R}, "only numbered"),
        ({"P": mdp.P}, "call from_rates again"),
        ({"R": np.zeros((2, 2, 2))}, "per unit of time"),
    ]:
        with pytest.raises(ValueError, match=message):
            mdp.replace(**changes)
    with pytest.raises(ValueError, match="terminal_value=lump"):
        from_rates([[[0, 1]], [[0, 0]]], [-1, 0], lump=[0, 100], terminal=[False, True])


def test_simulated_times():
    mdp, keys = (
        from_rates(MACHINE, [10, 0], lump=[0, -2]),
        jax.random.split(jax.random.key(0), 4000),
    )
    paths = jax.vmap(lambda key: jaxdp.simulate(key, mdp, [0, 0], 0, 200))(keys)
    repairs = paths.durations[:, 1::2]
    assert_close([repairs.mean(), repairs.std()], [0.25, 0.25], factor=100)
    assert paths.rewards.sum() / paths.times[:, -1].sum() == pytest.approx(8 - 2 / 1.25, rel=1e-2)
    totals, value = paths.total(np.exp(-0.1)), jaxdp.solve(mdp, np.exp(-0.1)).v[0]
    assert abs(totals.mean() - value) < 4 * totals.std() / len(keys) ** 0.5


def test_errors_name_the_place():
    Q, R, _ = random_rates()
    for value, place, message in [
        (-2, (3, 1, 5), "state 3, action 1: the rate to next state 5 is -2"),
        (np.nan, (3, 1, 5), "state 3, action 1: the rate to next state 5 is nan"),
        (
            1,
            (3, 1, 3),
            r"state 3, action 1: the diagonal Q\[3, 1, 3\] is 1; it must be 0, or minus",
        ),
    ]:
        bad = Q.copy()
        bad[place] = value
        for form in bad, scipy.sparse.csr_array(bad.reshape(-1, S)):
            with pytest.raises(ValueError, match=message):
                from_rates(form, R)
        from_rates(bad, R, mask=np.arange(S * A).reshape(S, A) != 3 * A + 1)
    traced = jax.jit(lambda Q: jaxdp.backward_induction(from_rates(Q, R), 1).status)
    assert traced(bad) == Status.BAD_TIMING
    with pytest.raises(ValueError, match=r"state 1: lump\[1\] is inf"):
        from_rates(MACHINE, [1, 0], lump=[0, np.inf])
    with pytest.raises(ValueError, match="no duration="):
        from_rates(MACHINE, [1, 0], duration=[1, 1])
