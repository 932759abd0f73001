"""Shares of BBOB's 51 targets within 2,000·D evaluations, on instances that nothing was tuned on.

Run `python -m benchmarks.bbob SECTION...`, with the sections that `--help` lists.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxevo
from benchmarks import bbob_ablations
from benchmarks.bbob_peers import FUNCTIONS, HELD_OUT, PEERS, SEEDS, get_budget, run_tuned_peer
from benchmarks.timing import describe_machine
from jaxevo.benchmarking import TARGETS, Problem, Report
from jaxevo.problems import bbob, bbob_gap

GROUPS = {
    "Separable, f1–5": range(1, 6),
    "Moderate, f6–9": range(6, 10),
    "Ill-conditioned, f10–14": range(10, 15),
    "Multimodal, f15–19": range(15, 20),
    "Weak structure, f20–24": range(20, 25),
}
PEERS_AT = {
    10: list(PEERS),
    40: ["IPOP-CMA-ES", "SimpleGA", "GESMR_GA"],
}


def value(x, function, arrays, factor):
    """What a black box would return: the optimum is added, and rounds the small gaps."""
    return factor * (bbob_gap(x, function, arrays) + arrays.optimum)


def suite(dimension, factor=1.0, bounded=True):
    def instance(function, number):
        problem = bbob(int(function), dimension, number)
        where = {"dimension": dimension, "lower": -5.0, "upper": 5.0}
        if not bounded:
            where = {"params": np.random.default_rng([function, number]).uniform(-4, 4, dimension)}
        args = (function, problem.arrays, np.float64(factor))
        return Problem(value, args=args, optimum=factor * problem.optimum, **where)

    return {f"f{f}": [instance(f, i) for i in HELD_OUT[dimension]] for f in np.int32(FUNCTIONS)}


def run(optimizers, dimension=10, factor=1.0, bounded=True, seeds=SEEDS):
    problems = suite(dimension, factor, bounded)
    settings = {"evaluations": get_budget(dimension), "seeds": seeds, "targets": factor * TARGETS}
    return jaxevo.bench(optimizers, problems, **settings)


def show(report):
    """The shares of targets with their rank tests, and the medians for each group of functions."""
    print(report.table(problems=False), end="\n\n")
    print("| Optimizer |", " | ".join(GROUPS), "|\n|" + " --- |" * (len(GROUPS) + 1))
    groups = [
        Report(tuple(runs for runs in report.runs if int(runs.problem[1:]) in group)).summary()
        for group in GROUPS.values()
    ]
    for rows in zip(*groups, strict=True):
        print(f"| {rows[0].optimizer} |", " | ".join(f"{row.median:.2f}" for row in rows), "|")


def peers(dimension, options):
    runs = list(
        run({"adaptive": jaxevo.adaptive(), "published": jaxevo.published()}, dimension).runs
    )
    for name in PEERS_AT[dimension]:
        settings, own = run_tuned_peer(options.cache, name, dimension)
        print(f"{name}: {settings}")
        runs += own
    report = Report(tuple(runs))
    show(report)
    if options.images:
        figure = report.plot_targets()
        figure.axes[0].set_title(f"BBOB, D = {dimension}")
        figure.savefig(options.images / f"bbob-{dimension}.png", dpi=90)


def robustness(_):
    """float32 cannot resolve 10⁻⁴ beside an optimum of 1,000, so it has only the targets above."""
    adaptive = {"adaptive": jaxevo.adaptive()}
    reports = {"plain": run(adaptive), "no bounds": run(adaptive, bounded=False)}
    reports |= {f"scaled by {factor:g}": run(adaptive, factor=factor) for factor in (1e6, 1e-6)}
    with jax.enable_x64(False):
        single = run(adaptive)
    for name, report in (("plain", reports["plain"]), ("float32", single)):
        reports[f"{name}, targets down to 1e-4"] = Report(report.runs, TARGETS[:31])
    print("| Setting | Share of targets | Range of seeds |\n| --- | --- | --- |")
    for name, report in reports.items():
        (row,) = report.summary()
        print(f"| {name} | {row.median:.3f} | {row.low:.3f} to {row.high:.3f} |")


SECTIONS = {
    "peers-10": lambda options: peers(10, options),
    "peers-40": lambda options: peers(40, options),
    "twenty-seeds": lambda _: show(run({"adaptive": jaxevo.adaptive()}, seeds=20)),
    "robustness": robustness,
    "parts": lambda _: show(
        run({"adaptive": jaxevo.adaptive()} | bbob_ablations.create_part_variants(10))
    ),
    "selection-adaptive": lambda _: show(
        run(bbob_ablations.create_selection_variants(jaxevo.adaptive()))
    ),
    "selection-published": lambda _: show(
        run(bbob_ablations.create_selection_variants(jaxevo.published()))
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' results")
    parser.add_argument("--images", type=Path, help="a directory for the plots")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        options.cache = options.cache or Path(scratch)
        options.cache.mkdir(parents=True, exist_ok=True)
        for section in options.sections:
            print(f"\n## {section}\n")
            SECTIONS[section](options)
            print(flush=True)


if __name__ == "__main__":
    main()
