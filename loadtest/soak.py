"""`python -m loadtest.soak` is `fairlane soak`."""

from fairlane.cli.soak import soak

soak(prog_name="python -m loadtest.soak")
