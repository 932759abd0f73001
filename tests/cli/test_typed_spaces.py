"""A config whose params hold typed leaves."""

from pathlib import Path

import jaxevo

CODE = """
import jaxevo
space = {"pick": jaxevo.choice([min, max]), "n": jaxevo.integer(0, 99), "s": jaxevo.choice([*"ab"])}
def cost(x):
    return x["pick"](0, -100) + x["n"] + (x["s"] == "a")
"""
CONFIG = """
version = 1
[problem]
kind = "function"
objective = "space.py:cost"
params = "space.py:space"
traced = false
[run]
generations = 30
"""


def test_run_stores_its_best_values_and_starts_another_from_them(cli):
    Path("space.py").write_text(CODE)
    Path("typed.toml").write_text(CONFIG)
    cli("run", "typed.toml", "--out", "first")
    assert jaxevo.load_weights("first") == {"pick": 0, "n": 0, "s": "b"}
    cli("run", "typed.toml", "--out", "next", "--set", "weights=first", "--set", "generations=1")
    assert jaxevo.load_weights("next") == {"pick": 0, "n": 0, "s": "b"}
