"""The code in the README, in docs/ and in docstrings runs, and their links and names exist.

Compilation takes most of the time. So several blocks and docstring examples use the same objective,
shapes and optimizer, and share a compiled program.
"""

import doctest
import importlib
import inspect
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxevo.cli import app
from jaxevo.cli.bench_schema import BenchConfig
from jaxevo.cli.config import read_config
from jaxevo.cli.schema import RunConfig

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxevo/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]

# A command with one of these arguments needs the reader's own file or gymnax, so it is only parsed.
EXTERNAL_ARGUMENTS = {
    "big.toml",
    "data=mine.npz",
    "fashion-mnist",
    "flights.csv",
    "gymnax",
    "memberships.csv",
    "other.json",
}
# Appended to each command. `published` compiles several times faster than `adaptive`.
SMALL_OPTIMIZER = "--set name=published --set population_size=16"
SMALL_BUDGETS = {
    "run": f"--evaluations 80 {SMALL_OPTIMIZER}",
    "resume": "--evaluations 160",
    "influence": f"--set evaluations=80 {SMALL_OPTIMIZER}",
    "bench": "--set evaluations=200 --set optimizers.adaptive= --set optimizers.published=",
    "configs": "",
}

# For each object, the attributes, fields or parameters that the pages name without a prefix.
DOCUMENTED_NAMES = {
    "jaxevo": """Operator Optimizer Result State adaptive as_optax bench estimate_memory genetic
        load load_weights low_rank maximize minimize operators problems published save
        save_weights PerPair find_materialized_leaves mirrored""",
    "jaxevo:minimize": """args batched batches callback checkpoint_dir checkpoint_every evaluations
        every generations has_aux key map patience progress seconds state target validate""",
    "jaxevo:genetic": """budget chunk_size crossing_share crossover dtype encoding lower mask
        maximize mesh mutation population_size rescore scale selection upper""",
    "jaxevo:published": "distance p_crossover p_mutation reset",
    "jaxevo:adaptive": "guide",
    "jaxevo:low_rank": "fold_every rank",
    "jaxevo:bench": "evaluations out seeds targets",
    "jaxevo:Optimizer": "ask best in_axes init init_population population step tell",
    "jaxevo:State": "generation",
    "jaxevo:Result": """best evaluations fitness generations history seconds state stop_reason
        success validation""",
    "jaxevo:Operator": "apply config init move update",
    "jaxevo.operators": """Context Edits Outcome Survivors best_distance breed compare
        covariance_mutation crossing_count draw_quotas gaussian_mutation guided_mutation
        improvement_rate keep_offspring nearest_distance pairwise_distance reset_mutation
        scouting_mutation split_and_pair survive switch_mutation tournaments
        tri_criterion_selection truncation uniform_crossover weighted_fitness""",
    "jaxevo.operators:Context": "fitness lower mate mutants progress rescore scale upper",
    "jaxevo.operators:Outcome": "centre children context fitness improvement parents radius step",
    "jaxevo.operators:Edits": "genes members values",
    "jaxevo.benchmarking:Problem": """args dimension evaluations instance lower maximize objective
        optimum params upper validate""",
    "jaxevo.benchmarking:Report": "rows runs save shares summary table",
    "jaxevo.problems": """bbob bbob_gap bbob_suite classification cnn gymnax_control init_cnn
        init_mlp load_dataset mlp swing_up""",
    "jaxevo.problems:load_dataset": "arrays channel_axis held_out max_bytes",
    "jaxevo.problems:read_hypergraph": "edge_column header separator skip_columns",
}

pytestmark = pytest.mark.usefixtures("lenient")


def find_blocks(page, language):
    """The code blocks in a language, padded with newlines so that errors name the page's line."""
    text = PAGES[page]
    matches = list(re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
    assert len(matches) == text.count(f"```{language}\n"), "a block is indented or not closed"
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def find_commands(page):
    """The arguments of each `jaxevo` command in the page's shell blocks."""
    lines = re.split(r"\n|&&?", "\n".join(find_blocks(page, "sh")))
    commands = (shlex.split(line, comments=True) for line in lines)
    return [words[words.index("jaxevo") + 1 :] for words in commands if "jaxevo" in words]


def parametrize_pages(predicate=lambda page: True):
    return pytest.mark.parametrize("page", [*filter(predicate, PAGES)], ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The tests of `bench` and of the command line render the plots.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())


@parametrize_pages(lambda page: find_commands(page) or find_blocks(page, "python"))
def test_commands_and_python_blocks_run_in_order(page, monkeypatch):
    # It would enable the user's compilation cache for the rest of this process.
    monkeypatch.setattr("jaxevo.cli.devices.init_backend", lambda *_: None)
    for arguments in find_commands(page):
        options = "--help" if EXTERNAL_ARGUMENTS & {*arguments} else SMALL_BUDGETS[arguments[0]]
        result = CliRunner().invoke(app, [*arguments, *options.split()], catch_exceptions=False)
        assert result.exit_code == 0, f"jaxevo {shlex.join(arguments)}\n{result.output}"
    namespace = {"__name__": "__main__"}
    for block in find_blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstring_examples_run(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted
    assert not results.failed


@parametrize_pages(lambda page: find_blocks(page, "toml"))
def test_toml_blocks_are_valid(page):
    for block in find_blocks(page, "toml"):
        tables, path = tomllib.loads(block), Path("config.toml")
        path.write_text(block, encoding="utf-8")
        if tables.keys() & {"problem", "problems"}:
            read_config(RunConfig if "problem" in tables else BenchConfig, path)


def find_anchors(text):
    """The fragments that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_link_targets_exist():
    missing = []
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in find_anchors(PAGES[target])):
                missing.append((page.name, name, anchor))
    assert missing == []


def test_qualified_names_exist():
    pattern = (
        r"(?<![\w.\[/])(?:jaxevo\.)?((?<=jaxevo\.)\w+|problems\.\w+|operators\.\w+)((?:\.\w+)*)"
    )
    names = {"".join(parts) for text in PAGES.values() for parts in re.findall(pattern, text)}
    assert {"minimize", "operators.breed", "problems.influence"} <= names
    for name in names:
        if not name.endswith(".md"):
            pkgutil.resolve_name(f"jaxevo.{name}")


def test_unqualified_names_exist_and_are_documented():
    words = set(re.findall(r"\w+", "\n".join(PAGES.values())))
    for owner_name, names in DOCUMENTED_NAMES.items():
        owner = pkgutil.resolve_name(owner_name)
        parameters = inspect.signature(owner).parameters if callable(owner) else ()
        assert set(names.split()) - {*dir(owner), *parameters} == set(), owner_name
        assert set(names.split()) - words == set(), owner_name
