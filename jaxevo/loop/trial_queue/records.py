"""Convert between the changes of a `TrialTable` and the records of its file."""

from collections.abc import Sequence

from jaxevo.common import validation
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.loop.fingerprints import compute_checksum
from jaxevo.loop.trial_queue.space import TrialSpace
from jaxevo.loop.trial_queue.table import Point, TrialResult, TrialTable
from jaxevo.storage.manifest import format_type
from jaxevo.storage.trial_log import Record, TrialLog


def create_header(layout: ParameterLayout, space: TrialSpace, table: TrialTable) -> Record:
    """What gives the stored numbers their meaning. The optimizer and the key may change."""
    return {
        "leaves": [
            [x.name, repr(x.domain) if x.domain else format_type(x)] for x in layout.searched
        ],
        "constants_checksum": compute_checksum(space.constants),
        "directions": ["min" if sign > 0 else "max" for sign in table.signs],
        "constraints": table.constraint_count,
    }


def describe_ask(ids: range, points: Sequence[Point], is_restart: bool) -> Record:
    trials = [{"id": i, "values": point.tolist()} for i, point in zip(ids, points, strict=True)]
    return {"event": "ask", "restart": is_restart, "trials": trials}


def describe_results(event: str, results: Sequence[TrialResult], is_vector: bool) -> Record:
    def describe_result(result: TrialResult) -> Record:
        fitness = result.fitness if is_vector else result.fitness[0]
        has_constraints = result.constraints.size and not result.has_failed
        return {
            "id": result.id,
            **({"values": result.point.tolist()} if event == "add" else {}),
            "fitness": None if result.has_failed else fitness.tolist(),
            **({"constraints": result.constraints.tolist()} if has_constraints else {}),
        }

    return {"event": event, "trials": [*map(describe_result, results)]}


def load_records(log: TrialLog, space: TrialSpace, table: TrialTable) -> None:
    """Fill an empty table."""
    for number, record in log.read_records():
        try:
            _apply_record(record, space, table)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            reason = f"It has no field {error}." if isinstance(error, KeyError) else error
            raise ValueError(f"Line {number} of {log.path} cannot be used. {reason}") from None


def _apply_record(record: Record, space: TrialSpace, table: TrialTable) -> None:
    event = validation.check_choice("event", record["event"], ("ask", "tell", "add"))
    trials = record["trials"]
    ids = [validation.check_integer("id", trial["id"], 0) for trial in trials]
    if event == "tell":
        points = map(table.get_pending_point, ids)
    elif ids == [*table.list_next_ids(len(ids))]:
        points = (space.read_point(trial["values"]) for trial in trials)
    else:
        raise ValueError(f"Its ids must count up from {len(table.points)}.")
    if event == "ask":
        table.record_ask([*points], bool(record["restart"]))
        return
    for trial_id, point, trial in zip(ids, points, trials, strict=True):
        scores = trial["fitness"], trial.get("constraints")
        table.record_result(table.create_result(trial_id, point, *scores))
