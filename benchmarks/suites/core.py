"""The seven workloads against the fastest peer and method, in float64 to within 1e-6."""

from functools import partial

from benchmarks import families, ours, peers, truth
from benchmarks.harness import Case
from benchmarks.plain import TEMPERATURE

case = partial(Case, precisions=("float64", "float32"))
SOLVE = ours.solve, truth.optimal
SOFT_GRADIENT = [partial(f, temperature=TEMPERATURE) for f in (ours.gradient, truth.gradient)]


def cases(options):
    medium = partial(families.stock, S=1000, A=10)
    return [
        case("batch", families.batch, *SOLVE, peers.FOR_DENSE, 8),
        case("sweep", families.sweep, *SOLVE, peers.FOR_DENSE, 4),
        case("dense", families.stock, *SOLVE, peers.FOR_DENSE, 2),
        case("gradient", medium, *SOFT_GRADIENT, peers.FOR_GRADIENT, 12),
        case("garnet", families.garnet, *SOLVE, peers.FOR_SPARSE, 4),
        case("maze", families.maze, *SOLVE, peers.FOR_SPARSE, 50),
        case("savings", families.savings, *SOLVE, peers.FOR_SPARSE, 30),
    ]
