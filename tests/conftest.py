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


@pytest.fixture(autouse=True, scope="module")
def few_programs():
    """Every kernel that is loaded takes memory maps, of which a process may have only 65,530."""
    yield
    jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow to compile; pass --all")


def pytest_configure(config):
    """Compiling is most of the suite's time, so workers and later runs share what is compiled."""
    if jax.config.jax_compilation_cache_dir is None and hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
