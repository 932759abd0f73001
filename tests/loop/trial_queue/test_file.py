"""A `TrialQueue` with a directory, across restarts and crashes."""

import numpy as np
import pytest

import jaxevo
from jaxevo.loop.trial_queue.table import TrialTable
from tests.loop.trial_queue.common import BOX, SPACE, START, create_queue, describe_trials, run_jobs

# As the first release with a queue wrote it. It must open in every later one.
FORMAT_1 = """\
{"format": 1, "leaves": [["bias", "binary(())"], ["depth", "integer(1, 12, shape=())"], ["rate",\
 "real(1e-05, 1.0, shape=(), log=True)"], ["rule", "choice(['sgd', 'adam', None], shape=())"]], \
"constants_checksum": 2025534951, "directions": ["min"], "constraints": 0}
{"event": "add", "trials": [{"id": 0, "values": [1.0, 3.0, 0.01, 2.0], "fitness": 2.5}]}
{"event": "ask", "restart": true, "trials": [{"id": 1, "values": [0.0, 6.0, 0.5, 0.0]}, \
{"id": 2, "values": [1.0, 12.0, 1e-05, 1.0]}]}
{"event": "tell", "trials": [{"id": 1, "fitness": null}]}
"""


def continue_jobs(queue, objective, pending):
    for trial in pending[1:]:
        queue.tell(trial.id, objective(trial.params))
    return describe_trials(run_jobs(queue, objective, 30, 4).trials)


@pytest.mark.parametrize("kind", ["surrogate", "typed"])
def test_a_reopened_queue_equals_an_uninterrupted_one(kind, tmp_path):
    (saved, objective), (expected, _) = create_queue(kind, directory=tmp_path), create_queue(kind)
    for queue in (saved, expected):
        queue.add([create_queue(kind)[0].ask(2)[1].params], [3.0])
        run_jobs(queue, lambda x: objective(x) if objective(x) % 1 < 0.9 else None, 50, 5).ask(6)
    reopened, _ = create_queue(kind, directory=tmp_path)
    assert [trial.id for trial in reopened.pending] == [*range(51, 57)]
    assert continue_jobs(reopened, objective, reopened.pending) == continue_jobs(
        expected, objective, expected.pending
    )


def test_another_key_starts_a_search_from_all_trials_and_resumes_it(tmp_path):
    old, objective = create_queue(directory=tmp_path / "a")
    run_jobs(old, objective, 30, 4).ask(3)
    new, _ = create_queue(directory=tmp_path / "a", key=1)
    assert describe_trials(new.trials) == describe_trials(old.trials)
    run_jobs(new, objective, 20, 4)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/trials.jsonl").write_bytes((tmp_path / "a/trials.jsonl").read_bytes())
    copy, _ = create_queue(directory=tmp_path / "b", key=1)
    assert continue_jobs(copy, objective, copy.pending) == continue_jobs(
        new, objective, new.pending
    )
    assert (tmp_path / "b/trials.jsonl").read_text().count('"restart": true') == 2


