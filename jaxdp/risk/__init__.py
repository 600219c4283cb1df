"""Measures of risk, to take the place of the mean over a step's outcomes: `solve(..., risk=)`."""

from jaxdp.risk.entropy import KL, Entropic
from jaxdp.risk.measure import Measure
from jaxdp.risk.polyhedral import L1, CVaR, Interval, Linf

__all__ = ["KL", "L1", "CVaR", "Entropic", "Interval", "Linf", "Measure"]
