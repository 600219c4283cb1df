"""The programs that test_devices.py runs. Answers are checked against NumPy's sweeps."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

import jaxdp

rng = np.random.default_rng(0)


def sparse(*shape):
    successors = rng.integers(shape[-2], size=(*shape, 3))
    return successors, rng.dirichlet(np.ones(3), shape), rng.random(shape)


def swept(successors, probabilities, R, gamma=0.8):
    v = np.zeros(len(R))
    for _ in range(150):
        v = (R + gamma * (probabilities * v[successors]).sum(-1)).max(1)
    return v


def model(successors, probabilities, R):
    return jaxdp.MDP(jaxdp.Sparse(successors, probabilities), R)


def assert_right(solution, expected):
    v, bound, converged = process_allgather(
        (solution.v, solution.error_bound, solution.converged), tiled=True
    )
    assert converged.all()
    assert (abs(v - expected).max(-1) <= bound).all()


def check_batch():
    arrays = sparse(7, 6, 2)
    found = jaxdp.split_batch(jaxdp.solve, (0, None))(model(*arrays), 0.8)
    assert_right(found, [swept(*member) for member in zip(*arrays, strict=True)])


def check_sparse_states():
    arrays = sparse(3001, 4)
    split = jaxdp.split_states(model(*arrays))
    assert split.P.P.successors.addressable_shards[0].data.shape == (751, 4, 3)
    solve = jax.jit(lambda mdp: jaxdp.solve(mdp, 0.8)).lower(split).compile()
    assert_right(solve(split), swept(*arrays))
    gathered = re.findall(r"\[([\d,]*)\]\S* all-gather", solve.as_text())
    assert gathered and not [shape for shape in gathered if shape.endswith(",3")]


def batch():
    check_batch()
    draw, keys = jax.random.uniform, jax.random.split(jax.random.key(0), 5)
    np.testing.assert_array_equal(jaxdp.split_batch(draw)(keys), jax.vmap(draw)(keys))
    doubled = jaxdp.split_batch(lambda x: 2 * x)
    for x in np.arange(1), jnp.arange(8.0), jnp.ones((5, 2)):
        np.testing.assert_array_equal([doubled(x), jax.jit(doubled)(x)], [2 * x, 2 * x])
    np.testing.assert_array_equal(jax.grad(lambda x: doubled(x).sum())(x), 2 * x)
    with pytest.raises(ValueError, match="one leading size"):
        jaxdp.split_batch(jnp.add)(np.ones(7), np.ones(8))
    shared = model(*sparse(6, 2))

    def visits(gamma):
        return jax.grad(lambda R: jaxdp.solve(shared.replace(R=R), gamma).v[0])(shared.R).sum()

    np.testing.assert_allclose(jaxdp.split_batch(visits)(jnp.array([0.5, 0.9])), [2, 10], 1e-5)


def own_shard_map():
    """With the check of varying axes on, which split_batch turns off."""
    mesh, gammas = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), np.linspace(0.5, 0.8, 8)
    arrays = sparse(70, 2)
    solve = jax.vmap(lambda gamma: jaxdp.solve(model(*arrays), gamma))
    found = jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))
    assert_right(found(gammas), [swept(*arrays, gamma) for gamma in gammas])


def states():
    check_sparse_states()
    arrays = sparse(10, 2)
    dense = jaxdp.split_states(model(*arrays).to_dense())
    assert_right(jaxdp.solve(dense, 0.8), swept(*arrays))
    slope = jax.grad(lambda R: jaxdp.solve(dense.replace(R=R), 0.8).v[0])(dense.R)
    np.testing.assert_allclose(slope.sum(), 5, 1e-5)

    s, a, e = np.ogrid[:9, :3, :3]
    shock, R = rng.dirichlet(np.ones(3), 3), rng.random((9, 3))
    expected = swept(3 * a + e, shock[s % 3, e], R)
    exogenous = jaxdp.MDP(jaxdp.Exogenous(shock), R)
    computed = jaxdp.from_function(
        lambda s, a, e: (3 * a + e, jnp.asarray(R)[s, a]),
        9,
        3,
        np.arange(3),
        lambda s, a: jnp.asarray(shock)[s % 3],
    )
    for mdp in (exogenous, computed):
        assert_right(jaxdp.solve(jaxdp.split_states(mdp), 0.8), expected)

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    placed = jax.device_put(model(*sparse(8, 2)), jax.NamedSharding(mesh, jax.P("x")))
    with pytest.raises(ValueError, match="split_states"):
        jaxdp.solve(placed, 0.8)


def hosts(port, rank):
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        int(rank),
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)
    check_batch()
    check_sparse_states()
    arrays = sparse(12, 2)
    assert_right(jaxdp.solve(jaxdp.split_states(model(*arrays)), 0.8), swept(*arrays))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("checked")
