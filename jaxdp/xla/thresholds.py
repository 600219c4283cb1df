"""Sizes that suit a device. They were measured, and affect only the speed."""

import jax

CPU_CHUNK_BYTES = 4 << 20  # stays in the cache
GPU_CHUNK_BYTES = 8 << 30  # leaves room for the model
FEW_SUCCESSORS = 8  # up to here a sum over successors is written out, and fuses
FEW_TO_COMPARE = 64  # up to here a row is ranked by comparing every two entries
FEW_ACTIONS = 32  # up to here a written-out mixture of rows is twice as fast as a product
SMALL_STATES = 64  # up to here BiCGSTAB never beats a direct solve, so it isn't compiled
SMALL_BUDGET = 56  # and a batch goes in step, so a member that needs more sweeps holds it up
LEVEL_WINDOW = 1 << 15  # entries that a GPU takes at once from a level; not measured
TRIVIAL_COST = 16  # a direct solve that costs up to this many sweeps is made at once


def on_cpu() -> bool:
    """Whether to tune for a CPU."""
    return jax.default_backend() == "cpu"


def chunk_bytes() -> int:
    """The memory that one chunk of a batch, or of a function's outcomes, may use."""
    return CPU_CHUNK_BYTES if on_cpu() else GPU_CHUNK_BYTES


def few_states() -> int:
    """Up to this many, a direct solve is cheaper than any sweeps."""
    return 12 if on_cpu() else SMALL_STATES


def sequential_cost(steps: int) -> int:
    """The least that so many steps in a row cost, in sweeps. A GPU launches kernels for each."""
    return 1 if on_cpu() else steps


def few_members() -> float:
    """With less than this share of a batch left, solving each directly beats sweeping them all."""
    return 0.25 if on_cpu() else 0.0
