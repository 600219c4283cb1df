"""Arguments that many public functions share."""

from typing import Any

from jaxdp.model.checked import Model
from jaxdp.model.mdp import MDP


def model_of(mdp: Any) -> Model:
    """The checked form of a user's MDP."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; build one: jaxdp.MDP(P, R)")
    return mdp.model()


def given(policy: Any) -> Any:
    """A policy that the caller must supply."""
    if policy is None:
        raise ValueError("policy must be an action or probabilities for each state, not None")
    return policy
