import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxevo.benchmarking import Report, Runs
from jaxevo.benchmarking.statistics import correct_holm, estimate_median


def create_runs(optimizer, finals, problem="p", optimum=0.0, maximize=False, counts=(10, 100)):
    """One instance, on which each seed starts at 50 and ends at its own final score."""
    fitness = np.stack([np.full_like(finals, 50), finals], -1)[None]
    optimum = None if optimum is None else np.array([optimum])
    seeds = tuple(range(len(finals)))
    return Runs(optimizer, problem, seeds, np.array(counts), fitness, optimum, maximize, 1.0)


def test_shares_count_the_targets_reached_on_problems_with_different_budgets():
    short = create_runs("a", np.array([1.0, 0.5]), "short")
    long = create_runs("a", np.array([0.0, np.nan]), "long", counts=(20, 1000))
    unknown = create_runs("a", np.array([0.0, 0.0]), "unknown", optimum=None)
    report = Report((short, long, unknown), np.array([100, 10, 1, 0.1]))
    evaluations, shares = report.shares("a")
    assert evaluations.tolist() == [10, 20, 100, 1000]
    np.testing.assert_allclose(8 * shares, [[1, 2, 4, 7], [1, 2, 4, 3]])


def test_no_target_is_claimed_that_the_dtype_cannot_resolve():
    gaps = create_runs("a", np.array([1000.0], np.float32), optimum=1000.0).gaps
    assert gaps[0, 0, -1] == pytest.approx(2.0**-14)


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        ({}, ["better", "unclear", "worse"]),
        ({"optimum": None, "maximize": True}, ["worse", "unclear", "worse"]),
        ({"optimum": 100.0, "maximize": True}, ["worse", "unclear", "worse"]),
    ],
)
def test_the_rank_test_follows_the_direction_and_ranks_failures_last(settings, verdicts):
    scores = np.arange(10.0, 16)
    finals = {"first": scores, "low": scores - 9, "same": scores, "failed": scores * np.nan}
    report = Report(tuple(create_runs(name, each, **settings) for name, each in finals.items()))
    for line, verdict in zip(report.table().splitlines()[-3:], verdicts, strict=True):
        assert verdict in line
    assert report.summary("p")[1].p == pytest.approx(3 * 2 / 924)  # exact, and corrected for three


def test_runs_that_all_reach_the_last_target_tie():
    report = Report((create_runs("a", np.full(6, 1e-9)), create_runs("b", np.full(6, 1e-12))))
    assert report.summary("p")[1].p == report.summary()[1].p == 1


def test_intervals_and_corrections_match_the_tables():
    assert estimate_median(np.arange(1.0, 6)) == (3, 1, 5)
    assert estimate_median(np.arange(1.0, 21)) == (10.5, 6, 15)
    assert correct_holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_names_stay_text_in_every_file(tmp_path):
    names = ["=1+1", "_mine", r"$\nonsense$", 'é, "a"|\nb']
    report = Report(tuple(create_runs(name, np.array([1.0, np.inf]), "@p$^$") for name in names))
    paths = report.save(tmp_path)
    assert {path.name for path in paths} | {"study"} == {path.name for path in tmp_path.iterdir()}
    assert (tmp_path / "targets.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(tmp_path / "convergence.svg").getroot().tag.endswith("svg")
    assert Report.load(tmp_path).table() == report.table()

    rows = list(csv.DictReader(io.StringIO(paths[0].read_text("utf-8"))))
    assert len(rows) == 4 * 2 * 2
    assert [row["optimizer"] for row in rows[::4]] == ["'=1+1", *names[1:]]
    assert list(rows[1].values())[1:-1] == ["'@p$^$", "0", "0", "100", "1.0", "1.0"]
    assert float(rows[1]["targets"]) == pytest.approx(11 / 51)

    lines = report.table(problems=False).splitlines()
    assert {line.replace("\\|", "").count("|") for line in lines} == {9}
    assert [text.get_text() for text in report.plot_targets().legends[0].get_texts()] == [
        name.replace("\n", " ") for name in names
    ]


def test_latex_escapes_every_special_character_and_splits_a_long_table():
    name = r'[a] 5% & b_c #$ {d} \e ~^ <|> "--*'
    lines = Report((create_runs(name, np.ones(2)),)).table(False, "latex").splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{tabular}{llllllll}", r"\end{tabular}")
    assert lines[4].split(" & ")[0] == (
        r"{[}a{]} 5\% \& b\_c \#\$ \{d\} \textbackslash{}e \textasciitilde{}\textasciicircum{} "
        r"\textless{}\textbar{}\textgreater{} \texttt{\char34}-{}-{*}"
    )
    assert r"95\% interval" in lines[2]
    many = Report(tuple(create_runs("a", np.ones(2), f"p{index}") for index in range(50)))
    assert many.table(style="latex").endswith(r"\end{longtable}")


def test_select_reorders_and_names_what_is_unknown():
    report = Report(tuple(create_runs(a, np.ones(2), p) for a in "ab" for p in "pq"))
    assert [x[:2] for x in report.select(["b", "a"], ["q"]).runs] == [("b", "q"), ("a", "q")]
    with pytest.raises(ValueError, match=r"some of \['a', 'b'\]"):
        report.select(["c"])


def test_with_one_seed_the_instances_are_the_sample():
    def create_instances(name, finals):
        runs = create_runs(name, finals)
        return runs._replace(seeds=(0,), fitness=runs.fitness.swapaxes(0, 1), optimum=0 * finals)

    finals = 10.0 ** -np.arange(6)
    report = Report((create_instances("a", 1e5 * finals), create_instances("b", finals / 10)))
    assert report.summary()[1].p < 0.01


def test_a_problem_that_the_first_optimizer_lacks_has_no_rank_test():
    runs = [create_runs(a, np.ones(2), p) for a, p in ("ap", "bp", "cp", "bq", "cq")]
    assert [row.p for row in Report(tuple(runs)).summary("q")] == [None, None]
