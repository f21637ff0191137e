"""`python -m loadtest.inside`."""

import click

from loadtest.inside.fairness import fairness
from loadtest.inside.fidelity import fidelity
from loadtest.inside.gateway import fake_server, gateway
from loadtest.inside.head import head
from loadtest.inside.schemas import schemas
from loadtest.inside.usage import usage

main = click.Group(
    commands=[fairness, fidelity, gateway, fake_server, head, schemas, usage], help="Measure one part of Fairlane."
)

if __name__ == "__main__":
    main(prog_name="python -m loadtest.inside")
