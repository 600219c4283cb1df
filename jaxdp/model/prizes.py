"""Refusing an `R[s]` with a prize or a pit on a terminal state, where it would never be paid."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.tree import is_concrete
from jaxdp.model.transitions import Transitions
from jaxdp.xla.control import when


def without_prizes(
    R: Array, P: Transitions, actions: int, terminal: Any, worth: Any = 0.0, name: str = "R"
) -> Array:
    """R, if it hides nothing beyond what terminal states are `worth`; else an error, or NaN."""
    if is_concrete(R, terminal, worth):  # as a rule, this settles it with nothing compiled
        rewards, ends = np.asarray(R), np.asarray(terminal)
        if not _prizes(rewards, ends, ends & (rewards != np.asarray(worth))).any():
            return R
    prizes = _entered_prizes(*lax.stop_gradient((R, P, terminal, worth)), actions)
    if not is_concrete(prizes):
        return R + jnp.where(prizes.any(), jnp.nan, 0).astype(R.dtype)
    for s in np.flatnonzero(prizes)[:1]:
        raise ValueError(
            f"{name}[{s}] is {R[s]:.7g}, but state {s} is terminal, so that would never be paid; "
            f"pass terminal_value={name} to make each terminal state worth its reward, or "
            "terminal_value=0 if they are worth nothing"
        )
    return R


def _prizes(R: Any, terminal: Any, suspects: Any) -> Any:
    """The suspects that pay something, other than the plain step's reward that most states have."""
    unpaid = suspects & (R != 0) & (abs(R) < np.inf)
    like_the_first = R == R[unpaid.argmax()]
    is_plain = 2 * (like_the_first & ~terminal).sum() > (~terminal).sum()
    return unpaid & ~(like_the_first & is_plain)


@functools.partial(jax.jit, static_argnums=4)
def _entered_prizes(R: Array, P: Transitions, terminal: Array, worth: Array, actions: int) -> Array:
    """A state that is never entered, such as a wall, may have any reward."""
    suspects = terminal & (R != jnp.asarray(worth, R.dtype))

    def entered(_: Array) -> Array:
        flow = jnp.broadcast_to(~terminal[:, None], (len(R), actions)).astype(R.dtype)
        return _prizes(R, terminal, suspects & (P.push(flow) != 0))

    prizes = _prizes(R, terminal, suspects)
    return when(prizes.any(), entered, prizes)
