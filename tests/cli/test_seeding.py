import json
from pathlib import Path

import numpy as np
import pytest

from jaxevo import problems, save_weights
from jaxevo.cli.shipped import CONFIG_DIR
from jaxevo.problems.spread import spread


def test_a_search_beats_the_baselines_and_its_network_is_reusable(cli, summary):
    groups = [line.split() for line in (CONFIG_DIR / "groups.txt").read_text().splitlines()[1:]]
    named = [[f"é{node}" for node in group] for group in groups]
    text = "\n".join(map(",".join, named))
    Path("my groups.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    arguments = ("influence", "my groups.txt", "-k", 4, "--edge-fraction", 0.7)
    result = cli(*arguments, "--json", "--set", "generations=20", "--out", "out")

    found = json.loads(result.stdout)
    model = problems.threshold_model(problems.from_hyperedges(named), edge_fraction=0.7)
    assert found == summary("out")
    assert found["success"]
    assert len(set(found["seeds"])) == 4
    assert found["spread"] == spread(model, found["seeds"]) == found["best_fitness"]
    assert found["baselines"] == {
        "degree": problems.degree_seeds(model, 4).spread,
        "greedy": problems.greedy_seeds(model, 4).spread,
    }
    assert found["spread"] >= max(found["baselines"].values())

    again = cli(*arguments, "--network", "out").stdout
    assert ", ".join(f'"{seed}"' for seed in found["seeds"]) in again
    assert f"{found['spread']} (baselines: degree" in again
    assert not Path("runs").exists()

    Path("my groups.txt").write_text(text + "\né1,é2", encoding="utf-8")
    assert "hypergraph has changed" in cli("resume", "out", status=1).stderr


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", ["-k", 1], "there are no hyperedges"),
        ("1 2 0.5", ["-k", 1], "looks like a weighted edge"),
        ("a,b,w\n1,2,9", ["-k", 3, "--set=header=true", "--set=skip_columns=[3]"], "count, 2"),
        ("1 2", ["-k", 3], "from 1 to the node count, 2"),
        ("1 2", ["-k", 0], "from 1 to the node count, 2"),
        ("1 2", ["-k", 1, "--node-fraction", 2], "node_fraction must be"),
        ("1 2", ["-k", 1, "--network", "other"], "other must be one influence network"),
    ],
)
def test_invalid_input_is_named(cli, text, options, message):
    Path("graph.txt").write_text(text)
    save_weights("other", np.ones(2))
    result = cli("influence", "graph.txt", *options, "--json", status=1)
    assert message in result.stderr
    assert not result.stdout
    assert not list(Path().glob("runs/*"))
