"""`python -m loadtest.inside`."""

import click

from loadtest.inside.fairness import fairness
from loadtest.inside.gateway import fake_server, gateway
from loadtest.inside.usage import usage

main = click.Group(
    commands=[fairness, gateway, fake_server, usage], help="Measure one part of Fairlane, with no model."
)

if __name__ == "__main__":
    main(prog_name="python -m loadtest.inside")
