"""A package imports only the layers before it, deferred imports included."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["common"],
    ["kernels"],
    ["core"],
    ["encodings", "distributions"],
    ["operators"],
    ["strategies", "evaluation"],
    ["optimizers"],
    ["storage"],
    ["loop"],
    ["benchmarking"],
]
ALLOWED = {
    package: {package}.union(*LAYERS[:index])
    for index, layer in enumerate(LAYERS)
    for package in layer
}
ALLOWED["problems"] = {"problems", "common"}
ALLOWED["cli"] = {"cli", "", *ALLOWED}  # It alone uses the top-level names.


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, package, *_ in (f"{name}.".split(".") for name in names):
            if top == "jaxevo":
                yield package if package in ALLOWED else ""


def test_every_module_is_in_a_layer_that_the_tests_mirror():
    paths = (path.relative_to(ROOT / "jaxevo") for path in ROOT.glob("jaxevo/**/*.py"))
    assert {path.parts[0] for path in paths} == {*ALLOWED, "__init__.py", "__main__.py"}
    assert [package for package in ALLOWED if not (ROOT / "tests" / package).is_dir()] == []


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_point_to_earlier_layers(package):
    violations = {
        (path.name, imported)
        for path in (ROOT / "jaxevo" / package).rglob("*.py")
        for imported in find_imported_packages(path)
        if imported not in ALLOWED[package]
    }
    assert violations == set()


def test_the_run_command_does_not_import_the_slow_parts_of_scipy():
    code = "import sys, jaxevo.cli.runs; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "jaxevo.problems.hypergraph" in modules
    assert not {"scipy.sparse", "scipy.stats"} & set(modules)
