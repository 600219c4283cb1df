"""Small models on a CPU are compiled whole, and only where that is safe."""

import jax
import pytest

import jaxdp
from tests.families import random_mdp


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 12), reason="not asked for there"
)
@pytest.mark.parametrize(("options", "whole"), [({}, True), ({"trace": 2}, False)])
def test_one_kernel_is_asked_for_unless_the_program_scatters(options, whole):
    solve = jax.jit(jax.vmap(lambda mdp: jaxdp.solve(mdp, 0.9, **options)))
    batch = jaxdp.stack([jaxdp.MDP(*random_mdp(S=32))] * 2)
    assert ("xla_cpu_small_call" in solve.lower(batch).as_text()) == whole
