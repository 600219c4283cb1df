"""What solvers return."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.status import ConvergenceError, Status
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.operators.policy import as_probs


class Trace(NamedTuple):
    """Row k: the values after k iterations, the policy chosen there, and max|T v - v|."""

    v: Array
    policy: Array
    residual: Array


jax.export.register_namedtuple_serialization(Trace, serialized_name="jaxdp.Trace")


class Solution(Tree):
    """Values, a policy, and how far to trust them. Batch axes come first, then time.

    Attributes:
        v: The values `[S]`; for average reward the bias, with `v[0] = 0`. NaN after a failure.
        q: The action values `[S, A]`; -inf for a forbidden action.
        policy: An action for each state (with probabilities, the likeliest); -1 after a failure.
        error_bound: Bounds max|v - v*|, rounding included; for average reward, |gain - gain*|.
        loss_bound: Bounds how much less than v* the policy earns, from any state; inf for
            a policy that was only evaluated.
        status: A `Status`; 0 is success.
        iterations: How many iterations the method made.
        trace: The first iterates, if `trace=` asked for them.
        gain: The average reward per step, from `solve_average`; `[S]` with `multichain`.
    """

    v: Array
    q: Array
    policy: Array
    error_bound: Array
    loss_bound: Array
    status: Array
    iterations: Array
    trace: Trace | None = None
    gain: Array | None = None
    mixed: tuple[Array, Array] | None = None  # probs and log_probs, if the policy is stochastic
    minimizes: bool = static(default=False)  # whether the least q is the best

    @property
    def converged(self) -> Array:
        """Whether `error_bound` is within the tolerance."""
        return self.status == 0

    @property
    def probs(self) -> Array:
        """The policy's probabilities `[S, A]`."""
        if self.mixed is not None:
            return self.mixed[0]
        return jnp.where(self.policy[..., None] < 0, jnp.nan, as_probs(self.policy, self._q))

    @property
    def log_probs(self) -> Array:
        """Their logarithms, accurate even where the probabilities underflow."""
        return jnp.log(self.probs) if self.mixed is None else self.mixed[1]

    @property
    def optimal_actions(self) -> Array:
        """Bool `[S, A]`: the actions that `error_bound` can't tell from the best."""
        q = -self._q if self.minimizes else self._q
        bound, top = self._bound_for(q), q.max(-1, keepdims=True)
        if self.gain is not None and self.gain.ndim > self.status.ndim:  # no bias was optimised
            top = jnp.take_along_axis(q, self.policy[..., None], -1)
        return (q >= top - 2 * bound - 4 * jnp.finfo(q.dtype).eps * abs(top)) & (q > -jnp.inf)

    @property
    def gain_bounds(self) -> tuple[Array, Array]:
        """The bracket around the optimal gain."""
        if self.gain is None:
            raise AttributeError("only a solution from solve_average has a gain")
        bound = self._bound_for(self.gain)
        return self.gain - bound, self.gain + bound

    def _bound_for(self, array: Array) -> Array:
        return self.error_bound.reshape(
            self.error_bound.shape + (1,) * (array.ndim - self.status.ndim)
        )

    @property
    def _q(self) -> Array:
        if self.q is None:
            raise AttributeError("the action values were not kept; pass keep_q=True")
        return self.q

    def check(self) -> Self:
        """Return the solution, or raise `ConvergenceError`, listing the members that failed."""
        raise_failures(self, lambda reason: reason.advice_in(self.v.dtype))
        return self

    def __repr__(self) -> str:
        if not (hasattr(self.status, "ndim") and is_concrete(self)):
            return f"Solution(v={self.v!r}, status={self.status!r})"
        status = np.asarray(self.status)
        if status.dtype.kind != "i":  # a gradient
            return f"Solution(v={self.v!r})"
        counts = Counter(Status(code).name.lower() for code in status.ravel().tolist())
        outcome = ", ".join(f"{n} {name}" if status.ndim else name for name, n in counts.items())
        parts = [outcome, f"error_bound={np.max(np.asarray(self.error_bound), initial=0):.2g}"]
        parts.append(f"iterations={np.max(np.asarray(self.iterations), initial=0)}")
        for name in ("gain", "v", "policy"):
            if (array := getattr(self, name)) is not None:
                text = np.array2string(np.asarray(array), 200, 4, True, threshold=8, edgeitems=3)
                parts.append(f"{name}={text}" if array.ndim < 2 else f"{name}.shape={array.shape}")
        return f"Solution({', '.join(parts)})"


def raise_failures(solution: Any, advice: Callable[[Status], str]) -> None:
    """Raise `ConvergenceError` if the solution, or any member of a batch, has failed."""
    if not is_concrete(solution.status):
        raise TypeError("check() needs concrete values; call it outside jit and vmap")
    status = np.asarray(solution.status)
    if not status.any():
        return
    if status.ndim == 0:
        reached = (
            f"error bound {float(solution.error_bound):.3g} after {solution.iterations} iterations"
        )
        reason = Status(int(status))
        raise ConvergenceError(f"{reason.name} ({reached}): {advice(reason)}", solution)
    lines = [f"{np.count_nonzero(status)} of {status.size} members failed:"]
    for reason in map(Status, np.unique(status[status != 0])):
        places = np.argwhere(status == reason)
        members = [tuple(p) if len(p) > 1 else p[0] for p in places[:20].tolist()]
        more = f" and {len(places) - 20} more" if len(places) > 20 else ""
        lines.append(f"  {reason.name} at {members}{more}: {advice(reason)}")
    raise ConvergenceError("\n".join(lines), solution)
