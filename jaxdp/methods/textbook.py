"""Value iteration, policy iteration and truncated policy iteration (Puterman, sections 6.3 to 6.5).

    (T v)(s)    = max_a R[s, a] + gamma * sum_s' P[s, a, s'] v(s')
    (T_pi v)(s) = the same for a = pi(s)

All three take a policy pi that is greedy for v, and differ in how far they evaluate it. Policy
evaluation is value iteration on the model whose only action is the given policy.
"""

from typing import ClassVar

from jax import Array, lax

from jaxdp.core.rounding import roundoff
from jaxdp.core.tree import static
from jaxdp.linear.refinement import solve_to_rounding
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.gauss_seidel import sweep_in_place
from jaxdp.operators.policy import DecisionRule


class ValueIteration(Method):
    """v <- T v"""

    in_place: bool = static(default=False)
    only_sweeps: ClassVar[bool] = True

    def evaluate(self, T: BellmanOperator, backup: Backup, pi: Improvement) -> Values:
        if self.in_place:
            return sweep_in_place(T, backup.v)
        return backup.Tv


class PolicyIteration(Method):
    """v <- v_pi, which solves v = T_pi v"""

    aim: ClassVar[float] = 1e-3  # on to a stable policy

    def improve(self, T: BellmanOperator, backup: Backup, current: DecisionRule) -> Improvement:
        # An action is replaced only by a better one, so no policy comes back.
        return T.improvement(backup, T.greedy(backup, current))

    def evaluate(self, T: BellmanOperator, backup: Backup, pi: Improvement) -> Values:
        # v_pi = v + (I - gamma P_pi)^-1 (T_pi v - v). At gamma 1, damping keeps it finite.
        v = backup.v
        system = T.linear_system(pi.rule, v.w, damping=2 * roundoff(v.w.dtype))
        change = solve_to_rounding(system, pi.residual)
        return Values(v.w + change, v.gain + system.gain(change))

    def waits(self, memory: object) -> bool:
        return True

    def incumbent(self, first: DecisionRule, current: DecisionRule) -> DecisionRule:
        return current


class TruncatedPolicyIteration(Method):
    """v <- T_pi v, `sweeps` times"""

    sweeps: Array
    in_place: bool = static(default=False)
    only_sweeps: ClassVar[bool] = True

    def improve(self, T: BellmanOperator, backup: Backup, current: DecisionRule) -> Improvement:
        return T.improvement(backup, T.greedy(backup))

    def evaluate(self, T: BellmanOperator, backup: Backup, pi: Improvement) -> Values:
        T_pi = T.follow(pi.rule.policy).compact()

        def sweep(_: Array, v: Values) -> Values:
            return sweep_in_place(T_pi, v) if self.in_place else T_pi(v)

        return lax.fori_loop(0, self.sweeps, sweep, backup.v)
