"""Total reward: right or rightly refused, with a policy that earns the value."""

import functools

import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, ConvergenceError, Status
from tests import families
from tests.families import (
    SOLVERS,
    Family,
    assert_within_bound,
    each,
    in_precisions,
    masked,
    moves,
    no_faults,
    outcome,
    padded,
    random_policy,
)
from tests.oracles import Exact, chain_of, has_balanced_loop

REWARDS = {
    "costs": [-1, -2, -0.1, -7],
    "free loops": [0, 0, -1, -2],
    "prizes": [0, 0, 0, 0, 0, 0, 1],
    "mixed": [0, 0, 0, 1, -1, -2, -3, -5],
    "uneven": [0, 0, 0.37, -1.1, -100, -1e-2],
}


def gambler(goal=5, p=0.4):
    """A stake of 0 is allowed, and ties with the best."""
    P, R = np.zeros((goal + 1, 3, goal + 1)), np.zeros((goal + 1, 3))
    for s, a in np.ndindex(R.shape):
        stake = min(a, s, goal - s)
        P[s, a, s + stake] += p
        P[s, a, s - stake] += 1 - p
        R[s, a] = p * (stake > 0 and s + stake == goal)
    return P, R


WAIT_OR_LEAVE = moves([[0, 1], [1, 1]])
ANSWERED = {
    "the first action never ends": (
        moves([[0, 1], [1, 2], [2, 2]]),
        [[-1, -1], [-1, -1], [0, 0]],
        [-2, -1, 0],
    ),
    "waiting ties with leaving": (WAIT_OR_LEAVE, [[0, 1], [0, 0]], [1, 0]),
    "waiting beats a costly exit": (WAIT_OR_LEAVE, [[0, -1], [0, 0]], [0, 0]),
    "a cheap loop beside a costly exit": (WAIT_OR_LEAVE, [[-0.1, -50], [0, 0]], [-50, 0]),
    "sweeps settle on a value that no policy earns": (
        moves([[0, 1], [2, 2], [2, 2]]),
        [[0, 1], [-2, -2], [0, 0]],
        [0, -2, 0],
    ),
    "a trap that can be avoided": (
        moves([[1, 2], [1, 1], [2, 2]]),
        [[0, -5], [-1, -1], [0, 0]],
        [-5, -np.inf, 0],
    ),
    "a trap that can't": (moves([[0, 0], [1, 1]]), [[-1, -1], [0, 0]], [-np.inf, 0]),
    "gambler": (*gambler(), Exact(*gambler()).optimal.astype(float)),
}
ENDLESS = {
    "a loop pays": (WAIT_OR_LEAVE, [[1, 5], [0, 0]]),
    "a periodic loop pays": (moves([[0, 1], [0, 0]]), [[1, 0], [3, 3]]),
    "the total has no limit": (moves([[1], [0]]), [[1], [-1]]),
}


@functools.cache
def episodic(S=6, A=3, count=400):
    """The last state absorbs. Loops may be free, costly, gainful or traps."""
    rng, members = np.random.default_rng(3), []
    for i in range(count):
        kind = (families.deterministic, families.branching, families.branching, families.dense)[
            i % 4
        ]
        name = list(REWARDS)[i % len(REWARDS)]
        P, R = kind(rng, S, A), rng.choice(REWARDS[name], (S, A)) * rng.choice([1, 1, 1e12, 1e-12])
        P[-1], R[-1] = np.eye(S)[-1], 0
        members.append((f"{kind.__name__} {name}", P, masked(rng, R, 0.4)))
    members += [(name, *padded(*case[:2])) for name, case in (ANSWERED | ENDLESS).items()]
    return Family.of(members)


@functools.cache
def balanced(family):
    return [has_balanced_loop(P, R) for P, R in zip(family.P, family.R, strict=True)]


def faults_in(family, exact, may_refuse, solutions):
    for name, truth, excused, sol in zip(family.names, exact, may_refuse, solutions, strict=True):
        optimal = truth.optimal.astype(float)
        if (optimal == np.inf).any():
            if sol.status != Status.UNBOUNDED or sol.iterations > 500:
                yield f"{name}: unbounded, but {outcome(sol)} after {sol.iterations} iterations"
        elif not sol.converged:
            if not excused:
                yield f"{name}: {outcome(sol)} after {sol.iterations}, but worth {optimal}"
        elif not (error := truth.error(sol.v)) <= sol.error_bound < np.inf:
            yield f"{name}: {sol.v}, not {optimal}: error {error:.3g} > {sol.error_bound:.3g}"
        elif not (loss := truth.loss(sol.policy)) <= sol.loss_bound:
            yield f"{name}: the policy loses {loss:.3g} > {sol.loss_bound:.3g}"
        if not (sol.converged or np.isnan(sol.v).all()):
            yield f"{name}: {outcome(sol)}, yet values are shown"


