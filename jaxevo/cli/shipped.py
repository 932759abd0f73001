"""The configs that come with jaxevo."""

import os
import re
from importlib import metadata
from pathlib import Path

from jaxevo.cli.errors import suggest_name

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has them inside the package, and a checkout beside it.
CONFIG_DIR = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


def get_versions() -> dict[str, str]:
    """Of the packages that decide a run's result. A checkout that is not installed has none."""
    found = (metadata.distributions(name=name) for name in ("jaxevo", "jax"))
    return {each.name: each.version for matches in found for each in matches}


def _list_paths() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in CONFIG_DIR.glob("*.toml")))


def _get_shipped_path(name: str) -> Path:
    paths, stem = _list_paths(), name.removesuffix(".toml")
    if stem not in paths:
        raise FileNotFoundError(f"{name} is not a shipped config. {suggest_name(stem, paths)}")
    return paths[stem]


def find_config(name: str) -> Path:
    """A file, or else the shipped config of that name."""
    path = Path(os.path.expanduser(name))
    if path.exists() and not path.is_dir():
        return path
    if name in _list_paths():
        return _get_shipped_path(name)
    if path.is_dir():
        raise IsADirectoryError(
            f"{name} is a directory. Name a TOML file, or resume a run with `jaxevo resume`."
        )
    hint = suggest_name(path.stem, _list_paths())
    raise FileNotFoundError(f"There is no file {name}, nor a shipped config of that name. {hint}")


def format_listing() -> str:
    """Each config's name, and the comment on its first line."""
    titles = {name: path.read_text("utf-8").splitlines()[0] for name, path in _list_paths().items()}
    width = max(map(len, titles))
    return "\n".join(f"{name:{width}}  {title.lstrip('# ')}" for name, title in titles.items())


def copy_config(name: str, directory: Path) -> list[Path]:
    """Copy a config and the shipped files that it names. No file is replaced."""
    config = _get_shipped_path(name)
    named = dict.fromkeys(re.findall(r'"([\w-]+\.\w+)[:"]', config.read_text("utf-8")))
    sources = [config, *(CONFIG_DIR / file for file in named if (CONFIG_DIR / file).is_file())]
    copies = {directory / source.name: source.read_bytes() for source in sources}
    for target, content in copies.items():
        if target.exists() and target.read_bytes() != content:
            raise FileExistsError(f"{target} already exists. Choose another directory with --out.")
    directory.mkdir(parents=True, exist_ok=True)
    for target, content in copies.items():
        target.write_bytes(content)
    return list(copies)
