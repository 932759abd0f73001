"""From the table of a control problem to the problem."""

from collections.abc import Callable
from typing import Any

from jaxevo import problems
from jaxevo.cli.control_schema import ControlTable

_FACTORIES: dict[str, Callable[..., problems.Control]] = {
    "swing-up": problems.swing_up,
    "gymnax": problems.gymnax_control,
    "brax": problems.brax_control,
    "playground": problems.playground_control,
}


def build_control(table: ControlTable, **options: Any) -> problems.Control:
    """This runs none of the table's files: `options` has its `policy`, `params` and `carry`."""
    values = table.get_values("kind", "weights", "animation", "policy", "params", "carry")
    return _FACTORIES[table.kind](**values, **options)
