"""Compare optimizers on problems over seeds, with the runs vmapped inside compiled programs."""

from jaxevo.benchmarking.benchmark import bench
from jaxevo.benchmarking.evosax_adapter import EvosaxOptimizer
from jaxevo.benchmarking.host_optimizers import AskTell, HostOptimizer, RunSetup, pycma
from jaxevo.benchmarking.indicators import compute_hypervolume, compute_igd_plus
from jaxevo.benchmarking.problem import Problem
from jaxevo.benchmarking.report import Report
from jaxevo.benchmarking.runs import INDICATOR_TARGETS, TARGETS, Runs, checkpoints
from jaxevo.benchmarking.set_measures import Hypervolume, IgdPlus, Indicator, PeakRatio

__all__ = [
    "INDICATOR_TARGETS",
    "TARGETS",
    "AskTell",
    "EvosaxOptimizer",
    "HostOptimizer",
    "Hypervolume",
    "IgdPlus",
    "Indicator",
    "PeakRatio",
    "Problem",
    "Report",
    "RunSetup",
    "Runs",
    "bench",
    "checkpoints",
    "compute_hypervolume",
    "compute_igd_plus",
    "pycma",
]
