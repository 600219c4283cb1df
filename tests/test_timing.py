"""Discounts and durations that differ between pairs, under every criterion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxdp
from jaxdp import MDP, ConvergenceError, Status
from tests import families
from tests.families import SOLVERS, assert_close, assert_within_bound, members, moves, no_faults
from tests.oracles import Exact, digits, every_policy, long_run

S, A = 6, 3
KEEP = np.array([[[0.7, 0.3]], [[0.3, 0.7]]])
DISCOUNTS = {
    "mild": lambda rng: rng.uniform(0.8, 0.99, (S, A)),
    "wide": lambda rng: rng.choice([0, 1e-6, 0.5, 0.99, 0.9999], (S, A)),
    "near one": lambda rng: 1 - 10 ** rng.uniform(-5, -3, (S, A)),
    "some are one": lambda rng: rng.choice([0, 0.9, 1, 1], (S, A)),
    "some grow": lambda rng: np.where(rng.random((S, A)) < 0.2, 1.1, rng.uniform(0.3, 0.9, (S, A))),
}


def exact(P, R, discount, **options):
    oracle = Exact(P, R, **options)
    oracle.P = oracle.P * digits(np.broadcast_to(discount, R.shape))[..., None]
    return oracle


def radii(P, R, discount):
    """The spectral radius of each policy's discounted chain."""
    chains, _ = every_policy(P * discount[..., None], R)
    return abs(np.linalg.eigvals(chains)).max(1)


@functools.cache
def discounted_family():
    """Models in which every policy has finite values, or at worst endless costs."""
    rng, found = np.random.default_rng(0), []
    for name, P, R in zip(*families.assorted(S, A, 1)[:3], strict=True):
        for kind, draw in DISCOUNTS.items():
            d = draw(rng)
            if kind == "some are one":
                R = np.where(d == 1, -abs(R), R)
            if kind != "some grow" or radii(P, R, d).max() < 0.999:
                found.append((f"{name}, {kind}", P, R, d, exact(P, R, d)))
    return found


def batch_of(family, name):
    _, P, R, table, _ = zip(*family, strict=True)
    return MDP(np.array(P), np.array(R), **{name: np.array(table)})


@families.in_precisions("solver", ["solve", "policy_iteration"], float64=["solve"])
def test_every_state_is_right_and_within_the_bound(solver, precision):
    family, faults = discounted_family(), []
    solve = functools.partial(SOLVERS[solver], gamma=1.0)
    tolerance = 10 * np.finfo(precision).eps ** 0.5
    for (name, *_, oracle), sol in zip(
        family, members(jax.vmap(solve)(batch_of(family, "discount"))), strict=True
    ):
        if not sol.converged:
            faults.append(f"{name}: {families.outcome(sol)}")
        elif not oracle.error(sol.v) <= sol.error_bound < np.inf:
            faults.append(f"{name}: off by {oracle.error(sol.v)}, beyond {sol.error_bound}")
        elif oracle.loss(sol.policy) > sol.loss_bound:
            faults.append(f"{name}: loses {oracle.loss(sol.policy)}, beyond {sol.loss_bound}")
        elif np.isfinite(truth := oracle.optimal.astype(float)).all():
            allowed = tolerance * oracle.sizes()[0] + 1e-30 * float(oracle.scale)
            if (abs(sol.v - truth) > allowed).any():
                faults.append(f"{name}: {sol.v} is not {truth}")
    no_faults(faults)


def test_a_discount_above_one(precision):
    mdp = MDP(KEEP, np.ones(2), discount=[0.85, 1.04])
    assert_within_bound(jaxdp.solve(mdp, 1.0), [17.222222, 23.431373], slack=3e-8)
    assert_close(jaxdp.occupancy(mdp, [0, 0], 1.0, 1).sum(), 23.431373, "float32")
    assert_close(jaxdp.backward_induction(mdp, 500).v[0], np.array([17.222222, 23.431373]))
    for R in [1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]:
        with pytest.raises(ConvergenceError, match=r"UNBOUNDED.*multiply to 1 or more"):
            jaxdp.solve(mdp.replace(R=R, discount=[0.99, 1.04]), 1.0)
    with pytest.raises(ConvergenceError, match="unbounded"):
        jaxdp.occupancy(mdp.replace(discount=[0.99, 1.04]), [0, 0], 1.0, 0)


