import numpy as np

from jaxevo.loop import progress
from tests.loop.common import get_snapshot, run_fixed, validate_distance


def test_a_function_gets_final_rows_and_changes_nothing():
    seen, options = [], {"generations": 25, "validate": validate_distance}

    def copy_history(update):
        seen.append({name: column.copy() for name, column in update.history.items()})

    result = run_fixed(progress=copy_history, **options)
    assert get_snapshot(result) == get_snapshot(run_fixed(**options))
    assert len(seen) > 3
    np.testing.assert_equal(seen[-1], result.history)
    for history in seen:
        for name, column in history.items():
            np.testing.assert_array_equal(column, result.history[name][: len(column)])


def test_lines_come_at_growing_intervals_without_a_terminal(capsys, monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.open_progress_display(True) as show_progress:
        for index in range(1, 601):
            show_progress(progress.Progress({"generation": [1]}, index / 600, f"row {index}"))
    lines = capsys.readouterr().err.splitlines()
    intervals = np.diff([int(line.split()[0]) for line in lines])
    assert (lines[0].split()[-1], lines[-1]) == ("1", "   600 s  100%  row 600")
    assert (intervals[0], intervals.max()) == (5, 60)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    run_fixed(generations=20)
    output = capsys.readouterr().err
    assert "━" in output
    assert "generation 20" in output
