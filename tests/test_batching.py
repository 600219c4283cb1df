"""Solvers under jit, vmap and scan."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, ConvergenceError, Status
from jaxdp.xla import thresholds
from tests.families import assert_close, assert_within_bound, each, members, quick_jit, random_mdp
from tests.oracles import Exact

P, R = random_mdp()


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def assert_same(sol, other):
    assert sol.converged
    np.testing.assert_allclose(sol.v, other.v, 0, float(sol.error_bound + other.error_bound))
    np.testing.assert_array_equal(sol.policy, other.policy)


@pytest.mark.parametrize(("count", "device"), [(9001, "CPU"), (9002, "GPU")])
@pytest.mark.slow
def test_a_bad_member_of_thousands_fails_alone_and_at_once(count, device, monkeypatch):
    # Compiled programs are kept by shape, so each way of chunking has a shape of its own.
    monkeypatch.setattr(thresholds, "CPU_CHUNK_BYTES", getattr(thresholds, f"{device}_CHUNK_BYTES"))
    rng = np.random.default_rng(0)
    Ps, Rs = rng.dirichlet(np.ones(6), (count, 6, 3)), rng.random((count, 6, 3))
    gammas = np.full(count, 0.9)
    Rs[17, 2, 1], Rs[4500, 0, 0], Rs[8000, 3] = np.nan, np.inf, -np.inf
    Ps[5000, 1, 1, 1], Ps[6000, 5, 2], gammas[7000], gammas[7001] = np.nan, 0, 1.1, 1
    reasons = {
        17: Status.BAD_REWARD,
        4500: Status.BAD_REWARD,
        5000: Status.BAD_PROBABILITY,
        6000: Status.BAD_ROW_SUM,
        7000: Status.BAD_GAMMA,
        7001: Status.TRACED_GAMMA_ONE,
        8000: Status.NO_ACTION,
    }
    sol = jax.device_get(jax.jit(jax.vmap(jaxdp.solve))(MDP(Ps, Rs), gammas))

    bad, good = list(reasons), sol.converged
    assert {i: sol.status[i] for i in np.flatnonzero(~good)} == reasons
    assert not sol.iterations[bad].any()
    assert all(np.isnan(x[bad]).all() for x in (sol.v, sol.q, np.asarray(sol.probs)))
    assert (sol.error_bound[bad] == np.inf).all()
    with pytest.raises(ConvergenceError, match=r"(?s)7 of .*BAD_REWARD at \[17, 4500\]"):
        sol.check()

    v = np.zeros((good.sum(), 6))
    for _ in range(250):
        v = (Rs[good] + 0.9 * np.einsum("nsat,nt->nsa", Ps[good], v)).max(-1)
    assert (abs(sol.v[good] - v).max(1) <= sol.error_bound[good]).all()


def test_batched_equals_unbatched():
    models = [MDP(*random_mdp(seed)) for seed in range(8)]
    found = each(jaxdp.solve, jaxdp.stack(models), gamma=0.99)
    for mdp, sol in zip(models, found, strict=True):
        assert_same(sol, jaxdp.solve(mdp, 0.99))


def test_members_stop_and_are_traced_on_their_own():
    caps = np.array([0, 2, 5, 1000])
    options = {"gamma": 0.5, "trace": 40, "in_place": True, "strict": False}
    found = each(lambda cap: jaxdp.value_iteration(MDP(P, R), max_iterations=cap, **options), caps)
    for cap, sol in zip(caps, found, strict=True):
        alone = jaxdp.value_iteration(MDP(P, R), max_iterations=cap, **options)
        assert (sol.status, sol.iterations) == (alone.status, alone.iterations)
        assert_close((sol.v, sol.trace.v), (alone.v, alone.trace.v))


@pytest.mark.slow
def test_nested_vmap_over_each_input():
    Ps, Rs = map(np.array, zip(*(random_mdp(seed, 28, 2) for seed in range(3)), strict=True))
    gammas, v0 = np.array([0.5, 0.99]), np.array([np.zeros(28), np.full(28, 50.0)])

    def solve(P, R, gamma, v0):
        return jaxdp.solve(MDP(P, R), gamma, v0=v0)

    for axes in [(None, None, 0, 0), (None, 0, None, None), (0, None, None, None)]:
        solve = jax.vmap(solve, axes)
    sol = jax.device_get(quick_jit(solve)(Ps, Rs[:2], gammas, v0)).check()
    for i, j, k in np.ndindex(3, 2, 2):
        assert Exact(Ps[i], Rs[j], gammas[k]).error(sol.v[i, j, k]) <= sol.error_bound[i, j, k]


def test_an_empty_batch():
    sol = jax.eval_shape(jax.vmap(lambda R: jaxdp.solve(MDP(P, R), 0.9)), spec(0, 6, 3))
    assert sol.v.shape == (0, 6)


def test_scan_with_warm_starts():
    def step(v0, gamma):
        sol = jaxdp.solve(MDP(P, R), gamma, v0=v0)
        return sol.v, sol

    gammas = np.array([0.9, 0.9, 0.99])
    found = members(jax.lax.scan(step, jnp.zeros(6), gammas)[1])
    for gamma, sol in zip(gammas, found, strict=True):
        assert_within_bound(sol, Exact(P, R, gamma).optimal)
    assert found[1].iterations == 0


def test_a_jit_that_closes_over_everything_reports_failure_in_the_status():
    mdp = MDP(P, R)
    sol = quick_jit(lambda: jaxdp.value_iteration(mdp, 0.9, max_iterations=2))()
    assert sol.status == Status.MAX_ITERATIONS
    assert np.isnan(sol.v).all()


def test_new_numbers_compile_nothing(caplog):
    def compilations(*calls):
        caplog.clear()
        with jax.log_compiles():
            for seed, gamma, options in calls:
                jaxdp.solve(MDP(*random_mdp(seed, 7, 2)), gamma, **options)
        return [message for message in caplog.messages if "Compiling" in message]

    assert compilations((0, 0.9, {}))
    assert not compilations(
        (1, 0.5, {"tol": 1e-2}),
        (2, 0, {"max_iterations": 77}),
        (3, np.float32(0.7), {"tol": 1, "strict": False}),
    )


@pytest.mark.parametrize("varying", ["gamma", "policy"])
def test_a_shared_P_is_not_copied_for_each_member(varying):
    S, A, count = 300, 20, 200

    def run(P, R, gamma, policy):
        mdp = MDP(P, R)
        return (
            jaxdp.evaluate(mdp, policy, gamma) if varying == "policy" else jaxdp.solve(mdp, gamma)
        ).v

    shapes = {"P": (S, A, S), "R": (S, A), "gamma": (), "policy": (S, A)}
    axes = [0 if name == varying else None for name in shapes]
    arguments = [spec(*[count] * (name == varying), *shape) for name, shape in shapes.items()]
    memory = quick_jit(jax.vmap(run, axes)).lower(*arguments).compile().memory_analysis()
    # A GPU takes all members at once, each with a chain of its own.
    assert memory.temp_size_in_bytes < (
        100e6 if jax.default_backend() == "cpu" else 4 * S * A * S * count / 2
    )


PROGRAMS = {
    "solve": lambda mdp: jaxdp.solve(mdp, 0.99).v,
    "total": lambda mdp: jaxdp.policy_iteration(mdp, 1.0).v,
    "average": lambda mdp: jaxdp.solve_average(mdp).gain,
    "finite": lambda mdp: jaxdp.backward_induction(mdp, 5).v,
    "visits": lambda mdp: jaxdp.occupancy(mdp, jnp.full((40, 2), 0.5), 0.9, 0),
    "gradient": jax.grad(lambda mdp: jaxdp.solve(mdp, 0.99, temperature=1.0).v[0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_the_program_for_cuda_has_no_callback_and_no_tf32(name, monkeypatch):
    monkeypatch.setattr(thresholds, "CPU_CHUNK_BYTES", thresholds.GPU_CHUNK_BYTES)
    program = jax.jit(jax.vmap(lambda P, R: PROGRAMS[name](MDP(P, R))))
    text = jax.export.export(program, platforms=["cuda"])(
        spec(3, 40, 2, 40), spec(3, 40, 2)
    ).mlir_module()
    assert "callback" not in " ".join(re.findall(r"custom_call @(\w+)", text))
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert not [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]