def test_where_some_policy_grows_without_end():
    """Waiting multiplies what follows by 1.1. The end is worth what leaving pays, once."""

    def wait_or_leave(waiting, leaving):
        mdp = MDP(moves([[0, 1], [1, 1]]), [[waiting, leaving], [0, 0]], discount=[1.1, 1.1])
        return jaxdp.solve(mdp, 1.0, strict=False)

    for waiting, leaving in (-1, -20), (-1, 5), (-1e-2, -100):
        sol = wait_or_leave(waiting, leaving)
        assert_within_bound(sol, [leaving, 0])
        assert sol.policy[0] == 1
        assert np.isclose(sol.q[0, 0], waiting + 1.1 * leaving)
    # In the last, -20 solves the Bellman equation, and yet waiting earns ever more.
    for waiting, leaving in (-1, 11), (1, 5), (1, -20):
        assert wait_or_leave(waiting, leaving).status == Status.UNBOUNDED


@pytest.mark.slow
def test_growth_that_is_slow_or_only_passing():
    debt = MDP([[[1.0], [1.0]]], [[-0.01, -50]], discount=np.array([[1.0001, 0]]))
    assert_within_bound(jaxdp.solve(debt, 1.0), [-50])

    def beside_a_loop(first, last):
        R = [[first, 1], [1, 1], [0, 0], [last, last]]
        return MDP(moves([[0, 1], [2, 2], [2, 2], [3, 3]]), R, discount=[1, 1.01, 1, 1])

    assert_within_bound(jaxdp.solve(beside_a_loop(0, 0), 1.0), [2, 1, 0, 0])
    assert_within_bound(jaxdp.solve(beside_a_loop(0, -1), 1.0), [2, 1, 0, -np.inf])
    assert jaxdp.solve(beside_a_loop(1, 0), 1.0, strict=False).status == Status.UNBOUNDED


@pytest.mark.slow
def test_a_long_way_of_growth(precision):
    mdp = MDP(
        jaxdp.Sparse(np.arange(1, 301).clip(0, 299)[:, None, None], np.ones((300, 1, 1))),
        np.ones(300),
        discount=np.full(300, 1.035),
        terminal=[299],
    )
    sol = jaxdp.solve(mdp, 1.0, strict=False)
    assert sol.status in (Status.CONVERGED, Status.PRECISION)
    assert sol.converged or precision == "float32"
    assert abs(sol.v[0] - (1.035**299 - 1) / 0.035) <= sol.error_bound or not sol.converged


def test_the_textbook_keeps_its_meaning_where_actions_are_ruled_out():
    mdp = MDP(moves([[0, 1], [1, 1]]), [[-1, -20], [0, 0]], discount=[1.1, 1.1])
    second = jaxdp.value_iteration(mdp, 1.0, max_iterations=2, strict=False)
    assert second.v[0] == pytest.approx(-2.1) and not second.converged
    assert_within_bound(jaxdp.policy_iteration(mdp, 1.0, policy0=[0, 0]), [-20, 0])


def test_rare_visits_that_add_up_without_end():
    P = [[[0, 1e-5, 1 - 1e-5]], [[0, 0.9, 0.1]], [[0, 0, 1]]]
    mdp = MDP(P, [1, 1, 0], discount=[1, 1.5, 0.5])
    with pytest.raises(ConvergenceError, match="unbounded"):
        jaxdp.occupancy(mdp, [0, 0, 0], 1.0, 0)
    assert_close(jaxdp.occupancy(mdp, [0, 0, 0], 1.0, 2)[:, 0], np.array([0, 0, 2]))


def test_no_duration_is_long_enough_to_hide_a_dead_end():
    R = [[5, 1], [-np.inf, -np.inf]]
    mdp = MDP(moves([[1, 0], [1, 1]]), R, duration=[[200, 1], [1, 1]], dead_ends=True)
    assert_within_bound(jaxdp.solve(mdp, 0.5), [2, -np.inf])


