"""`python -m loadtest.inside`."""

from importlib import import_module

import click

_COMMANDS = (
    "batching",
    "compression",
    "console",
    "divergence",
    "eviction",
    "fairness",
    "fidelity",
    "gateway",
    "growth",
    "head",
    "headroom",
    "kernels",
    "ledger",
    "limits",
    "linearity",
    "resume",
    "schemas",
    "store",
)


class _Parts(click.Group):
    """Imports only the command that is run, so that none is measured with another's libraries in its process."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = "gateway" if cmd_name == "fake-server" else cmd_name
        if module not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"loadtest.inside.{module}"), cmd_name.replace("-", "_"))
        return command


main = _Parts(help="Measure one part of Fairlane.")

if __name__ == "__main__":
    main(prog_name="python -m loadtest.inside")
