"""Chains that take thousands or billions of steps to mix or to end, against exact answers."""

import functools
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve

import jaxdp
from jaxdp import MDP, ConvergenceError, Sparse
from tests import families
from tests.families import float32_only, in_precisions, no_faults
from tests.oracles import digits, eliminate, sparse_optimum


def neighbours(S):
    """Up and down, as [S, 1, 2]; the ends reflect."""
    return (np.arange(S)[:, None, None] + [1, -1]).clip(0, S - 1)


def walk(S, up=0.5):
    return Sparse(neighbours(S), jnp.stack([up, 1 - up]) * jnp.ones((S, 1, 2)))


def shuffled(P, seed=0):
    """The same moves, and the new number of each state."""
    number = np.random.default_rng(seed).permutation(len(P.successors))
    old = np.argsort(number)
    return Sparse(number[np.asarray(P.successors)][old], P.probabilities[old]), number


def matrix(P):
    S, _, K = P.successors.shape
    places = np.arange(S).repeat(K), np.ravel(P.successors)
    p = np.asarray(P.probabilities, float)
    return scipy.sparse.csc_array(((p / p.sum(-1, keepdims=True)).ravel(), places), (S, S))


def tandem(n, arrival=0.33, first=0.335, second=0.335):
    """Two queues in a row, each of up to n - 1."""
    i, j = np.divmod(np.arange(n * n), n)
    moves = np.where(i < n - 1, n, 0), np.where((i > 0) & (j < n - 1), 1 - n, 0), -1 * (j > 0)
    successors = (np.arange(n * n)[:, None] + np.stack(moves, -1))[:, None]
    return Sparse(successors, np.tile([arrival, first, second], (n * n, 1, 1)))