def test_a_gradient_in_the_whole_model():
    mdp = MDP(KEEP, np.ones(2), discount=[0.5, 0.5])
    slopes = jax.grad(lambda mdp: jaxdp.solve(mdp, 1.0).v[0])(mdp)
    assert_close(slopes.timing.discount.sum(), 4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_a_constant_table_is_the_plain_model(solver):
    P, R = families.random_mdp()
    plain = SOLVERS[solver](MDP(P, R), 0.81)
    for table in {"discount": np.full((S, A), 0.9)}, {"duration": np.full((S, A), 2)}:
        sol = SOLVERS[solver](MDP(P, R, **table), 0.9)
        assert_close((sol.v, sol.q), (plain.v, plain.q), factor=4)
        assert (sol.policy == plain.policy).all()


def timed(seed=0):
    """A model with both tables, a terminal value and a mask; and its discounted P."""
    rng = np.random.default_rng(seed)
    P, R = families.random_mdp(seed)
    d, t = rng.uniform(0.7, 1, (S, A)), rng.uniform(0, 3, (S, A))
    d[0, 0], t[1, 1], R[2, 2] = 0, 0, -np.inf
    return MDP(P, R, discount=d, duration=t, terminal=[5], terminal_value=2.0), d * 0.9**t


def by_formula(mdp, probs, gamma):
    """A policy's values in plain JAX, for `timed`."""
    live = jnp.arange(S) < 5
    weights = probs * mdp.discount * gamma**mdp.duration * live[:, None]
    chain = jnp.einsum("sa,sat->st", weights, mdp.P)
    rewards = (probs * jnp.where(mdp.mask, mdp.R, 0)).sum(1)
    return jnp.linalg.solve(jnp.eye(S) - chain, jnp.where(live, rewards, 2.0))


def test_single_steps_and_sweeps_in_place(float64):
    (mdp, d), v = timed(), np.append(np.arange(5.0), 2)
    q = np.asarray(mdp.R + d * (mdp.P @ v))
    assert_close(jaxdp.q_values(mdp, v, 0.9)[:5], q[:5], "float64")
    swept = v.copy()
    for s in range(5):
        swept[s] = (mdp.R[s] + d[s] * (mdp.P[s] @ swept)).max()
    once = jaxdp.value_iteration(mdp, 0.9, v0=v, in_place=True, max_iterations=1, strict=False)
    assert_close(once.v, swept, "float64")


def test_a_temperature(float64):
    P, R = families.random_mdp()
    d = DISCOUNTS["wide"](np.random.default_rng(0))
    oracle, sol = (
        exact(P, R, d, temperature=0.3),
        jaxdp.solve(MDP(P, R, discount=d), 1, temperature=0.3),
    )
    assert oracle.error(sol.v) <= sol.error_bound < 1e-7 * abs(sol.v).max()
    assert_close(sol.probs, oracle.probs().astype(float), "float64")


@pytest.mark.slow
def test_derivatives_and_visits(float64):
    mdp, _ = timed()
    probs = families.random_policy(np.random.default_rng(0), np.asarray(mdp.R))
    probs[0] = 1, 0, 0  # whose discount is 0

    def value(solver, discount, duration, P, probs, gamma):
        return solver(mdp.replace(P=P, discount=discount, duration=duration), probs, gamma)[
            :2
        ].sum()

    point = mdp.discount, mdp.duration, mdp.P, probs, 0.9
    ours, plain = (
        jax.value_and_grad(functools.partial(value, solver), range(5))(*point)
        for solver in (lambda *args: jaxdp.evaluate(*args).v, by_formula)
    )
    used = np.asarray(mdp.mask & ~mdp.terminal[:, None])
    ours, plain = ((v, *x[:3], np.where(used, x[3], 0), x[4]) for v, x in (ours, plain))
    assert_close(ours, plain, "float64")

    visits = jaxdp.occupancy(mdp, probs, 0.9, 1)
    slope = jax.grad(lambda R: by_formula(mdp.replace(R=R), probs, 0.9)[1])(mdp.R)
    assert_close(visits, slope, "float64")
    assert_close(jaxdp.occupancy(mdp, probs, 0.9, 1, horizon=200), slope, "float64")
    keys = jax.random.split(jax.random.key(0), 20_000)
    totals = jax.vmap(lambda key: jaxdp.simulate(key, mdp, probs, 1, 40).total(0.9))(keys)
    assert abs(totals.mean() - by_formula(mdp, probs, 0.9)[1]) < 4 * totals.std() / len(keys) ** 0.5


@pytest.mark.parametrize("kind", ["mild", "some are one", "some grow", "layered"])
@pytest.mark.slow
def test_thousands_of_states_against_a_linear_programme(kind):
    rng, n = np.random.default_rng(0), 1500
    successors, p = rng.integers(n, size=(n, A, 2)), rng.dirichlet([1, 1], (n, A))
    if kind == "layered":
        successors = np.minimum(np.arange(n)[:, None, None] + successors % 9, n - 1)
    R, d = rng.normal(size=(n, A)), rng.uniform(0.5, 0.98, (n, A))
    if kind in ("some are one", "some grow"):
        is_high = rng.random((n, A)) < 0.1
        R, d = np.where(is_high, -abs(R), R), np.where(is_high, 1 + 0.02 * (kind == "some grow"), d)
    sol = jaxdp.solve(MDP(jaxdp.Sparse(successors, p), R, discount=d), 1.0)

    places = np.arange(n * A).repeat(2), successors.ravel()
    ahead = scipy.sparse.csr_array(((d[..., None] * p).ravel(), places), (n * A, n))
    own = scipy.sparse.kron(scipy.sparse.eye_array(n), np.ones((A, 1)))
    best = scipy.optimize.linprog(np.ones(n), ahead - own, -R.ravel(), bounds=(None, None))
    assert abs(sol.v - best.x).max() <= sol.error_bound + 1e-7 < 1e-2


def test_a_discount_keeps_its_digits_near_one():
    P, R = families.random_mdp()
    d = 1 - np.random.default_rng(0).uniform(1e-8, 1e-7, (S, 1))
    sol = jaxdp.solve(MDP(P, R, discount=d[:, 0]), 1.0)
    assert exact(P, R, d).error(sol.v) <= sol.error_bound < 1e-3 * sol.v.max()


def test_a_discount_of_zero_hides_a_dead_end():
    R, d = [[1.0, 5.0], [-np.inf, -np.inf]], [[0, 0.5], [1, 1]]
    mdp = MDP(moves([[1, 1], [1, 1]]), R, discount=d, dead_ends=True)
    assert jaxdp.solve(mdp, 0.9).v.tolist() == [pytest.approx(1), -np.inf]
    assert jaxdp.backward_induction(mdp, 3).v[0].tolist() == [1, -np.inf]


# Average reward


DURATIONS = {
    "mild": lambda rng: rng.uniform(0.5, 3, (S, A)),
    "wide": lambda rng: 10 ** rng.uniform(-3, 3, (S, A)),
    "tiny": lambda rng: 1e-9 * rng.uniform(1, 2, (S, A)),
    "some are none": lambda rng: np.where(rng.random((S, A)) < 0.2, 0, rng.uniform(1, 2, (S, A))),
}


def gains(P, R, t):
    """The best reward per unit of time from each state; NaN if a loop takes no time."""
    chains, rewards = every_policy(P, R)
    times, limit = every_policy(P, np.where(R > -np.inf, t, R))[1], long_run(chains)
    earned, spent = (np.einsum("nst,nt->ns", limit, x) for x in (rewards, times))
    is_recurrent = np.einsum("nss->ns", limit) > 1e-12
    ratios = earned / np.where(spent > 1e-9 * t.max(), spent, np.nan)
    return np.einsum("nst,nt->ns", limit, np.where(is_recurrent, ratios, 0)).max(0)


@functools.cache
def average_family():
    rng, found = np.random.default_rng(0), []
    for name, P, R in zip(*families.assorted(S, A, 1)[:3], strict=True):
        for kind, draw in DURATIONS.items():
            if name.split()[-1] in ("unit", "signed", "offset"):
                found.append((f"{name}, {kind}", P, R, t := draw(rng), gains(P, R, t)))
    return [member for member in found if np.isfinite(member[-1]).all()]


@families.in_precisions("multichain", [False, True], float64=[False])
@pytest.mark.slow
def test_the_gain_per_unit_of_time(multichain, precision):
    family, faults = average_family(), []
    solve = functools.partial(jaxdp.solve_average, multichain=multichain)
    for (name, _, R, t, truth), sol in zip(
        family, members(jax.vmap(solve)(batch_of(family, "duration"))), strict=True
    ):
        size = max(abs(truth).max(), 0.1 * np.median(abs(R[R > -np.inf])) / t.max())
        if sol.status == Status.GAIN_VARIES and np.ptp(truth) > 1e-9 * size and not multichain:
            continue
        if not sol.converged:
            faults.append(f"{name}: {families.outcome(sol)}")
        elif not abs(sol.gain - truth).max() - 1e-11 * size <= sol.error_bound < 1e-2 * size:
            faults.append(f"{name}: {sol.gain} is not {truth}, within {sol.error_bound}")
    no_faults(faults)


def test_chains_that_all_but_fall_apart():
    """A draw from Dirichlet(0.01) leaves some states once in 1e30 steps."""
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.full(S, 0.01), (500, S, A)), rng.random((500, S, A))
    status = np.asarray(jax.vmap(jaxdp.solve_average)(MDP(P, R)).status)
    assert set(status.tolist()) <= {Status.CONVERGED, Status.GAIN_VARIES, Status.SLOW_MIXING}
    assert (status == Status.SLOW_MIXING).mean() < 0.015


