"""What the driver asks of a criterion. The defaults suit one that needs nothing special."""

from typing import ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import underflow
from jaxdp.core.status import Status
from jaxdp.core.tree import Tree
from jaxdp.methods.method import Method, Start
from jaxdp.model.checked import Model
from jaxdp.model.listing import Listing
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.arrays import pick
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import magnitudes, rough_sums

GUESSED_HORIZON = 1000.0  # stands for the length of an episode until the certificate measures it
WIDE = 3  # values within this ratio of each other are judged together
Reduced = TypeVar("Reduced", bound=BellmanOperator)


class ErrorBound(NamedTuple):
    """The best estimate that one backup allows: the backup's w, with this gain.

    Attributes:
        proven: Bounds the error of the answer; may be inf.
        expected: The part that more iterations can bring down, or a guess where nothing is proven.
        residual: The norm of the residual with this gain.
        size, least_size: The greatest and the least magnitude in the answer.
        horizon: A bound on the steps over which a residual adds up; inf if there is none.
    """

    gain: Array
    proven: Array
    expected: Array
    residual: Array
    size: Array
    least_size: Array
    horizon: Array

    @property
    def is_wide(self) -> Array:
        """Whether what suits the largest value may not do for the smallest."""
        return self.size >= WIDE * self.least_size


def centred(operator: BellmanOperator, backup: Backup) -> tuple[Array, Array]:
    """The gain that leaves the least residual, and that residual's norm.

    State by state the gain stays as it is, unless it is sure to be off: the residuals of the
    largest values would move it by their rounding. It also stays if it charges pairs unevenly.
    """
    if not operator.discount.is_even:
        return backup.v.gain, backup.residual_norm
    least, greatest = backup.least_residual, backup.greatest_residual
    is_off = abs(jnp.clip(0, least, greatest)) > backup.rounding_error
    shift = jnp.where(operator.is_by_state & ~is_off, 0, backup.mid_residual)
    return backup.v.gain + shift, jnp.maximum(greatest - shift, shift - least)


class Root(NamedTuple):
    """Values that solve the model's equation: v = w + level, and action values q + level."""

    w: Array
    level: Array
    gain: Array  # per step, beyond what the level explains; 0 except for average reward
    q: Array


class FixedPoint(NamedTuple):
    """A root, the rule that earns it, and the states that are in truth worth -inf."""

    root: Root
    rule: DecisionRule
    improper: Array | None = None


class Criterion(Tree, Generic[Reduced]):
    """What is maximised. `Reduced` is the kind of operator that the loop iterates for it."""

    listing: Listing | None = None
    """The operator's entries in order, if the model has one and the criterion has a use for it."""

    often_needs_certificate: ClassVar[bool] = False
    """Whether a plain call does best to compile the certificate at once."""

    may_dawdle: ClassVar[bool] = False
    """Whether a policy may take any time over an episode at no loss; see `lowest_values`."""

    is_one_number: ClassVar[bool] = False
    """Whether the answer is, so that its bound says all, however small some states' values are."""

    searches: ClassVar[bool] = False
    """Whether `reduce` searches the model's graph."""

    def operator(self, operator: BellmanOperator, policy: Array | None) -> BellmanOperator:
        """The operator whose fixed point is asked for: the model's, or that of a policy."""
        return operator if policy is None else operator.follow(policy)

    def check(self, operator: BellmanOperator) -> Array:
        """Whether the criterion applies to the operator, as a status."""
        return jnp.int32(Status.CONVERGED)

    def reduce(self, operator: BellmanOperator, needed: Array) -> tuple[Self, Reduced]:
        """An operator with a single fixed point, and the criterion with what that took."""
        return self, cast(Reduced, operator)

    def presume(self, operator: BellmanOperator) -> tuple[Self, Reduced]:
        """`reduce` without the search, for a solve that proves it to have been needless."""
        return self.reduce(operator, jnp.bool_(False))

    def is_as_presumed(self) -> Array:
        """Whether `reduce` found no more than `presume` does."""
        return jnp.bool_(True)

    def has_traps(self) -> Array:
        """Whether `reduce` found states from which the process may never end."""
        return jnp.bool_(False)

    def adapt(
        self, given: BellmanOperator, reduced: Reduced, method: Method, start: Start
    ) -> tuple[Reduced, Start]:
        """The operator that the method is to iterate, and where it starts."""
        return reduced, start

    def safe_rule(self, operator: Reduced) -> DecisionRule | None:
        """A rule whose values are finite, if not every rule's are."""
        return None

    def lowest_values(self, operator: Reduced) -> Array:
        """Values from which sweeps only rise, if dawdling is free and no loop costs; else -inf."""
        return jnp.full(len(operator.R), -jnp.inf, operator.R.dtype)

    def bound(self, operator: Reduced, backup: Backup) -> ErrorBound:
        """The bound from a backup's residuals."""
        raise NotImplementedError

    def diagnose(
        self,
        operator: Reduced,
        backup: Backup,
        improvement: Improvement,
        needed: Array,
        most_passes: Array,
    ) -> Array:
        """If `needed`, look for proof that there is no answer, and give it as a status."""
        return jnp.int32(Status.CONVERGED)

    def believes(self, operator: Reduced, status: Array) -> Array | bool:
        """Whether the operator's own problem may fail as the equation of its error did."""
        return True

    def with_margin(
        self, equation: Reduced, v: Values, side: Array, margin: Array, tol: Array
    ) -> tuple[Reduced, Array]:
        """The equation of v's error and its tolerance, changed to allow for an unknown horizon."""
        return equation, tol

    def norms(self, operator: BellmanOperator, *values: Values) -> list[Array]:
        """The size of each as an answer."""
        levels = together([operator.discount.level(v.gain) for v in values])
        return magnitudes(*(v.w + level for v, level in zip(values, levels, strict=True)))

    def hidden_size(self, operator: BellmanOperator, policy: Array) -> Array:
        """The usual size of the terms that may cancel to an answer of about 0."""
        if operator.reward_error is None:
            return jnp.zeros((), operator.R.dtype)
        errors = pick(jnp.broadcast_to(operator.reward_error, operator.R.shape), policy)
        if not operator.expectation.is_linear:  # the worst case may dwell on the largest
            return magnitudes(errors)[0]
        return rough_sums(errors)[0] * (1 / len(errors))

    def confirm(self, operator: BellmanOperator, v: Values, q: Array, bound: Array) -> Array | None:
        """If the bound rests on a guess: the factor that makes it sure, or inf if none does."""
        return None

    def explain(
        self, operator: BellmanOperator, v: Values, policy: Array, needed: Array
    ) -> Array | None:
        """If `needed`, a more telling cause than rounding for a failure at v, as a status."""
        return None

    def restore(
        self, given: BellmanOperator, v: Values, q: Array, rule: DecisionRule, converged: Array
    ) -> FixedPoint:
        """The fixed point of the given operator, from that of the reduced one."""
        level = given.discount.level(v.gain)
        # Over the horizon, underflow may leave this much of a value that is 0.
        is_remnant = (level == 0) & (
            abs(v.w) < given.discount.level(jnp.full_like(level, underflow(level.dtype)))
        )
        return FixedPoint(
            Root(jnp.where(is_remnant, 0, v.w), level, jnp.zeros_like(level), q), rule
        )

    def present(self, root: Root) -> tuple[Array, Array | None]:
        """The level that users see added to w, and the gain, if they see one."""
        return root.level, None

    def ended(self, model: Model, v: Array) -> Array:
        """Values, with what the terminal states are known to be worth."""
        return model.ended(v)
