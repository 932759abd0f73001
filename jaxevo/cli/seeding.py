"""The command `jaxevo influence`."""

from pathlib import Path

from jaxevo.cli import devices, directories, runs
from jaxevo.cli.config import read_config
from jaxevo.cli.errors import print_status
from jaxevo.cli.schema import RunConfig
from jaxevo.cli.shipped import CONFIG_DIR
from jaxevo.cli.summary import format_summary
from jaxevo.cli.tasks import build_task
from jaxevo.problems.influence import check_network
from jaxevo.storage.weights import load_weights


def find_seeds(settings: list[str], network: Path | None, out: Path | None, as_json: bool) -> int:
    """Search by the shipped config, or only apply a network that an earlier search saved."""
    config = read_config(RunConfig, CONFIG_DIR / "influence.toml", settings)
    devices.init_backend()
    render = directories.to_json if as_json else format_summary
    if network is None:
        return runs.print_result(runs.start_run(config, "influence", out), render)
    if out is not None:
        raise ValueError("With --network there is no search to save, so leave out --out.")
    weights = load_weights(network)
    check_network(weights, str(network))
    task = build_task(config.problem, config.seed)
    print_status(f"Device: {devices.describe_devices()}")
    print(render(task.report(weights)), end="")
    return 0