@pytest.mark.parametrize(
    "convert",
    [str, str.rstrip, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")],
)
def test_format_1_opens_and_continues(convert, tmp_path):
    (tmp_path / "trials.jsonl").write_bytes(convert(FORMAT_1).encode())
    queue, objective = create_queue("typed", directory=tmp_path)
    expected = {"bias": True, "depth": 3, "name": "run", "rate": 0.01, "rule": None}
    assert (queue.best.params, queue.best.fitness) == (expected, 2.5)
    assert np.isnan(queue.trials[1].fitness)
    assert [x.params for x in queue.pending] == [
        expected | {"depth": 12, "rate": 1e-5, "rule": "adam"}
    ]
    trials = run_jobs(queue, objective, 3).trials
    assert describe_trials(create_queue("typed", directory=tmp_path)[0].trials) == describe_trials(
        trials
    )


def test_stores_vectors_and_constraints(tmp_path):
    def open_queue():
        optimizer = jaxevo.pareto(["min", "max"], 8, archive_size=8, **BOX)
        return jaxevo.TrialQueue(START, optimizer, constraints=2, directory=tmp_path)

    queue = open_queue()
    queue.add([START] * 3, [(1, 2), None, (0, 3)], constraints=[(-np.inf, 0), None, (0, 1)])
    assert describe_trials(open_queue().trials) == describe_trials(queue.trials)
    assert [trial.id for trial in open_queue().solutions] == [0]


@pytest.mark.parametrize("length", [1, 40, -2])
def test_a_write_that_a_crash_ended_is_dropped(length, tmp_path):
    queue, _ = create_queue(directory=tmp_path)
    path, (first, _) = tmp_path / "trials.jsonl", queue.ask(2)
    complete = path.read_bytes()
    queue.ask(5)
    path.write_bytes(complete + path.read_bytes()[len(complete) :][:length])
    create_queue(directory=tmp_path)[0].tell(first, 1.5)
    assert [x.fitness for x in create_queue(directory=tmp_path)[0].trials] == [1.5, None]


def test_a_failed_write_changes_nothing(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    queue, _ = create_queue(directory=tmp_path)
    (trial,) = queue.ask()
    with monkeypatch.context() as patch:
        patch.setattr("jaxevo.storage.trial_log.sync_descriptor", raise_disk_full)
        for call in (lambda: queue.tell(trial, 1.0), lambda: queue.ask(3)):
            with pytest.raises(OSError, match="No space"):
                call()
    for each in (queue, create_queue(directory=tmp_path)[0]):
        assert [x.fitness for x in each.trials] == [None]
    queue.tell(trial, 2.0)
    assert describe_trials(queue.ask(2)) == describe_trials(create_queue()[0].ask(3)[1:])
    assert create_queue(directory=tmp_path)[0].best.fitness == 2.0


def test_an_interrupt_after_a_write_leaves_the_file_valid(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    queue, _ = create_queue(directory=tmp_path)
    (trial,) = queue.ask()
    with monkeypatch.context() as patch:
        patch.setattr(TrialTable, "record_result", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            queue.tell(trial, 1.0)
    with pytest.raises(RuntimeError, match="Create the queue again"):
        queue.tell(trial, 1.0)
    assert create_queue(directory=tmp_path)[0].best.fitness == 1.0


def test_a_second_writer_is_refused(tmp_path):
    (first, _), (second, _) = (create_queue(directory=tmp_path) for _ in range(2))
    first.ask()
    with pytest.raises(RuntimeError, match="has changed since this queue read it"):
        second.ask()
    first.tell(0, 1.0)
    assert len(create_queue(directory=tmp_path)[0].trials) == 1


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (SPACE | {"rule": jaxevo.choice(["adam", "sgd", None])}, {}, "the leaf 'rule' was choice"),
        (SPACE | {"name": "other"}, {}, "constants_checksum was"),
        (SPACE, {"maximize": True}, r"directions was \['min'\]"),
    ],
)
def test_refuses_the_trials_of_another_problem(params, options, message, tmp_path):
    (tmp_path / "trials.jsonl").write_text(FORMAT_1)
    with pytest.raises(ValueError, match=message):
        jaxevo.TrialQueue(params, jaxevo.published(4), directory=tmp_path, **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade jaxevo"),
        ('{"format"', 'notes {"format"', "has no header"),
        ("2.5}]}", "2.5", "Line 2 .* is not a JSON object"),
        ('"fitness": 2.5', '"score": 2.5', "Line 2 .* has no field 'fitness'"),
        ("12.0", "11.5", "Line 3 .* depth has the value 11.5"),
        ('"id": 2', '"id": 3', "Line 3 .* count up from 1"),
        ('"id": 1, "fitness"', '"id": 0, "fitness"', "Line 4 .* already has a result"),
    ],
)
def test_a_damaged_file_is_refused_and_kept(old, new, message, tmp_path):
    path, text = tmp_path / "trials.jsonl", FORMAT_1.replace(old, new)
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        create_queue("typed", directory=tmp_path)
    assert path.read_text() == text