def with_restarts(S, chance=1e-7):
    """A fair walk that may be sent back to the middle, from anywhere."""
    successors = np.concatenate([neighbours(S), np.full((S, 1, 1), S // 2)], -1)
    return Sparse(successors, np.tile([0.5 - chance / 2, 0.5 - chance / 2, chance], (S, 1, 1)))


def ring(S):
    return Sparse(
        (np.arange(S)[:, None, None] + [1, 0]) % S,
        np.random.default_rng(0).dirichlet([2, 2], (S, 1)),
    )


def shares_of(P, mdp=None):
    S = len(P.successors)
    return np.asarray(jaxdp.stationary(mdp or MDP(P, np.zeros(S)), np.zeros(S, int)), float)


def assert_near_in_total(found, exact, precision, factor=1):
    error = abs(np.asarray(found, float) - exact).sum() / abs(exact).sum()
    assert error <= factor * np.finfo(precision).eps ** 0.5


@in_precisions("case", [(700, 0.995), (3000, 1), (3000, 1.01), (100_000, 0.99)], [(3000, 1)])
def test_the_length_of_a_queue(case, precision):
    S, load = case
    exact = np.exp((np.arange(S) - (S if load > 1 else 0)) * np.log(load))
    P = walk(S, load / (1 + load))
    assert_near_in_total(shares_of(P), exact / exact.sum(), precision)


FORMS = {
    "shuffled": lambda: shuffled(walk(3000, 0.4995))[0],
    "two queues": lambda: tandem(70),
    "two queues, shuffled": lambda: shuffled(tandem(40))[0],
    "restarts": lambda: shuffled(with_restarts(5000))[0],
    "a ring": lambda: ring(2100),
}


@in_precisions("form", FORMS, float64=["restarts"])
@pytest.mark.slow
def test_shares_and_visits_of_other_shapes(form, precision):
    P = FORMS[form]()
    S, chain, gamma = len(P.successors), matrix(P), 1 - 1e-6
    identity, first = scipy.sparse.eye_array(S, format="csc"), np.eye(1, S)[0]
    exact = spsolve((identity - chain).T.tocsc() + scipy.sparse.diags_array(first), first)
    assert_near_in_total(shares_of(P), exact / exact.sum(), precision)

    exact = spsolve((identity - gamma * chain).T.tocsc(), np.eye(1, S, S // 2)[0])
    visits = jaxdp.occupancy(MDP(P, np.zeros(S)), np.zeros(S, int), gamma, S // 2)
    assert_near_in_total(visits[:, 0], exact, precision)


def test_a_queue_in_every_form():
    S, up = 5000, 0.499
    exact = (up / (1 - up)) ** np.arange(S)
    exact, policy = exact / exact.sum(), np.zeros(S, int)

    def step(s, _, change):
        return jnp.clip(s + change, 0, S - 1), 0.0

    def built_inside(up):
        successors = (jnp.arange(S)[:, None, None] + jnp.array([[[1, -1]]])).clip(0, S - 1)
        P = Sparse(successors, jnp.tile(jnp.stack([up, 1 - up]), (S, 1, 1)))
        return jaxdp.stationary(MDP(P, jnp.zeros(S)), policy)

    as_argument = jax.jit(lambda P: jaxdp.stationary(MDP(P, np.zeros(S)), policy))
    P, number = shuffled(walk(S, up))
    function = jaxdp.from_function(step, S, 1, np.array([1, -1]), [up, 1 - up])
    for shares in (
        as_argument(P)[number],
        jax.jit(built_inside)(up),
        jaxdp.stationary(function, policy),
    ):
        assert_near_in_total(shares, exact, "float32")


def test_a_batch_of_queues_each_numbered_in_its_own_way():
    S, ups = 400, np.array([0.48, 0.5, 0.51])
    queues, numbers = zip(
        *(shuffled(walk(S, up), seed) for seed, up in enumerate(ups)), strict=True
    )
    exact = (ups / (1 - ups))[:, None] ** np.arange(S)
    sparse = [MDP(P, np.zeros(S)) for P in queues]
    for models in sparse, [mdp.to_dense() for mdp in sparse]:
        found = jax.vmap(jaxdp.stationary, (0, None))(jaxdp.stack(models), np.zeros(S, int))
        for shares, number, truth in zip(found, numbers, exact, strict=True):
            assert_near_in_total(shares[number], truth / truth.sum(), "float32")


def test_a_band_that_no_longer_fits_is_not_relied_on():
    S = 300
    P = Sparse(np.pad(neighbours(S), [(0, 0), (0, 0), (0, 1)]), np.tile([0.5, 0.5, 0], (S, 1, 1)))
    P = P.replace(probabilities=jnp.tile(jnp.array([0.45, 0.45, 0.1]), (S, 1, 1)))
    mdp, R = MDP(P, np.arange(S) / S), np.arange(S) / S
    exact = spsolve(scipy.sparse.eye_array(S, format="csc") - 0.999 * matrix(P), R)
    np.testing.assert_allclose(jaxdp.solve(mdp, 0.999).v, exact, rtol=1e-4)
    visits = jaxdp.occupancy(mdp, np.zeros(S, int), 0.999, 7)
    np.testing.assert_allclose(visits[:, 0] @ R, exact[7], rtol=1e-4)


@functools.cache
def all_but_split(S):
    """Chains of three parts with a leak of 1e-2 to 1e-13 between them, and their exact answers."""
    rng, members = np.random.default_rng(S), []
    for leak in 10.0 ** -np.array([2, 4, 7, 10, 13]):
        P = (1 - leak) * families.multichain(rng, S, 1) + leak * families.dense(rng, S, 1)
        chain = digits(P[:, 0]) / digits(P[:, 0]).sum(1, keepdims=True)
        identity, first = np.eye(S, dtype=object), digits(np.eye(S)[0])
        shares = eliminate((identity - chain).T + np.diag(first), first)
        visits = eliminate((identity - Decimal(1 - 1e-9) * chain).T, first)
        members.append((P, (shares / shares.sum()).astype(float), visits.astype(float)))
    return [np.array(x) for x in zip(*members, strict=True)]


@in_precisions("S", [9, 130], float64=[9])
@pytest.mark.slow
def test_chains_that_are_all_but_split(S, precision):
    P, shares, visits = all_but_split(S)

    def analyse(mdp):
        policy = np.zeros(S, int)
        return jaxdp.stationary(mdp, policy), jaxdp.occupancy(mdp, policy, 1 - 1e-9, 0)[:, 0]

    found, faults = jax.vmap(analyse)(MDP(P, np.zeros(P.shape[:-1]))), []
    for name, x, exact in zip(["shares", "visits"], found, [shares, visits], strict=True):
        errors = abs(np.asarray(x) - exact).sum(1) / exact.sum(1)
        faults += [f"{name}: {errors}"] * (not errors.max() <= np.finfo(precision).eps ** 0.5)
    no_faults(faults)


def halves(S, leak):
    """Two random halves, too large and too tangled to eliminate, that seldom trade places."""
    rng = np.random.default_rng(0)
    half = (np.arange(S) >= S // 2)[:, None, None]
    successors = rng.integers(S // 2, size=(S, 1, 5)) + S // 2 * (half ^ (np.arange(5) == 4))
    leaving = leak * (1 + 2 * half)
    return Sparse(successors, np.where(np.arange(5) == 4, leaving, (1 - leaving) / 4))


@pytest.mark.slow
def test_iteration_alone_finds_the_shares_or_says_that_it_cannot(precision):
    tolerance = np.finfo(precision).eps ** 0.5
    for leak in 10.0 ** -np.arange(1, 15):
        try:
            first_half = shares_of(halves(5000, leak))[:2500].sum()
        except ConvergenceError:
            assert leak < tolerance
        else:
            assert abs(first_half - 0.75) <= 10 * tolerance


@in_precisions("S", [500, 3000, 40_000], float64=[3000])
@pytest.mark.slow
def test_the_length_of_a_fair_game(S, precision):
    s = np.arange(S)
    sol = jaxdp.solve(MDP(walk(S), -np.ones(S), terminal=[0, S - 1]), 1.0)
    exact = -s * (S - 1.0 - s)
    np.testing.assert_allclose(sol.v, exact, rtol=np.finfo(precision).eps ** 0.5)
    assert abs(sol.v - exact).max() <= sol.error_bound < np.inf


@pytest.mark.parametrize(("form", "S"), [("sparse", 3000), ("dense", 500)])
@pytest.mark.slow
def test_a_fair_game_with_a_choice_of_tables(form, S):
    """The fee differs by a thousandth, which is far less than the rounding of a value."""
    s, fees = (
        np.arange(S),
        1 + 0.001 * np.random.default_rng(0).permuted(np.tile([0, 1, 1], (S, 1)), axis=1),
    )
    P, number = shuffled(Sparse(neighbours(S).repeat(3, 1), np.full((S, 3, 2), 0.5)))
    mdp = MDP(P, -fees[np.argsort(number)], terminal=number[[0, S - 1]])
    sol = jaxdp.solve(mdp if form == "sparse" else mdp.to_dense(), 1.0)
    np.testing.assert_allclose(sol.v[number], -s * (S - 1.0 - s), rtol=3.5e-4)


@float32_only
@pytest.mark.slow
def test_the_time_until_a_queue_overflows(precision):
    """It takes 1e26 steps. Under `jit` too."""
    S, up = 150, 0.4
    # The time to go up from s is 1 / up, and what the falls on the way cost.
    climbs = np.cumsum(((1 - up) / up) ** np.arange(S - 1)) / up
    exact = np.append(np.cumsum(climbs[::-1])[::-1], 0)
    mdp = MDP(walk(S, up), np.ones(S), terminal=[S - 1])
    for sol in jaxdp.solve(mdp, 1.0), jax.jit(lambda mdp: jaxdp.solve(mdp, 1.0))(mdp.to_dense()):
        np.testing.assert_allclose(sol.v, exact, rtol=np.finfo(precision).eps ** 0.5)
        assert abs(sol.v - exact).max() <= sol.error_bound < np.inf


@float32_only
@pytest.mark.slow
def test_the_chance_that_a_queue_is_full(precision):
    S, load = 300, 0.8
    exact = load ** (S - 1) * (1 - load) / (1 - load**S)
    sol = jaxdp.solve_average(MDP(walk(S, load / (1 + load)), np.arange(S) == S - 1))
    np.testing.assert_allclose(sol.gain, exact, rtol=np.finfo(precision).eps ** 0.5)


@pytest.mark.slow
def test_a_long_corridor():
    S = 20_000
    P = Sparse(neighbours(S).reshape(S, 2, 1)[:, ::-1], np.ones((S, 2, 1)))
    sol = jaxdp.solve(MDP(P, -np.ones(S), terminal=[S - 1]), 1.0)
    np.testing.assert_allclose(sol.v, np.arange(S) + 1.0 - S, rtol=1e-5)
    assert (sol.policy[:-1] == 1).all()


@pytest.mark.parametrize("gamma", [0.995, 0.9999])
@pytest.mark.slow
def test_the_control_of_a_long_queue(gamma, precision):
    S, speeds = 21_000, np.linspace(0.1, 0.6, 6)
    successors = (np.arange(S)[:, None, None] + np.tile([-1, 0, 1], (6, 1))).clip(0, S - 1)
    p = np.tile(np.stack([speeds, 0.65 - speeds, np.full(6, 0.35)], -1), (S, 1, 1))
    R = -np.sqrt(np.arange(S) / S)[:, None] - speeds**2
    v = jaxdp.solve(MDP(Sparse(successors, p), R), gamma).v
    exact = sparse_optimum(successors, p, R, gamma)
    np.testing.assert_allclose(v, exact, rtol=np.finfo(precision).eps ** 0.5)


@float32_only
@pytest.mark.slow
def test_the_slope_of_a_mean_length(precision):
    """It is the variance of the length, times the slope of the logarithm of the load."""
    S, up = 1000, 0.499
    s = np.arange(S)
    shares = (up / (1 - up)) ** s / ((up / (1 - up)) ** s).sum()
    exact = (shares @ s**2 - (shares @ s) ** 2) / (up * (1 - up))

    def by_gain(up):
        return jaxdp.solve_average(MDP(walk(S, up), 1.0 * s)).gain

    def by_shares(up):
        return jaxdp.stationary(MDP(walk(S, up), 1.0 * s), 0 * s) @ s

    for slope in jax.grad(by_gain), jax.jacfwd(by_gain), jax.grad(by_shares):
        np.testing.assert_allclose(slope(up), exact, rtol=2 * np.finfo(precision).eps ** 0.5)


@float32_only
@pytest.mark.slow
def test_the_slope_of_long_odds(precision):
    S, up = 100, 0.4

    def exact(up):
        return ((1 - up) / up - 1) / (((1 - up) / up) ** (S - 1) - 1)

    def chance(up):
        mdp = MDP(walk(S, up), up * (np.arange(S) == S - 2), terminal=[0, S - 1])
        return jaxdp.solve(mdp, 1.0).v[1]

    slope = exact(up + 1e-20j).imag / 1e-20
    np.testing.assert_allclose(jax.grad(chance)(up), slope, rtol=np.finfo(precision).eps ** 0.5)


@pytest.mark.slow
def test_flow_that_a_change_sends_out_of_a_class_comes_back():
    """From state 0 the shares are (1, 1, t, 0) / (2 + t)."""

    def shares(t):
        P = jnp.array([[0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
        P = P.at[0].add(t * jnp.array([-1, 0, 1, 0]))
        return jaxdp.stationary(MDP(P[:, None], np.zeros(4)), np.zeros(4, int), start=0)

    for derivative in jax.jacfwd, jax.jacrev:
        np.testing.assert_allclose(derivative(shares)(0.0), [-0.25, -0.25, 0.5, 0], atol=1e-5)


def two_wells(S, ridge, may_climb=True):
    """A queue that falls below the ridge and rises beyond it, and its shares."""
    s = np.arange(S)
    up, down = np.where(s < ridge, 0.1, 0.4), np.where(s < ridge, 0.5, 0.3)
    up[20] *= may_climb
    with np.errstate(divide="ignore"):
        logs = np.append(0, np.cumsum(np.log(up[:-1] / down[1:])))
    successors = (s[:, None, None] + [1, -1, 0]).clip(0, S - 1)
    weights = np.exp(logs - logs.max())
    return Sparse(
        successors, np.stack([up, down, 1 - up - down], -1)[:, None]
    ), weights / weights.sum()


def test_a_ridge_that_underflows_is_refused(precision):
    P, exact = two_wells(600, 100)
    if precision == "float64":
        assert_near_in_total(shares_of(P), exact, precision)
    else:
        with pytest.raises(ConvergenceError, match="float64"):
            shares_of(P)


def test_a_well_that_is_never_entered_does_no_harm():
    P, exact = two_wells(600, 100, may_climb=False)
    assert_near_in_total(shares_of(P), exact, "float32")


def test_a_slope_that_cancels_over_a_long_time_is_right_or_nan():
    """Moves within two clusters vary, and those between them are rare."""
    rng, same = np.random.default_rng(0), np.kron(np.eye(2), np.ones((5, 5)))
    base, direction = rng.random((10, 10)) * same, rng.normal(size=(10, 10))

    def chain(t, leak, xp):
        weights = base * xp.exp(t * direction)
        return weights / weights.sum(1, keepdims=True) * (1 - leak) + leak * (1 - same) / 5

    def exact(t, leak):
        return np.linalg.solve(np.eye(10) - chain(t, leak, np).T + 1, np.ones(10))

    def shares(t, leak):
        return jaxdp.stationary(MDP(chain(t, leak, jnp)[:, None], np.zeros(10)), np.zeros(10, int))

    slope = jax.jit(jax.jacfwd(shares))
    for leak in 10.0 ** -np.arange(1, 8):
        found, truth = slope(0.0, leak), (exact(1e-3, leak) - exact(-1e-3, leak)) / 2e-3
        if leak > 5e-4 or not np.isnan(found).all():
            assert_near_in_total(found, truth, "float32", factor=10)


def test_the_visits_to_a_state_that_all_others_lead_to():
    """Its inflow is a sum of 300,000 terms."""
    S, rng = 300_000, np.random.default_rng(0)
    successors = rng.integers(1, S, size=(S, 1, 3)) * [0, 1, 1]
    R = np.where(np.arange(S) == 7, 1e-6, 1)
    mdp = MDP(Sparse(successors, np.tile([0.2, 0.4, 0.4], (S, 1, 1))), R)
    visits = np.asarray(jaxdp.occupancy(mdp, np.zeros(S, int), 0.99, np.full(S, 1 / S)), float)
    np.testing.assert_allclose([visits.sum(), visits[0, 0]], [100, 19.8], rtol=3.5e-4)


def test_a_model_keeps_its_band_when_its_probabilities_are_replaced():
    def change(mdp, _):
        P = Sparse(mdp.P.successors, mdp.P.probabilities[..., ::-1])
        return mdp.replace(P=P, R=-mdp.R), None

    mdp = MDP(walk(100, 0.4), np.ones((100, 1)), mask=np.ones((100, 1), bool))
    assert jax.lax.scan(change, mdp, length=2)[0].P.band.width == 1


@in_precisions("hole", [0, -1], float64=[-1])
@pytest.mark.slow
def test_a_lake_on_which_one_can_dawdle_for_ever(hole, precision):
    n = 24
    row, column = np.divmod(np.arange(n * n), n)
    steps = [(-1, 0), (0, 1), (1, 0), (0, -1)]
    moves = np.stack(
        [(row + i).clip(0, n - 1) * n + (column + j).clip(0, n - 1) for i, j in steps], 1
    )
    successors = moves[:, (np.arange(4)[:, None] + [0, 1, -1]) % 4]
    p, worth = np.tile([0.8, 0.1, 0.1], (n * n, 4, 1)), np.append(np.full(n * n - 1, hole), 1.0)
    tolerance = np.finfo(precision).eps ** 0.5

    def swept(ends, choose):
        v, before = worth, None
        while before is None or (v - before).max() > 1e-15:
            v, before = np.where(ends, worth, choose((p * v[successors]).sum(-1))), v
        return v

    for seed in 0, 2:
        ends = np.append(np.random.default_rng(seed).random(n * n - 1) < 0.1, True)
        R = np.zeros((n * n, 4))
        sol = jaxdp.solve(MDP(Sparse(successors, p), R, terminal=ends, terminal_value=worth), 1.0)
        exact, taken = swept(ends, lambda q: q.max(1)), (np.arange(n * n), np.asarray(sol.policy))
        assert abs(sol.v - exact).max() - 1e-11 <= sol.error_bound <= 10 * tolerance
        np.testing.assert_allclose(sol.v, exact, rtol=tolerance, atol=-hole * tolerance)
        earned = swept(ends, lambda q, taken=taken: q[taken])
        assert (exact - earned).max() <= sol.loss_bound + 1e-11


@pytest.mark.slow
def test_a_choice_that_rounding_hides_is_right_or_refused():
    """Faster repair lengthens a life of 1e4 to 1e18 steps, by less than a roundoff in each."""
    S, solved = 40, 0
    successors = (np.arange(S)[:, None, None] + np.tile([1, -1, 0], (3, 1))).clip(0, S - 1)
    for fastest in 0.105, 0.12, 0.14, 0.16, 0.2, 0.3:
        repair = np.linspace(0.1, fastest, 3)
        p = np.tile(np.stack([np.full(3, 0.1), repair, 0.9 - repair], -1), (S, 1, 1))
        sol = jaxdp.solve(
            MDP(Sparse(successors, p), np.ones(S), terminal=[S - 1]), 1.0, strict=False
        )
        exact = (np.cumsum((fastest / 0.1) ** np.arange(S - 1)) / 0.1).sum()
        assert abs(sol.v[0] - exact) <= sol.error_bound
        assert not sol.converged or abs(sol.v[0] / exact - 1) < 3.5e-4
        solved += int(sol.converged)
    assert solved >= 2


@pytest.mark.slow
def test_the_least_chance_that_a_queue_is_full():
    S, service = 1000, np.array([0.31, 0.32, 0.315])
    successors = (np.arange(S)[:, None, None] + np.tile([1, -1, 0], (3, 1))).clip(0, S - 1)
    p = np.tile(np.stack([np.full(3, 0.3), service, 0.7 - service], -1), (S, 1, 1))
    sol = jaxdp.solve_average(MDP(Sparse(successors, p), -1.0 * (np.arange(S) == S - 1)))
    assert (sol.policy[1:] == 1).all()
    np.testing.assert_allclose(sol.gain, -((15 / 16) ** (S - 1)) / 16, rtol=3.5e-4)


@pytest.mark.slow
def test_the_slope_of_a_time_to_overflow_is_right_or_nan():
    S = 30

    def exact(up):
        return (np.cumsum(((1 - up) / up) ** np.arange(S - 1)) / up).sum()

    @jax.jit
    @jax.grad
    def slope(up):
        return jaxdp.solve(MDP(walk(S, up), np.ones(S), terminal=[S - 1]), 1.0).v[0]

    for up in 0.5, 0.45, 0.42, 0.38, 0.3, 0.2:
        if up > 0.4 or not np.isnan(slope(up)):
            np.testing.assert_allclose(slope(up), exact(up + 1e-20j).imag / 1e-20, rtol=3.5e-3)


def test_fifty_thousand_steps_of_backward_induction():
    S, T = 200, 50_000
    mdp = MDP(walk(S), np.zeros(S), terminal=[0, S - 1], terminal_value=np.arange(S) == S - 1)
    v = np.eye(S)[-1]
    for _ in range(T):
        v[1:-1] = (v[:-2] + v[2:]) / 2
    np.testing.assert_allclose(jaxdp.backward_induction(mdp, T, first_only=True).v, v, rtol=3.5e-3)
