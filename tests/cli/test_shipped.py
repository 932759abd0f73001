from pathlib import Path

import pytest

from jaxevo.cli.shipped import CONFIG_DIR


def test_every_config_is_listed_and_every_file_can_be_copied_out(cli):
    names = [line.split()[0] for line in cli("configs").stdout.splitlines()]
    assert names == sorted(path.stem for path in CONFIG_DIR.glob("*.toml"))
    for name in names:
        cli("configs", name, "--out", "my configs")
    copied = {path.name: path.read_bytes() for path in Path("my configs").iterdir()}
    assert copied == {path.name: path.read_bytes() for path in CONFIG_DIR.glob("*.*")}


def test_a_copy_replaces_nothing(cli):
    Path("curve_fit.py").write_text("mine")
    assert "curve_fit.py already exists" in cli("configs", "function", status=1).stderr
    assert Path("curve_fit.py").read_text() == "mine"
    assert not Path("function.toml").exists()


@pytest.mark.parametrize("command", ["configs", "run"])
def test_a_mistyped_name_gets_the_nearest(cli, command):
    assert "Did you mean fashion-mnist?" in cli(command, "fashion_mnist", status=1).stderr