@pytest.mark.slow
def test_switching_in_no_time():
    """Two machines earn 1 and 3, and each may break down into the other's place."""

    def plant(cost):
        P = np.stack([KEEP[:, 0], np.eye(2)[::-1]], 1)
        return MDP(P, [[1, -cost], [3, 0]], duration=[[1, 0], [1, 0]])

    sol = jaxdp.solve_average(plant(2.0))
    assert abs(sol.gain - (3 - 0.3 * 2)) <= sol.error_bound < 1e-3
    for cost in 0.0, -1.0:
        with pytest.raises(ConvergenceError, match=r"UNBOUNDED.*takes no time"):
            jaxdp.solve_average(plant(cost))
    assert_within_bound(jaxdp.solve(plant(0.0), 0.9), [30, 30])


def test_shares_of_time_and_the_slope_of_the_gain(float64):
    (P, R), rng = families.random_mdp(), np.random.default_rng(0)
    t, probs = DURATIONS["wide"](rng), families.random_policy(rng, R)

    def by_formula(P, t, probs):
        balance = jnp.eye(S) - jnp.einsum("sa,sat->ts", probs, P) + 1
        steps = jnp.linalg.solve(balance, jnp.ones(S))
        time = steps * (probs * t).sum(1)
        return steps @ (probs * R).sum(1) / time.sum(), time / time.sum()

    def ours(P, t, probs):
        mdp = MDP(P, R, duration=t)
        return jaxdp.solve_average(mdp, policy=probs).gain, jaxdp.stationary(mdp, probs)

    directions = (
        P[::-1] - P,
        t * rng.normal(size=t.shape),
        (probs > 0) * (probs**2 - probs * (probs**2).sum(1, keepdims=True)),
    )
    found, expected = (jax.jvp(f, (P, t, probs), directions) for f in (ours, by_formula))
    assert_close(found, expected, "float64")


