"""Tune integer, log-scale and categorical settings of scikit-learn in a pool of processes.

python examples/sklearn_settings.py
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import jaxevo

SPACE = {
    "pca__n_components": jaxevo.integer(2, 40, initial=5),
    "svc__C": jaxevo.real(1e-2, 1e3, log=True, initial=1.0),
    "svc__gamma": jaxevo.real(1e-6, 1.0, log=True, initial=0.1),
    "svc__kernel": jaxevo.choice(["rbf", "sigmoid"]),
}


def compute_accuracy(settings, sample_count):
    x, y = load_digits(return_X_y=True)
    model = make_pipeline(PCA(random_state=0), SVC()).set_params(**settings)
    return cross_val_score(model, x[:sample_count], y[:sample_count], cv=3).mean()


def main(sample_count=1_797, evaluations=120, worker_count=None, optimizer=None):
    # JAX is multithreaded, so a forked worker could deadlock.
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        result = jaxevo.maximize(
            compute_accuracy,
            SPACE,
            optimizer,
            key=0,
            evaluations=evaluations,
            args=(sample_count,),
            map=pool.map,
        )
    print(f"cross-validated accuracy {result.fitness:.2%} with {result.best}")
    return result


if __name__ == "__main__":
    main()
