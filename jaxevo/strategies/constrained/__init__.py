"""Constraints for any scalar strategy, which minimizes a merit whose weights adapt."""

from jaxevo.strategies.constrained.strategy import ConstrainedStrategy

__all__ = ["ConstrainedStrategy"]
