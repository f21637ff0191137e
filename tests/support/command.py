"""The `fairlane` command, run against a test server."""

import json

from click.testing import CliRunner

from fairlane.cli import main


class Fairlane:
    """The command, pointed at a live server."""

    def __init__(self, live):
        self.live = live

    def __call__(self, *arguments, fails=False, key=None):
        url = f"http://127.0.0.1:{self.live.port}"
        environment = {"FAIRLANE_URL": url, "FAIRLANE_ADMIN_KEY": key or self.live.admin_key}
        # Without `color`, click would strip the escape sequences that a terminal gets.
        result = CliRunner().invoke(main, [*map(str, arguments)], env=environment, catch_exceptions=False, color=True)
        assert bool(result.exit_code) == fails, result.output
        self.notes = result.stderr
        return result.output if fails else result.stdout

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, **options))

    def lines(self, *arguments):
        return [*map(json.loads, self(*arguments).splitlines())]
