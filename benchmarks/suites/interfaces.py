"""Each public function as a plain call and under jit, vmap and grad; slowest first call first.

By default each function and transformation gets one precision and size, in rotation.
"""

import itertools
from functools import partial

from benchmarks import calls, families

MODES = ("plain", "jit", "vmap", "grad")
VARIANTS = list(itertools.product(("float32", "float64"), {"small": 16, "large": 500}.items()))


def cases(options):
    for (i, name), (j, mode) in itertools.product(enumerate(calls.CALLS), enumerate(MODES)):
        if mode == "grad" and not calls.CALLS[name].slope_in:
            continue
        for precision, (label, S) in VARIANTS if options.full else [VARIANTS[(i + j) % 4]]:
            build = partial(families.scattered, S=S, A=8, gamma=0.95)
            title = f"{name}, {mode}, {precision}, {label}"
            yield calls.case(title, name, build, mode, precisions=[precision], repeat_for=0.1)