@in_precisions("solver", SOLVERS, float64=["solve"])
def test_right_or_rightly_refused(solver, precision):
    family = episodic()
    found = each(SOLVERS[solver], family.mdp(), gamma=1.0, max_iterations=50_000)
    no_faults(list(faults_in(family, family.exact(), balanced(family), found)))


@pytest.mark.slow
def test_any_first_policy_and_any_first_values_will_do():
    family, rng = episodic(), np.random.default_rng(0)
    policies = random_policy(rng, family.R).argmax(-1)
    scale = abs(family.R).max((1, 2), where=-np.inf < family.R, initial=0)
    v0 = 10 * scale[:, None] * rng.normal(size=policies.shape)
    found = each(
        lambda mdp, policy0, v0: jaxdp.policy_iteration(mdp, 1.0, policy0=policy0, v0=v0),
        family.mdp(),
        policies,
        v0,
    )
    no_faults(list(faults_in(family, family.exact(), balanced(family), found)))


def test_a_given_policy_is_evaluated_or_rightly_refused():
    family, faults = episodic(), []
    policies = random_policy(np.random.default_rng(1), family.R)
    found = each(jaxdp.evaluate, family.mdp(), policies, gamma=1.0)
    for i, (truth, policy, sol) in enumerate(zip(family.exact(), policies, found, strict=True)):
        v = truth.of(policy)
        if (v == np.inf).any():
            right = sol.status == Status.UNBOUNDED
        elif sol.converged:
            right = truth.distance(sol.v, v) <= sol.error_bound < np.inf
        else:
            chain, rewards = chain_of(family.P[i], family.R[i], policy)
            right = has_balanced_loop(chain[:, None], rewards[:, None])
        if not right:
            faults.append(f"{family.names[i]}: {outcome(sol)}, {sol.v}, not {v.astype(float)}")
    no_faults(faults)


@in_precisions("solver", ["solve", "value_iteration"], float64=["solve"])
def test_a_stopped_run_claims_no_more_than_it_knows(solver, precision):
    family, faults, claims = episodic(), [], 0
    for cap in (0, 1, 4):
        found = each(SOLVERS[solver], family.mdp(), gamma=1.0, max_iterations=cap, strict=False)
        rows = zip(family.names, family.exact(), balanced(family), found, strict=True)
        for name, truth, has_no_limit, sol in rows:
            if sol.error_bound < np.inf:
                right, claims = truth.error(sol.v) <= sol.error_bound, claims + 1
            elif sol.status == Status.UNBOUNDED:
                right = has_no_limit or (truth.optimal.astype(float) == np.inf).any()
            else:
                right = (sol.status, sol.iterations) == (Status.MAX_ITERATIONS, cap)
            if not right:
                faults.append(f"{name}, {cap} iterations: {sol}")
    no_faults(faults)
    assert claims > 100


@pytest.mark.slow
def test_a_stopped_run_has_a_bound_where_every_step_costs(precision):
    rng = np.random.default_rng(8)
    for _ in range(10):
        P, R = 0.7 * families.dense(rng, 6, 3) + 0.3 * np.eye(6)[5], -1 - rng.random((6, 3))
        P[5], R[5] = np.eye(6)[5], 0
        sol = jaxdp.value_iteration(MDP(P, R), 1.0, max_iterations=8, strict=False)
        assert sol.status == Status.MAX_ITERATIONS
        assert 0 < Exact(P, R).error(sol.v) <= sol.error_bound < 1


def test_values_of_zero(precision):
    """Each step may cost, but every state can keep clear of that for ever."""
    gymnasium = pytest.importorskip("gymnasium")
    lake = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    sol = jaxdp.solve(lake.replace(R=-np.where(lake.mask, lake.R, 0)), 1.0)
    assert_within_bound(sol, np.zeros(16))
    assert sol.error_bound < 1e-6


@pytest.mark.slow
def test_larger_models_with_declared_terminals_and_a_traced_gamma():
    rng, members, S = np.random.default_rng(5), [], 30
    for i in range(24):
        R = rng.choice(REWARDS["costs" if i % 2 else "free loops"], (S, 2)).astype(float)
        P, terminal = families.branching(rng, S, 2), rng.random(S) < 0.08
        R[terminal] = 5
        members.append(("branching", P, R, terminal))
    family, gammas = Family.of(members), np.tile([1, 1, 1, 1, 0.9, 0.99], 4)
    exact = [
        Exact(*model[1:3], gamma, model[3]) for model, gamma in zip(members, gammas, strict=True)
    ]
    found = each(jaxdp.solve, family.mdp(), gammas)
    no_faults(list(faults_in(family, exact, [False] * 24, found)))


