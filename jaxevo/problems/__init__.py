"""Built-in problems. They import nothing from the rest of jaxevo."""

from jaxevo.problems.bbob import BBOB, bbob, bbob_gap, bbob_suite
from jaxevo.problems.classification import Classification, classification
from jaxevo.problems.control import Control
from jaxevo.problems.datasets import Dataset, load_dataset
from jaxevo.problems.gymnax_adapter import gymnax_control
from jaxevo.problems.hypergraph import Hypergraph, from_hyperedges
from jaxevo.problems.hypergraph_files import read_hypergraph
from jaxevo.problems.influence import pick_seeds, seeding_problem
from jaxevo.problems.multi_objective import MultiObjectiveProblem, bbob_biobj, dtlz, zdt
from jaxevo.problems.multimodal import Multimodal, cec2013_niching, compute_peak_ratio, count_peaks
from jaxevo.problems.networks import cnn, init_cnn, init_mlp, mlp
from jaxevo.problems.physics import brax_control, playground_control
from jaxevo.problems.spread import degree_seeds, greedy_seeds, threshold_model
from jaxevo.problems.swing_up import SwingUp, swing_up

__all__ = [
    "BBOB",
    "Classification",
    "Control",
    "Dataset",
    "Hypergraph",
    "MultiObjectiveProblem",
    "Multimodal",
    "SwingUp",
    "bbob",
    "bbob_biobj",
    "bbob_gap",
    "bbob_suite",
    "brax_control",
    "cec2013_niching",
    "classification",
    "cnn",
    "compute_peak_ratio",
    "count_peaks",
    "degree_seeds",
    "dtlz",
    "from_hyperedges",
    "greedy_seeds",
    "gymnax_control",
    "init_cnn",
    "init_mlp",
    "load_dataset",
    "mlp",
    "pick_seeds",
    "playground_control",
    "read_hypergraph",
    "seeding_problem",
    "swing_up",
    "threshold_model",
    "zdt",
]
