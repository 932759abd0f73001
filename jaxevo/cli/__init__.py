"""The command line. A command imports its own modules, so that `--help` does not wait for JAX."""

import functools
import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxevo.cli.errors import report_errors

app = typer.Typer(
    help="A genetic optimizer in JAX. Start with `jaxevo run`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _parse_path(value: str | Path) -> Path:
    """A shell does not expand the tilde in --out=~/name, or inside quotes."""
    path = Path(os.path.expanduser(value))
    return path.absolute() if str(path).startswith("~") else path


_path_option = functools.partial(typer.Option, parser=_parse_path, metavar="DIR")
_path_argument = functools.partial(typer.Argument, parser=_parse_path, metavar="DIR")

Config = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A TOML file, or a name from `jaxevo configs`.")
]
Out = Annotated[
    Path | None, _path_option(help="A new or empty directory. By default, a new one in runs/.")
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Replaces the config's seed.")]
Generations = Annotated[
    int | None, typer.Option(metavar="N", help="Stop after this many generations in all.")
]
Evaluations = Annotated[int | None, typer.Option(metavar="N", help="Or this many evaluations.")]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Call a Python objective in N processes.")
]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Fail a call of it that takes longer.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replaces a key of the config. Repeatable."),
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="With several processes: process 0.")
]
Processes = Annotated[int | None, typer.Option(metavar="N", help="How many processes there are.")]
ProcessId = Annotated[int | None, typer.Option(metavar="I", help="Which this one is, from 0.")]


def main() -> None:
    """Run the command in `sys.argv`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's names may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="jaxevo")


def _merge_options(settings: list[str] | None, **options: object) -> list[str]:
    """An option such as --seed is short for a --set."""
    given = [f"{key}={value}" for key, value in options.items() if value is not None]
    return [*(settings or []), *given]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from jaxevo.cli.shipped import get_versions

        print(", ".join(f"{name} {number}" for name, number in get_versions().items()))
        raise typer.Exit


@app.callback()
def _parse_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
@report_errors
def run(
    config: Config = "swing-up",
    out: Out = None,
    seed: Seed = None,
    generations: Generations = None,
    evaluations: Evaluations = None,
    workers: Workers = None,
    timeout: Timeout = None,
    settings: Settings = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> int:
    """Run a search, by default the cart-pole swing-up."""
    from jaxevo.cli.config import read_config
    from jaxevo.cli.schema import RunConfig
    from jaxevo.cli.shipped import find_config

    path = find_config(config)
    settings = _merge_options(settings, seed=seed, generations=generations, evaluations=evaluations)
    settings = _merge_options(settings, workers=workers, timeout=timeout)
    experiment = read_config(RunConfig, path, settings)

    from jaxevo.cli import devices, runs

    devices.init_backend(coordinator, processes, process_id)
    return runs.print_result(runs.start_run(experiment, path.stem, out))


@app.command()
@report_errors
def resume(
    directory: Annotated[Path, _path_argument(help="The directory of an earlier run.")],
    generations: Generations = None,
    evaluations: Evaluations = None,
    workers: Workers = None,
    timeout: Timeout = None,
    settings: Settings = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> int:
    """Finish or extend a run from its last checkpoint."""
    from jaxevo.cli import devices, runs

    devices.init_backend(coordinator, processes, process_id)
    settings = _merge_options(settings, generations=generations, evaluations=evaluations)
    settings = _merge_options(settings, workers=workers, timeout=timeout)
    return runs.print_result(runs.resume_run(directory, settings))


@app.command()
@report_errors
def influence(
    file: Annotated[
        Path, _path_argument(metavar="FILE", help="JSON, or text with a hyperedge on each line.")
    ],
    k: Annotated[int, typer.Option("-k", metavar="K", help="How many seeds to pick.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    network: Annotated[
        Path | None,
        _path_option(metavar="PATH", help="Do not search: use a run's directory or weights."),
    ] = None,
    edge_fraction: Annotated[
        float | None,
        typer.Option(metavar="F", help="The share of its nodes that fires a hyperedge. [0.5]"),
    ] = None,
    node_fraction: Annotated[
        float | None,
        typer.Option(metavar="F", help="The share of its hyperedges that activates a node. [0.5]"),
    ] = None,
    out: Out = None,
    seed: Seed = None,
    settings: Settings = None,
) -> int:
    """Pick the K nodes of a hypergraph that spread furthest."""
    from jaxevo.cli.seeding import find_seeds

    fractions = {"edge_fraction": edge_fraction, "node_fraction": node_fraction}
    settings = _merge_options(settings, hypergraph=file.absolute(), k=k, seed=seed, **fractions)
    return find_seeds(settings, network, out, as_json)


@app.command()
@report_errors
def bench(
    config: Config = "bench",
    out: Annotated[
        Path | None,
        _path_option(help="A new directory, or a study to continue. By default, one in runs/."),
    ] = None,
    settings: Settings = None,
) -> int:
    """Compare optimizers over problems and seeds."""
    from jaxevo.cli.bench_schema import BenchConfig
    from jaxevo.cli.config import read_config
    from jaxevo.cli.shipped import find_config

    path = find_config(config)
    bench_config = read_config(BenchConfig, path, settings or [])

    from jaxevo.cli import comparison, devices

    devices.init_backend()
    return comparison.run_benchmark(bench_config, path.stem, out)


@app.command()
@report_errors
def configs(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Copy this one, with its files.")
    ] = None,
    out: Annotated[Path, _path_option(help="Where the copy goes.")] = Path(),
) -> int:
    """List the shipped configs, or copy one out to edit."""
    from jaxevo.cli import shipped

    if name is None:
        print(shipped.format_listing())
    else:
        print(*shipped.copy_config(name, out), sep="\n")
    return 0