# Input


def test_errors_name_the_place():
    P, R = families.random_mdp()
    bad = np.where(np.arange(A) == 2, -1.0, np.ones((S, A)))
    for name in "discount", "duration":
        with pytest.raises(ValueError, match=rf"state 0, action 2: {name}\[0, 2\] is -1"):
            MDP(P, R, **{name: bad})
        with pytest.raises(ValueError, match=rf"state 4: {name}\[4\] is nan"):
            MDP(P, R, **{name: [1, 1, 1, 1, np.nan, 1]})
        with pytest.raises(ValueError, match=rf"{name} must have shape \(6,\) or \(6, 3\)"):
            MDP(P, R, **{name: np.ones(A)})
        assert getattr(MDP(P, R, mask=bad > 0, **{name: bad}), name).shape == (S, A)
    with pytest.raises(ValueError, match=r"jax\.vmap.*discount="):
        jaxdp.solve(MDP(P, R), np.full(S, 0.9))
    with pytest.raises(ValueError, match="no use for the model's discount"):
        jaxdp.solve_average(MDP(P, R, discount=0.9))
    with pytest.raises(ValueError, match="may have no discount"):
        jaxdp.solve(MDP(P, R, discount=0.9), 1.0, must_end=True)


def test_tables_stay_with_the_model():
    P, R = families.random_mdp()
    mdp = MDP(P, R, discount=np.linspace(0.5, 0.9, S))
    assert (mdp.replace(R=-R).to_sparse().to_dense().discount == mdp.discount).all()
    assert mdp.replace(discount=None, duration=2).discount is None
    models = [mdp, MDP(P, R), MDP(P, R, duration=R)]
    steps = jax.vmap(jaxdp.bellman, (0, None, None))(jaxdp.stack(models), np.ones(S), 0.5)
    factors = 0.5 * np.asarray(mdp.discount)[:, None], 0.5, 0.5**R
    assert_close(steps, np.array([(R + x).max(1) for x in factors]))
    bad = jaxdp.stack(models[:2]).replace(discount=[[0.5] * S, [-1] * S])
    statuses = jax.vmap(lambda mdp: jaxdp.backward_induction(mdp, 2).status)(bad)
    assert statuses.tolist() == [0, Status.BAD_TIMING]
