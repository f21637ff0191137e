"""`fairlane serve`."""

import click

from fairlane.cli.options import ALL_SETTINGS, with_settings
from fairlane.cli.secrets import read_secret
from fairlane.config import Settings
from fairlane.engine.machine import require_room_to_start


@click.command(
    epilog="Each flag is also an environment variable, such as FAIRLANE_PORT, and a key of the --config file. "
    "A flag overrides a variable, which overrides the file. A SIZE is bytes, or has a unit, as in 512MiB or 2GB."
)
@click.argument("model", required=False)
@with_settings(*ALL_SETTINGS)
def serve(settings: Settings) -> None:
    """Serve MODEL, a Hugging Face hub name or a folder. The default is HuggingFaceTB/SmolLM2-360M-Instruct."""
    admin_key = read_secret("FAIRLANE_ADMIN_KEY")
    metrics_key = read_secret("FAIRLANE_METRICS_KEY")
    peer_key = read_secret("FAIRLANE_PEER_KEY")
    require_room_to_start()
    from fairlane import server  # torch takes seconds to import, and --help or a mistake should not wait for it

    server.serve(settings, admin_key, metrics_key, peer_key)
