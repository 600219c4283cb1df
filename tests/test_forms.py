"""A model in the forms that people keep it in, and on its way out."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxdp
from jaxdp import MDP
from tests.families import assert_close, random_mdp


def test_matrices_by_action():
    P, R = random_mdp()
    dense = {name: P[:, a] for a, name in enumerate(["wait", "cut", "burn"])}
    sparse = {a: scipy.sparse.csr_array(P[:, a]) for a in (2, 0, 1)}
    objects = np.fromiter((sparse[a] for a in range(3)), object)
    by_name = {"burn": R[:, 2], "wait": R[:, 0], "cut": R[:, 1]}
    by_outcome = {name: np.tile(r[:, None], 6) for name, r in by_name.items()}
    for form in (dense, R), (sparse, R), (objects, R), (dense, by_name), (dense, by_outcome):
        for mdp in MDP(*form), jaxdp.from_arrays(*form, layout="ass"):
            assert_close((mdp.to_dense().P, mdp.R), (P, R))
    with pytest.raises(ValueError, match=r"P\['cut'\] has shape \(5, 6\), but P\['wait'\] has"):
        MDP(dense | {"cut": P[1:, 0]}, R)


def test_half_precision_from_numpy():
    P, R = random_mdp()
    for dtype in jnp.bfloat16, np.float16:
        np.testing.assert_array_equal(MDP(P, R.astype(dtype)).R, R.astype(dtype).astype(float))


def test_a_function_model_has_the_points_of_its_grids():
    def step(state, action, event):
        return (state + action) % jnp.array([2, 3]), state[1] * 1.0

    mdp = jaxdp.from_function(step, (2, 3), 2, [0], [1.0])
    frame = jaxdp.to_frame(mdp, jaxdp.solve(mdp, 0.5)).to_dict()
    assert frame["value"][1, 2] == pytest.approx(4, rel=1e-4) and frame["action"][1, 1] == 1
    path = jaxdp.simulate(jax.random.key(0), mdp, np.ones(6, int), (1, 2), 1)
    assert path.states.tolist() == [5, 0]
    with pytest.raises(ValueError, match=r"not a point of the grid \(2, 3\)"):
        jaxdp.occupancy(mdp, np.ones(6, int), 0.5, (2, 1))
    with pytest.raises(TypeError, match=r"to_sparse\(\)"):
        pickle.dumps(mdp)
    assert_close(pickle.loads(pickle.dumps(mdp.to_sparse())).R, copy.deepcopy(mdp).R)


def test_export():
    mdp = jaxdp.problems.queue(300).replace(duration=np.linspace(1, 2, 301))
    first_step = jax.jit(lambda mdp: jaxdp.backward_induction(mdp, 3, 0.9))
    stored = jax.export.export(first_step)(mdp).serialize()
    assert_close(jax.export.deserialize(stored).call(mdp).v, first_step(mdp).v)
