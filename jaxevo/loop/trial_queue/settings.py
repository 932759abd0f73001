"""Choose the search that a queue runs, or refuse a setting that it cannot serve."""

from typing import Any

from jaxevo.common import validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import infer_layout
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.loop.options import resolve_optimizer
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.workload import Workload

MAX_GENE_COUNT = 100_000  # A queue keeps every trial, in memory and as text.


def choose_optimizer(params: PyTree, optimizer: Any, maximize: Any, constraints: Any) -> Optimizer:
    """The optimizer with its one strategy for `params`. It needs 64-bit mode."""
    own_direction = bool(getattr(optimizer, "maximize", False))
    if validation.check_choice("maximize", maximize, (True, False, None)) is None:
        maximize = own_direction
    elif getattr(optimizer, "maximize", None) not in (None, maximize):
        raise ValueError(f"maximize is {maximize}, but optimizer has maximize={own_direction}.")
    optimizer = resolve_optimizer(optimizer, None, maximize)
    layout = infer_layout(params, optimizer.mask)
    conflicts = {
        "rescore=True": optimizer.rescore,
        "mirrored, episodic or an encoding": optimizer.encoding != DenseEncoding(),
        "dtype": optimizer.dtype is not None,
        "mesh": optimizer.mesh is not None,
        "RunningStatistics": layout.statistics_indices,
        f"more than {MAX_GENE_COUNT:,} genes": layout.size > MAX_GENE_COUNT,
    }
    if name := next((name for name, is_set in conflicts.items() if is_set), None):
        raise ValueError(
            f"TrialQueue cannot go with {name}: it stores each trial whole, with one score. Use "
            "minimize, or Optimizer.ask and Optimizer.tell."
        )
    return optimizer.replace(
        rescore=False,
        workload=Workload(is_host=True),
        constraint_count=validation.check_integer("constraints", constraints, 0),
        alternatives=tuple(x for x in optimizer.alternatives if x.encoding.has_genes),
    ).specialize(layout)
