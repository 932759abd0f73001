"""NIST's Statistical Reference Datasets for nonlinear regression, read from their .dat files."""

import dataclasses
import re
from pathlib import Path

import numpy as np


def compute_rational_cubic(xp, b, x):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (
        1 + b[4] * x + b[5] * x**2 + b[6] * x**3
    )


def compute_two_peaks(xp, b, x):
    peaks = (b[i] * xp.exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * xp.exp(-b[1] * x) + sum(peaks)


MODELS = {  # each takes numpy or jax.numpy, the parameters and the predictor
    "Bennett5": lambda xp, b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "Chwirut1": lambda xp, b, x: xp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda xp, b, x: b[0] * x ** b[1],
    "Eckerle4": lambda xp, b, x: b[0] / b[1] * xp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": compute_two_peaks,
    "Hahn1": compute_rational_cubic,
    "Lanczos1": lambda xp, b, x: sum(b[i] * xp.exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda xp, b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda xp, b, x: b[0] * xp.exp(b[1] / (x + b[2])),
    "Misra1a": lambda xp, b, x: b[0] * (1 - xp.exp(-b[1] * x)),
    "Misra1c": lambda xp, b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Rat42": lambda xp, b, x: b[0] / (1 + xp.exp(b[1] - b[2] * x)),
    "Roszman1": lambda xp, b, x: b[0] - b[1] * x - xp.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": compute_rational_cubic,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Regression:
    name: str
    starts: np.ndarray  # (2, parameters)
    certified_params: np.ndarray
    certified_rss: float  # the residual sum of squares
    x: np.ndarray
    y: np.ndarray

    def compute_rss(self, xp, params):
        return xp.sum((MODELS[self.name](xp, params, self.x) - self.y) ** 2)


def read_regression(path: Path) -> Regression:
    text = path.read_text()
    rows = re.findall(r"^\s*b\d+\s*=(.+)$", text, re.MULTILINE)
    params = np.array([row.split() for row in rows], float)
    (rss,) = re.findall(r"^Residual Sum of Squares:(.+)$", text, re.MULTILINE)
    y, x = np.loadtxt(text.rpartition("\nData:")[2].splitlines()[1:], unpack=True)
    return Regression(path.stem, params[:, :2].T, params[:, 2], float(rss), x, y)
