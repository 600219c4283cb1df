"""Sizes that suit a device. They were measured, and affect only the speed."""

import jax

CPU_CHUNK_BYTES = 4 << 20  # stays in the cache
GPU_CHUNK_BYTES = 8 << 30  # leaves room for the model
FEW_SUCCESSORS = 8  # up to here a sum over successors is written out, and fuses
FEW_ACTIONS = 32  # up to here a written-out mixture of rows is twice as fast as a product
SMALL_STATES = 64  # up to here BiCGSTAB never beats a direct solve, so it isn't compiled
SMALL_BUDGET = 56  # and a batch goes in step, so a member that needs more sweeps holds it up


def on_cpu() -> bool:
    """Whether to tune for a CPU."""
    return jax.default_backend() == "cpu"


def chunk_bytes() -> int:
    """The memory that one chunk of a batch, or of a function's outcomes, may use."""
    return CPU_CHUNK_BYTES if on_cpu() else GPU_CHUNK_BYTES


def few_states() -> int:
    """Up to this many, a direct solve is cheaper than any sweeps."""
    return 12 if on_cpu() else SMALL_STATES


def trivial_cost() -> int:
    """A direct solve that costs up to this many sweeps is made at once. On a GPU none does."""
    return 16 if on_cpu() else 0
