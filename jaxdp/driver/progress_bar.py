"""A progress bar that follows the worst error bound of a batch toward its tolerance."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.xla.control import batch_max


class _Bar:
    """Counts the digits won, out of those that the first bound lacked."""

    def __init__(self) -> None:
        self.bar: Any = None

    def update(self, is_shown: Any, iteration: Any, excess: Any, bound: Any) -> None:
        from tqdm.auto import tqdm

        if not is_shown:
            return
        if iteration == 0:
            self.close(False)
        if self.bar is None:
            self.bar = tqdm(total=1.0, desc="jaxdp", bar_format="{l_bar}{bar}| {elapsed}{postfix}")
            self.lacking = 0.0
        lacking = math.log(float(excess)) if excess > 1 else math.inf
        if math.isfinite(lacking):
            self.lacking = max(self.lacking, lacking)
            self.bar.n = 1 - lacking / self.lacking if self.lacking else 0.0
        self.bar.set_postfix_str(f"iteration {iteration}, bound {float(bound):.2e}", refresh=False)
        self.bar.update(0)

    def close(self, converged: Any, bound: Any = None) -> None:
        if self.bar is not None:
            self.bar.n = 1.0 if converged else self.bar.n
            if bound is not None:
                self.bar.set_postfix_str(f"bound {float(bound):.2e}", refresh=False)
            self.bar.close()
            self.bar = None


_BAR = _Bar()


def show(is_shown: Array, iteration: Array, bound: Array, tol: Array, running: Array) -> None:
    """Report one iteration, once for the whole batch."""
    worst = [batch_max(jnp.where(running, x, 0)) for x in (bound / tol, bound)]
    jax.debug.callback(_BAR.update, batch_max(is_shown), batch_max(iteration), *worst)


def close(converged: Array, bound: Array) -> None:
    """Finish the bar."""
    jax.debug.callback(_BAR.close, ~batch_max(~converged), batch_max(bound))