def entropy_pays(P, R, temperature, sweeps=3000):
    """Whether the soft values still rise after many sweeps. The last state ends the episode."""
    v = np.zeros(len(R))
    for _ in range(sweeps):
        before, v = v, temperature * np.logaddexp.reduce((R + P @ v) / temperature, axis=1)
        v[-1] = 0
    return (v - before).max() > 1e-3


def test_soft_values_are_right_or_refused():
    rng, members = np.random.default_rng(6), []
    for kind in (families.dense, families.branching, families.deterministic) * 16:
        P, R = kind(rng, 6, 2), rng.choice([-0.2, -1, -2], (6, 2))
        P[:-1, 0] = 0.7 * P[:-1, 0] + 0.3 * np.eye(6)[1:]  # so that every state can end
        members.append((kind.__name__, P, R, np.arange(6) == 5))
    family, faults = Family.of(members), []
    for temperature in (1e-4, 0.25, 2.0):  # up to .2 / log 2, entropy pays for no loop
        found = each(jaxdp.solve, family.mdp(), gamma=1.0, temperature=temperature)
        exact = family.exact(temperature=temperature)
        for i, (name, truth, sol) in enumerate(zip(family.names, exact, found, strict=True)):
            if entropy_pays(family.P[i], family.R[i], temperature):
                right = sol.status == Status.UNBOUNDED
            else:
                right = sol.converged and truth.error(sol.v) <= sol.error_bound < np.inf
            if not right:
                faults.append(f"{name}, temperature {temperature}: {sol}")
    no_faults(faults)


@pytest.mark.parametrize("case", ANSWERED)
def test_hard_case(case, precision):
    P, R, v = ANSWERED[case]
    sol = jaxdp.solve(MDP(*padded(P, R)), 1.0)
    assert_within_bound(sol, v)
    assert Exact(*padded(P, R)).loss(sol.policy) == 0
    assert not np.isnan(sol.q).any()


@pytest.mark.parametrize("case", ENDLESS)
def test_an_endless_total_points_to_average_reward(case, precision):
    with pytest.raises(ConvergenceError, match="solve_average") as failure:
        jaxdp.solve(MDP(*padded(*ENDLESS[case])), 1.0)
    assert failure.value.solution.iterations < 100


def test_a_leak_that_float32_rounds_away(precision):
    p = 1e-9
    mdp = MDP(*padded([[[1 - p, p], [0, 1]], [[0, 1], [0, 1]]], [[p, 0.5], [0, 0]]))
    sol = jaxdp.solve(mdp, 1.0)  # an episode lasts 1e9 steps
    assert_within_bound(sol, [1, 0])
    assert sol.error_bound < 11 * np.finfo(precision).eps ** 0.5


@pytest.mark.parametrize("policy0", [np.ones(6, int), np.tile([0.5, 0.5, 0], (6, 1))])
@pytest.mark.slow
def test_a_first_policy_may_take_any_action_in_an_undeclared_end(policy0):
    P, R, v = ANSWERED["the first action never ends"]
    sol = jaxdp.truncated_policy_iteration(MDP(*padded(P, R)), 1.0, sweeps=5, policy0=policy0)
    assert_within_bound(sol, v)


@pytest.mark.parametrize("cost", [3e-5, 1e-5, 1e-6])
def test_a_loop_that_costs_next_to_nothing_beside_large_values(cost):
    model = padded(moves([[2, 2], [1, 2], [2, 2]]), [[-32768, -32768], [-cost, -4], [0, 0]])
    sol = jaxdp.solve(MDP(*model), 1.0)
    assert_within_bound(sol, [-32768, -4, 0])
    assert sol.policy[1] == 1


def test_a_costly_loop_beside_a_trap_is_not_unbounded():
    P = moves([[1, 3], [0, 3], [2, 2], [3, 3]])
    P[2] = [0, 0, 0.9, 0.1]
    mdp = MDP(*padded(P, [[1, -20], [-2, -20], [-1e6, -1e6], [0, 0]]))
    for solver in jaxdp.solve, jaxdp.value_iteration:
        sol = solver(mdp, 1.0)
        assert_within_bound(sol, [-19, -20, -1e7, 0])
        np.testing.assert_allclose(sol.v[:2], [-19, -20], rtol=1e-3)


def test_entropy_that_outweighs_the_cost_of_waiting_is_refused():
    P, R = padded(moves([[0, 0, 1], [1, 1, 1]]), [[-0.5] * 3, [0, 0, 0]])
    with pytest.raises(ConvergenceError, match="UNBOUNDED"):
        jaxdp.solve(MDP(P, R), 1.0, temperature=1.0)
    # Cooler, exp(v / t) = exp(-.5 / t) (2 exp(v / t) + 1), and the end earns no entropy.
    weight = np.exp(-1.0)
    sol = jaxdp.solve(MDP(P, R), 1.0, temperature=0.5)
    assert_within_bound(sol, [0.5 * np.log(weight / (1 - 2 * weight)), 0])
