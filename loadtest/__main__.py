"""`python -m loadtest` is `fairlane bench`."""

from fairlane.cli.bench import bench

bench(prog_name="python -m loadtest")
