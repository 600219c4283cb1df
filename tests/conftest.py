import jax
import pytest


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    """Run a test in each precision; gives the dtype's name."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
