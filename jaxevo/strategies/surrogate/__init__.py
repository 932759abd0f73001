"""A search for few evaluations, on a model of the fitness. docs/surrogate.md has the method."""

from jaxevo.strategies.surrogate.archive import NO_TICKET
from jaxevo.strategies.surrogate.strategy import SurrogateStrategy

__all__ = ["NO_TICKET", "SurrogateStrategy"]
