"""Occupancy and stationary distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, ConvergenceError, occupancy, stationary
from tests.families import (
    assert_close,
    assorted,
    in_precisions,
    moves,
    padded,
    quick_jit,
    random_mdp,
    random_policy,
)
from tests.oracles import chain_of, long_run

FIRST = np.zeros(6, int)


def walks(shape):
    """A family, with a policy, its chain and a start for each member."""
    family, rng = assorted(*shape), np.random.default_rng(0)
    policies = random_policy(rng, family.R)
    chains = np.array([chain_of(*x)[0] for x in zip(family.P, family.R, policies, strict=True)])
    return family, policies, chains, rng.dirichlet(np.full(shape[0], 0.3), len(chains))


@in_precisions("shape", [(5, 3, 3), (28, 2, 1)], float64=[(28, 2, 1)])
def test_occupancy(shape, precision):
    family, policies, chains, starts = walks(shape)
    for gamma in (0.0, 0.9, 0.999):
        found = jax.vmap(occupancy, (0, 0, None, 0))(family.mdp(), policies, gamma, starts)
        visits = np.einsum("ns,nst->nt", starts, np.linalg.inv(np.eye(shape[0]) - gamma * chains))
        assert (np.asarray(found) >= 0).all()
        assert_close(found, visits[..., None] * policies, precision, factor=3)


@in_precisions("shape", [(5, 3, 3), (28, 2, 1)], float64=[(5, 3, 3)])
def test_stationary_from_a_start(shape, precision):
    family, policies, chains, starts = walks(shape)
    found = jax.vmap(stationary)(family.mdp(), policies, starts)
    assert_close(found, np.einsum("ns,nst->nt", starts, long_run(chains)), precision, factor=3)


def test_stationary_without_a_start_needs_one_recurrent_class():
    family, policies, chains, _ = walks((5, 3, 3))
    found, limits = np.asarray(jax.vmap(stationary)(family.mdp(), policies)), long_run(chains)
    single = np.ptp(limits, axis=1).max(1) < 1e-9
    assert 0 < single.sum() < len(single)
    assert_close(found[single], limits[single, 0], factor=3)
    assert np.isnan(found[~single]).all()
    with pytest.raises(ValueError, match=r"several recurrent classes.*start="):
        stationary(MDP(*padded(moves([[0], [1]]), [[0], [1]])), FIRST)


def test_the_two_meanings_of_occupancy():
    mdp = MDP(*padded(moves([[1], [0]]), [[0], [0]]))
    assert_close(occupancy(mdp, FIRST, 0.5, 0)[:2, 0], np.array([4, 2]) / 3)
    assert_close(occupancy(mdp, FIRST, 0.5, 0, normalize=True)[:2, 0], np.array([2, 1]) / 3)


def test_occupancy_is_the_gradient_of_the_start_value():
    (P, R), start = random_mdp(), np.arange(6) / 15

    def value(R):
        sol = jaxdp.solve(MDP(P, R, terminal=[4]), 0.95, temperature=0.5)
        return (sol.v * start).sum(), sol.probs

    slope, probs = quick_jit(jax.grad(value, has_aux=True))(R)
    assert_close(slope, occupancy(MDP(P, R, terminal=[4]), probs, 0.95, start))
    assert not slope[4].any()


def test_undiscounted_visits(precision):
    # State 0 stays with probability 3/4 and then ends; state 2 loops, at a cost, for ever.
    mdp = MDP(*padded([[[0.75, 0.25, 0]], [[0, 1, 0]], [[0, 0, 1]]], [[1], [0], [-1]]))
    assert_close(occupancy(mdp, FIRST, 1.0, 0)[:, 0], np.array([4.0, 0, 0, 0, 0, 0]), precision)
    with pytest.raises(ConvergenceError, match="stationary"):
        occupancy(mdp, FIRST, 1.0, 2)


def test_a_finite_horizon_with_policies_and_transitions_that_vary():
    steps, (P, R) = 5, random_mdp()
    Ps = np.array([random_mdp(seed)[0] for seed in range(steps)])
    policies = random_policy(np.random.default_rng(0), np.zeros((steps, 6, 3)))
    law, flows = np.eye(6)[1], []
    for P, policy in zip(Ps, policies, strict=True):
        flows.append((law * (np.arange(6) != 4))[:, None] * policy)
        law = 0.9 * np.einsum("sa,sat->t", flows[-1], P)
    for per_step, expected in [(True, np.array(flows)), (False, sum(flows))]:
        options = {"horizon": steps, "transitions": Ps, "per_step": per_step}
        assert_close(occupancy(MDP(P, R, terminal=[4]), policies, 0.9, 1, **options), expected)


def summed(P, policy, gamma, start, steps):
    """The law after `steps`, and the discounted visits until then, with nothing normalised."""

    def step(law, _):
        flow = law[:, None] * policy
        return gamma * jnp.einsum("sa,sat->t", flow, P), flow

    law, flows = jax.lax.scan(step, start, length=steps)
    return law, flows.sum(0)


@pytest.mark.parametrize("what", ["discounted", "finite", "stationary"])
def test_first_and_second_derivatives(what, float64):
    (P, R), (other, weights), rng = random_mdp(), random_mdp(1), np.random.default_rng(0)
    policy, start = rng.dirichlet(np.ones(3), 6), rng.dirichlet(np.ones(6))
    x, direction = (P, policy, 0.8, start), (other, weights, 1.0, weights[:, 0])

    def found(P, policy, gamma, start):
        if what == "stationary":
            return stationary(MDP(*on_simplex(P), R), *on_simplex(policy))[:, None]
        return occupancy(MDP(P, R), policy, gamma, start, horizon=4 if what == "finite" else None)

    def expected(P, policy, gamma, start):
        if what == "stationary":
            return summed(*on_simplex(P, policy), 1, np.eye(6)[0], 300)[0][:, None]
        return summed(P, policy, gamma, start, 4 if what == "finite" else 300)[1]

    def on_simplex(*arrays):  # elsewhere there is no stationary distribution
        return [p / p.sum(-1, keepdims=True) for p in arrays]

    def slopes(visits):
        slope = jax.grad(lambda x: (weights * visits(*x) ** 2).sum())
        return quick_jit(lambda x: jax.jvp(slope, (x,), (direction,)))(x)

    assert_close(slopes(found), slopes(expected), "float64")


def test_a_failed_member_is_nan_and_leaves_a_shared_gradient_alone():
    (P, R), gammas = random_mdp(), np.array([0.5, 1.5, np.nan])

    def total(P):
        visits = jax.vmap(lambda gamma: occupancy(MDP(P, R), FIRST, gamma, 0))(gammas)
        return (visits[0] * R).sum(), visits

    slope, visits = quick_jit(jax.grad(total, has_aux=True))(P)
    assert np.isnan(visits[1:]).all()
    walk = np.eye(3)[FIRST], 0.5, np.eye(6)[0], 50
    assert_close(slope, jax.grad(lambda P: (summed(P, *walk)[1] * R).sum())(P))


def test_visits_are_found_wherever_the_last_residual_falls(float64):
    """A few of so many come to rest just within what refinement aims for."""
    rng, S = np.random.default_rng(0), 300
    successors = (np.arange(S)[:, None, None] + np.array([-1, 5])) % S
    successors[::7, 0, 0] = rng.integers(S, size=43)
    mdp = MDP(jaxdp.Sparse(successors, rng.dirichlet([1, 1], (S, 1))), np.ones(S))
    starts = rng.dirichlet(np.ones(S), 2000)
    found = jax.vmap(lambda start: occupancy(mdp, np.zeros(S, int), 0.99, start))(starts)
    chain = np.asarray(mdp.to_dense().P[:, 0])
    assert_close(found[..., 0], starts @ np.linalg.inv(np.eye(S) - 0.99 * chain))
