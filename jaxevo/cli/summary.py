"""A run's result: the content of summary.json, and its text form."""

import json
import math
from collections.abc import Iterator
from typing import Any

import jaxevo
from jaxevo.cli.schema import RunConfig
from jaxevo.cli.shipped import get_versions

type RunSummary = dict[str, Any]

_SCORE_LABELS = {
    "best_fitness": "Best fitness",
    "validation": "Validation",
    "test_return": "Test return",
}
_INDICATOR_LABELS = {"hypervolume": "Hypervolume", "igd_plus": "IGD+", "peak_ratio": "Peak ratio"}


def summarize(result: jaxevo.Result, config: RunConfig, device: str) -> RunSummary:
    """Return the fields that every run's summary has."""
    # A problem's own target is only an upper bound, so missing it is not a failure.
    has_target = config.run.target is not None
    has_result = math.isfinite(result.fitness) and result.stop_reason != "failed"
    feasibility = {}
    if result.violation is not None:
        has_result &= result.violation == 0
        violation = get_finite_score(result.violation)
        feasibility = {"feasible": violation == 0, "violation": violation}
    return {
        "best_fitness": get_finite_score(result.fitness),
        "validation": get_finite_score(result.validation),
        **feasibility,
        "generations": int(result.generations),
        "evaluations": int(result.evaluations),
        "seconds": float(result.seconds),
        "stop_reason": str(result.stop_reason),
        "success": bool(result.success) if has_target else has_result,
        "population_size": len(result.state.fitness),
        "device": device,
        "seed": config.seed,
        "versions": get_versions(),
    }


def format_summary(summary: RunSummary) -> str:
    rows = list(_format_rows(summary))
    width = max(len(label) for label, _ in rows)
    return "".join(f"{label:{width}}  {text}\n" for label, text in rows)


def get_finite_score(score: Any) -> float | None:
    """JSON has no infinity or NaN, so such a score is None."""
    return float(score) if score is not None and math.isfinite(score) else None


def _format_rows(summary: RunSummary) -> Iterator[tuple[str, str]]:
    if "generations" in summary:
        template = "{generations:,} generations, {evaluations:,} evaluations, {seconds:.1f} s"
        yield "Search", f"{template.format_map(summary)}; stopped by: {summary['stop_reason']}"
    if "spread" in summary:
        yield "Nodes", f"{summary['nodes']:,}, in {summary['hyperedges']:,} hyperedges"
        yield "Seeds", json.dumps(summary["seeds"], ensure_ascii=False)[1:-1]
        baselines = ", ".join(f"{name} {spread:,}" for name, spread in summary["baselines"].items())
        yield "Spread", f"{summary['spread']:,} (baselines: {baselines})"
        return
    labels = _SCORE_LABELS
    if "solution_count" in summary:
        yield "Solutions", f"{summary['solution_count']:,}"
        for each in summary["objectives"] if summary["solution_count"] else ():
            yield each["name"], "{best:.6g} (best) to {worst:.6g}".format_map(each)
        labels = _INDICATOR_LABELS
    for key, label in labels.items():
        if summary.get(key) is not None:
            yield label, f"{summary[key]:.6g}"
    if "feasible" in summary:
        yield "Feasible", "yes" if summary["feasible"] else "no"
    if summary.get("violation"):
        yield "Violation", f"{summary['violation']:.6g}"
    if "balanced" in summary:
        yield "Balanced", "{balanced:.1%} of {unseen_starts} unseen starts".format_map(summary)
    if "test_accuracy" in summary:
        yield "Test accuracy", "{test_accuracy:.2%} of {test_examples:,}".format_map(summary)
