"""Sizes for an 80 GB card, against plain JAX on the same device and its copy bandwidth."""

import importlib.util
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks import families, ours, peers, plain, truth
from benchmarks.harness import Case, Job, Peer, blocking
from benchmarks.models import some_values
from benchmarks.suites.core import SOFT_GRADIENT

case = partial(
    Case, precisions=("float64", "float32"), peers_in_both=True, budget=4, repeat_for=0.2
)
SOLVE = ours.solve, truth.optimal
PI, VI = [peers.PLAIN_PI], [peers.PLAIN_VI]


def run_tests():
    """Pytest's exit code. Its workers share the card, so none may reserve it."""
    command = [sys.executable, "-m", "pytest", "-q"]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(len(os.sched_getaffinity(0)))]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.call(command, cwd=Path(__file__).parents[2], env=environment, stdout=2)


class DeviceRandom:
    """The part of NumPy's generator that the families use."""

    def __init__(self, key):
        self.keys = iter(jax.random.split(key, 8))

    def uniform(self, low, high, shape=()):
        shape = (shape,) if isinstance(shape, int) else shape
        return jax.random.uniform(next(self.keys), shape, float, low, high)

    def random(self, shape):
        return self.uniform(0, 1, shape)

    def integers(self, low, high, shape):
        return jax.random.randint(next(self.keys), shape, low, high, jnp.int32)

    def dirichlet(self, ones, shape):
        weights = jax.random.exponential(next(self.keys), (*shape, len(ones)))
        return weights / weights.sum(-1, keepdims=True)


def on_device(family, factor):
    """A builder that leaves the work to the child's device. Both precisions get the same draws."""

    def make(seed, size):
        dtype = jnp.result_type(float)

        def generate(key):
            model = family(DeviceRandom(key), size * factor, jnp)
            arrays = (x.astype(dtype) if x.dtype.kind == "f" else x for x in model[:-1])
            return type(model)(*arrays, model.gamma)

        with jax.enable_x64(True):
            model = jax.jit(generate)(jax.random.key(seed))
            return model._replace(gamma=np.asarray(model.gamma, float)[()])

    return lambda rng, size: partial(make, rng.integers(2**31), size)


def copy(precision, **options):
    """Reads and writes, in all, as many bytes as a dense backup reads."""

    def build(rng, size):
        S = families.scaled(2000, (64 * size) ** 0.5, 8)
        return lambda: jnp.ones((S, 8, S))

    def prepare(array, tol):
        return Job(blocking(jax.jit(jnp.negative), array), jnp.max)

    return case("copy", build, prepare, lambda *_: -1, precisions=[precision], **options)


def backup(precision):
    def prepare(model, tol):
        return Job(blocking(jaxdp.bellman, model.mdp(), jnp.asarray(some_values(model)), 0.99))

    name, build = f"dense backup as a share of copy bandwidth, {precision}", DENSE
    options = {"baseline": copy(precision), "precisions": [precision]}
    return case(name, build, prepare, truth.backup, target=0.7, **options)


def plain_gradient(model, tol):
    solver = partial(plain.value_and_gradient, tol=tol, temperature=plain.TEMPERATURE)
    return peers.in_jax(solver, model, partial(truth.with_gradient, model))


DENSE = on_device(families.stock, 64)  # 33 GB in float64


def cases(options):
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    medium = on_device(partial(families.stock, S=1000, A=10), 100)
    return [
        copy("float32", cost=("GB/s", lambda ours, _: 2e-9 * ours["model"] / ours["seconds"])),
        backup("float64"),
        backup("float32"),
        case("batch", on_device(families.batch, 16), *SOLVE, PI, 3),
        case("sweep", on_device(families.sweep, 16), *SOLVE, PI),
        case("dense", DENSE, *SOLVE, PI),
        case("gradient", medium, *SOFT_GRADIENT, [Peer("plain JAX PI", plain_gradient)]),
        case("garnet", on_device(families.garnet, 100), *SOLVE, VI),
        case("maze", lambda rng, size: families.maze(rng, 25 * size), *SOLVE, VI),
        case("savings", on_device(families.savings, 225), *SOLVE, VI),
        case("inventory", lambda rng, size: families.inventory(rng, 6.6 * size), *SOLVE, VI),
    ]
