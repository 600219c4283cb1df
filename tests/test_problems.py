"""The ready-made problems, against plain Python versions of their definitions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import jaxdp
from jaxdp import problems
from tests.families import quick_jit

ASSETS = np.array([0.0, 0.7, 3.0])


def assert_model(mdp, outcomes):
    """`outcomes(s, a)` yields (probability, next state, reward), or nothing if a is forbidden."""
    S, A = mdp.R.shape
    P, R = np.zeros((S, A, S)), np.zeros((S, A))
    for s, a in np.ndindex(S, A):
        for p, following, reward in outcomes(s, a):
            P[s, a, following] += p
            R[s, a] += p * reward
    live = np.ones((S, 1), bool) if mdp.terminal is None else ~np.asarray(mdp.terminal)[:, None]
    used, tolerance = live & P.any(2), 50 * np.finfo(mdp.R.dtype).eps
    np.testing.assert_array_equal(np.asarray(mdp.mask) & live, used)
    np.testing.assert_allclose(np.asarray(mdp.to_dense().P)[used], P[used], atol=tolerance)
    np.testing.assert_allclose(np.asarray(mdp.R)[used], R[used], atol=tolerance, rtol=tolerance)


def test_gridworld(precision):
    rows = ["S.#G", "xTHS"]
    mdp = problems.gridworld(rows, step=-0.1, target=2, penalty=-3, bump=-0.5, slip=0.2, stay=True)

    def outcomes(s, a):
        turns = {0: 1} if a == 4 else {0: 0.8, 1: 0.1, -1: 0.1}
        for turn, p in turns.items():
            down, right = (0, 0) if a == 4 else [(-1, 0), (0, 1), (1, 0), (0, -1)][(a + turn) % 4]
            r, c = s // 4 + down, s % 4 + right
            if r in range(2) and c in range(4) and rows[r][c] != "#":
                yield p, 4 * r + c, -0.1 + {"T": 2, "G": 2, "x": -3, "H": -3}.get(rows[r][c], 0)
            else:
                yield p, s, -0.6

    assert_model(mdp, outcomes)
    assert np.flatnonzero(mdp.terminal).tolist() == [2, 3, 6]
    assert mdp.start.tolist() == [0.5, 0, 0, 0, 0, 0, 0, 0.5]


def test_a_gridworld_without_slip_has_one_successor():
    mdp = problems.gridworld("\n  ..\n  .T\n")
    assert mdp.P.successors[..., 0].tolist() == [
        [0, 1, 2, 0],
        [1, 1, 3, 0],
        [0, 3, 2, 2],
        [1, 3, 3, 2],
    ]
    assert mdp.P.successors.shape == (4, 4, 1)
    assert mdp.terminal is None and mdp.start is None


def test_garnet_draws_distinct_successors_uniformly(precision):
    keys = jax.random.split(jax.random.key(0), 1000)
    batch = jax.jit(jax.vmap(lambda key: problems.garnet(key, 5, 2, 3)))(keys)
    assert batch.R.shape == (1000, 5, 2) and batch.R.dtype == precision
    successors = np.sort(batch.P.successors).reshape(-1, 3)
    subsets, counts = np.unique(successors, axis=0, return_counts=True)
    assert list(map(tuple, subsets)) == list(itertools.combinations(range(5), 3))
    p, R = np.asarray(batch.P.probabilities), np.ravel(batch.R)
    np.testing.assert_allclose(p.sum(-1), 1, rtol=1e-6)
    assert scipy.stats.chisquare(counts).pvalue > 1e-3
    assert scipy.stats.kstest(p[..., 0].ravel(), scipy.stats.beta(1, 2).cdf).pvalue > 1e-3
    assert scipy.stats.kstest(R, "uniform").pvalue > 1e-3


def test_gambler():
    def outcomes(capital, stake):
        if 1 <= stake <= min(capital, 7 - capital):
            yield 0.3, capital + stake, capital + stake == 7
            yield 0.7, capital - stake, 0

    assert_model(problems.gambler(7, win=0.3), outcomes)


def test_forest():
    def outcomes(age, cut):
        if cut:
            return [(1, 0, [0, 1, 1, 1, 3][age])]
        return [(0.2, 0, 5 * (age == 4)), (0.8, min(age + 1, 4), 5 * (age == 4))]

    assert_model(problems.forest(5, fire=0.2, wait_reward=5, cut_reward=3), outcomes)


def test_jacks_car_rental(precision):
    def day(cars, requests, returns):
        asked, back = (scipy.stats.poisson(mean).pmf(range(30)) for mean in (requests, returns))
        law = np.zeros((3, 3))
        for i, j in np.ndindex(30, 30):
            law[min(max(cars - i, 0) + j, 2), min(cars, i)] += asked[i] * back[j]
        return list(np.ndenumerate(law))

    def outcomes(s, a):
        first, second = s // 3 - (a - 1), s % 3 + (a - 1)
        if min(first, second) >= 0:
            days = day(min(first, 2), 1, 2), day(min(second, 2), 1.5, 0.5)
            for ((n1, rented1), p1), ((n2, rented2), p2) in itertools.product(*days):
                yield p1 * p2, 3 * n1 + n2, 7 * (rented1 + rented2) - 3 * abs(a - 1)

    options = {"requests": (1, 1.5), "returns": (2, 0.5), "price": 7, "move_cost": 3}
    assert_model(problems.jacks_car_rental(2, 1, **options), outcomes)


def test_inventory():
    demand = [0.1, 0.2, 0.3, 0.0, 0.4]

    def outcomes(stock, order):
        for asked, p in enumerate(demand if stock + order <= 2 else []):
            sold, cost = min(asked, stock + order), 3 * (order > 0) + order + (stock + order) / 2
            yield p, stock + order - sold, 9 * sold - cost

    costs = {"fixed_cost": 3, "unit_cost": 1, "holding_cost": 0.5}
    assert_model(problems.inventory(2, demand=demand, price=9, **costs), outcomes)


@pytest.mark.parametrize(
    ("life", "lead", "issue", "x64"),
    [(2, 3, "fifo", False), (3, 1, "lifo", True), (1, 1, "fifo", False)],
)
def test_perishable_inventory(life, lead, issue, x64):
    shape = (3,) * (life + lead - 1)
    law = scipy.stats.gamma(1 / 0.7**2, scale=2 * 0.7**2)
    chances = np.diff(law.cdf([0, 0.5, 1.5, 2.5, 3.5, np.inf]))

    def outcomes(s, order):
        state = np.unravel_index(s, shape)
        coming, stock = state[: lead - 1], state[lead - 1 :]
        ages = sorted(np.repeat(range(life), stock), reverse=issue == "fifo")
        for demand, p in enumerate(chances):
            left = [ages[demand:].count(age) for age in range(life)]
            missed = max(demand - len(ages), 0)
            cost = 3 * order + 5 * missed + 7 * left[-1] + sum(left[:-1])
            yield p, np.ravel_multi_index((order, *coming, *left[:-1]), shape), -cost

    with jax.enable_x64(x64):
        options = {"demand_mean": 2, "demand_cv": 0.7, "issue": issue}
        assert_model(problems.perishable_inventory(life, lead, 2, 4, **options), outcomes)


def test_queue():
    def outcomes(present, speed):
        service = [0.1, 0.7][speed] * (present > 0)
        for comes, leaves in np.ndindex(2, 2):
            p = [0.7, 0.3][comes] * [1 - service, service][leaves]
            after = max(present + comes - leaves, 0)
            yield p, min(after, 3), -[1, 5][speed] - 2 * present - 9 * (after > 3)

    costs = {"service_cost": (1, 5), "holding_cost": 2, "rejection_cost": 9}
    assert_model(problems.queue(3, arrival=0.3, service=(0.1, 0.7), **costs), outcomes)


@pytest.mark.parametrize("aversion", [0, 1, 1.0005, 3])
def test_savings(aversion, precision):
    shock = [[0.6, 0.4], [0.2, 0.8]]

    def outcomes(s, a):
        c = 1.05 * ASSETS[s // 2] + 2 * [0.1, 1][s % 2] - ASSETS[a]
        for z, p in enumerate(shock[s % 2] if c > 0 else []):
            yield p, 2 * a + z, scipy.special.boxcox(c, 1 - aversion)

    mdp = problems.savings(ASSETS, shock=shock, interest=0.05, wage=2, risk_aversion=aversion)
    assert isinstance(mdp.P, jaxdp.Exogenous)
    assert_model(mdp, outcomes)


def test_bus_engine():
    def outcomes(s, replace):
        for miles, p in enumerate([0.2, 0.5, 0.3]):
            yield (p, miles, -4) if replace else (p, min(s + miles, 4), -0.03 * s)

    costs = {"replacement_cost": 4, "maintenance_cost": 30}
    assert_model(problems.bus_engine(5, mileage=(0.2, 0.5, 0.3), **costs), outcomes)


COSTS = {"order_cost": 3.0, "shortage_cost": 5.0, "waste_cost": 7.0, "holding_cost": 1.0}
REAL_PARAMETERS = {
    "gridworld": (["S#T xHG"], dict(step=-0.1, target=1.0, penalty=-1.0, bump=-0.5, slip=0.2)),
    "gambler": ([6], dict(win=0.4)),
    "forest": ([], dict(fire=0.1, wait_reward=4.0, cut_reward=2.0)),
    "jacks_car_rental": (
        [2, 1],
        dict(requests=[1.0, 2.0], returns=[2.0, 1.0], price=9.0, move_cost=2.0),
    ),
    "inventory": (
        [],
        dict(demand=[0.3, 0.7], price=8.0, fixed_cost=4.0, unit_cost=2.0, holding_cost=1.0),
    ),
    "perishable_inventory": ([2, 1, 2, 4], dict(demand_mean=2.0, demand_cv=0.5, **COSTS)),
    "queue": (
        [3],
        dict(
            arrival=0.4,
            service=[0.2, 0.6],
            service_cost=[0.0, 2.0],
            holding_cost=1.0,
            rejection_cost=5.0,
        ),
    ),
    "savings": (
        [],
        dict(
            assets=ASSETS.tolist(),
            income=[0.1, 1.0],
            shock=[[0.6, 0.4], [0.2, 0.8]],
            interest=0.02,
            wage=1.0,
            risk_aversion=1.0,
        ),
    ),
    "bus_engine": ([4], dict(replacement_cost=4.0, maintenance_cost=30.0, mileage=[0.4, 0.6])),
}


@pytest.mark.parametrize("name", REAL_PARAMETERS)
def test_derivatives_in_every_real_parameter(name, float64):
    sizes, parameters = REAL_PARAMETERS[name]
    parameters = {key: np.array(value) for key, value in parameters.items()}
    rng = np.random.default_rng(0)

    @quick_jit
    @jax.value_and_grad
    def backup(parameters):
        mdp = getattr(problems, name)(*sizes, **parameters)
        q = jaxdp.q_values(mdp, np.cos(np.arange(mdp.num_states)), 0.9)
        return jnp.where(mdp.mask, q, 0).ravel() @ np.linspace(1, 2, q.size)

    gradient = backup(parameters)[1]
    for key, value in parameters.items():
        step = 1e-6 * rng.normal(size=value.shape)
        if key in ("demand", "shock", "mileage"):
            step -= step.mean(-1, keepdims=True)
        up, down = (backup(parameters | {key: np.array(value + h)})[0] for h in (step, -step))
        assert up != down
        assert np.vdot(gradient[key], step) == pytest.approx(float(up - down) / 2, rel=1e-5), key


def test_a_bad_traced_parameter_fails_its_member_alone():
    # Only its square is used, so the model's own checks would let a negative one through.
    def value(cv):
        mdp = problems.perishable_inventory(1, 1, 2, 4, demand_mean=2, demand_cv=cv)
        return jaxdp.bellman(mdp, np.zeros(3), 0.9)

    good, bad = jax.vmap(value)(np.array([0.5, -0.5]))
    assert np.isfinite(good).all() and np.isnan(bad).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: problems.gridworld("... .."), "row 1 of the map has 2 cells, but row 0 has 3"),
        (lambda: problems.gridworld([".. ", "..?"]), "row 0, column 2 of the map is ' '; use '.'"),
        (lambda: problems.gridworld(" "), "a map must be rows of text"),
        (lambda: problems.gridworld(4), "a map must be rows of text"),
        (lambda: problems.gridworld(".G", slip=1.5), "slip must be a probability.* not 1.5"),
        (lambda: problems.gridworld(".G", step=np.nan), "step must be finite, not nan"),
        (lambda: problems.garnet(jax.random.key(0), 2, 2), "branching must be at most the 2"),
        (lambda: problems.garnet(jax.random.key(0), 10**9, 10), "would take 240 GB"),
        (lambda: problems.gambler(0.4), "goal must be a whole number, 2 or more, not 0.4"),
        (lambda: problems.gambler(win=[0.4, 0.5]), "win must be one number .*jax.vmap"),
        (lambda: problems.gambler(win="0.4"), "win must be one number"),
        (lambda: problems.gambler(10**7), "would take"),
        (lambda: jax.jit(problems.forest)(3), "ages can't be traced"),
        (lambda: problems.jacks_car_rental(requests=(3, -1)), r"requests\[1\] must be positive"),
        (lambda: problems.jacks_car_rental(returns=(1, 2, 3)), "two means, one for each site"),
        (lambda: problems.jacks_car_rental(1000), "would take"),
        (lambda: problems.inventory(demand=(0.5, 0.4)), "demand must sum to 1, not 0.9"),
        (lambda: problems.inventory(demand=[]), "demand must be a list of numbers"),
        (lambda: problems.perishable_inventory(issue="oldest"), "'fifo' or 'lifo'"),
        (lambda: problems.perishable_inventory(lead_time=0), "lead_time must be a whole number"),
        (lambda: problems.perishable_inventory(20), "states are more than the limit"),
        (lambda: problems.queue(service=(0.5,)), "service_cost needs 1 entries"),
        (lambda: problems.savings(ASSETS, income=(1, 2, 3)), r"shock must have shape \(3, 3\)"),
        (lambda: problems.savings(ASSETS, shock=[[1, 0], [1, 1]]), r"shock\[1\] must sum to 1"),
        (lambda: problems.savings([-20, 0]), r"assets\[0\] and income\[0\] leave nothing"),
        (lambda: problems.bus_engine(mileage=(1.5, -0.5)), r"mileage\[0\] must be a probability"),
    ],
)
def test_bad_parameters_are_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()
