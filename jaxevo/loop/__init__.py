"""The run loop: from an objective and a model to a result."""

from jaxevo.loop.minimize import maximize, minimize
from jaxevo.loop.result import Result

__all__ = ["Result", "maximize", "minimize"]
