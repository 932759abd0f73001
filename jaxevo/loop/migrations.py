"""Resume a run from a checkpoint of format 1."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.loop.continuation import adopt_constants, create_fresh_state, find_changed_constant
from jaxevo.loop.host_runner import HostRunner
from jaxevo.loop.run_state import Run
from jaxevo.optimizers.row_order import replace_settings
from jaxevo.storage.format_1_checkpoint import Format1Checkpoint


def restore_format_1_run(
    run: Run, checkpoint: Format1Checkpoint, fields: dict[str, Any]
) -> dict[str, Any]:
    """Restore the state and the history, and return the other `fields` in the current format.

    What format 1 did not record is None.
    """
    _restore_state(run, checkpoint)
    run.history.extend(checkpoint.read_history())
    reference, position = fields["witness"], run.generation - fields["first_generation"]
    # Format 1 seeded the checksum with the index, and wrote 0 for a loader with an index.
    checksum = reference["data"] if reference["data"] and reference["index"] == 0 else None
    return fields | {
        "origins": [],
        "history_size": 0,
        "next_target_check": 0,
        "estimate": None,
        "batches": {"position": position, "first": checksum, "latest": None},
        "data": [None, None],
        "reference": reference | {"generation": reference["index"], "batch": checksum},
    }


def _restore_state(run: Run, checkpoint: Format1Checkpoint) -> None:
    """Format 1 always rescored a host objective, and described its model in JAX's dtypes."""
    like = fresh = replace_settings(run.state, rescore=True) if run.detects_noise else run.state
    if isinstance(run.runner, HostRunner):
        with run.runner.user_scope():
            like = fresh.replace_spec(layout=_canonicalize_layout(fresh.spec.layout))
    state = checkpoint.read_state(like, run.optimizer)
    if state.spec.layout == like.spec.layout:
        state = replace_settings(state, layout=fresh.spec.layout)
    else:  # Format 1 has another gene layout for some models.
        params = fresh.combine_params(fresh.decode_rows(fresh.population.rows[0]))
        fresh, run.start = create_fresh_state(state, params, run.optimizer), None
    was_float32 = fresh.fitness.dtype == np.float64
    checkpoint.check_match(find_changed_constant(state, fresh, run.optimizer, was_float32))
    run.state = adopt_constants(state, fresh, run.optimizer)


def _canonicalize_layout(layout: ParameterLayout) -> ParameterLayout:
    leaves = tuple(
        leaf._replace(dtype=jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))
        for leaf in layout.leaves
    )
    return dataclasses.replace(layout, leaves=leaves)
