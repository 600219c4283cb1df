"""What users may watch of a run: its iterates, and a progress bar."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import Tree, static
from jaxdp.criteria.criterion import ErrorBound
from jaxdp.driver import progress_bar
from jaxdp.driver.run import Run
from jaxdp.driver.solution import Trace
from jaxdp.driver.stopping import Progress
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import Backup
from jaxdp.operators.policy import DecisionRule, as_actions
from jaxdp.xla.control import select


class Monitor(Tree):
    """Follows the main run. With no trace and no bar, it compiles to nothing."""

    trace: Trace | None
    has_bar: bool = static()

    @classmethod
    def of(cls, rows: int, has_bar: bool, R: Array) -> Self:
        """One that records this many iterates."""
        v = jnp.zeros((rows, len(R)), R.dtype)
        return cls(Trace(v, v.astype(jnp.int32), v[:, 0]) if rows else None, has_bar)

    def observe(
        self,
        run: Run,
        method: Method,
        backup: Backup,
        rule: DecisionRule,
        bound: ErrorBound,
        progress: Progress,
    ) -> Self:
        """Take note of one backup, and of the rule that is evaluated next."""
        count, operator = progress.iterations, run.operator
        if self.has_bar:
            tolerance = run.stopping.tolerance(bound.size)
            progress_bar.show(run.is_main, count, bound.expected, tolerance, progress.is_running)
        if self.trace is None:
            return self

        greedy = operator.greedy(
            backup, method.incumbent(DecisionRule(jnp.zeros_like(run.incumbent)), rule)
        )
        actions, gain = as_actions(greedy.policy), backup.v.gain
        if not method.is_textbook:  # after the start, its iterate is the best estimate
            gain = jnp.where(count > 0, bound.gain, gain)
        elif run.first_rule is not None:
            actions = select(count == 0, as_actions(rule.policy), actions)
        shift = backup.v.gain - gain
        residual = jnp.maximum(
            abs(backup.least_residual + shift), abs(backup.greatest_residual + shift)
        )
        row = Trace(backup.v.w + operator.discount.level(gain), actions, residual)
        place = jnp.where(run.is_main, count, len(self.trace.v))
        return self.replace(
            trace=jax.tree.map(lambda rows, x: rows.at[place].set(x, mode="drop"), self.trace, row)
        )

    def finish(self, iterations: Array, converged: Array, error_bound: Array) -> Trace | None:
        """The trace, in which the last iterate repeats."""
        if self.has_bar:
            progress_bar.close(converged, error_bound)
        if self.trace is None:
            return None
        filled = jnp.minimum(jnp.arange(len(self.trace.v), dtype=jnp.int32), iterations)
        return jax.tree.map(lambda rows: rows[filled], self.trace)
