from click.testing import CliRunner

from loadtest.inside.ledger import ledger
from tests.support.postgres import postgres_programs


def test_the_measurement_ends_with_each_request_once_in_the_table():
    postgres_programs()
    result = CliRunner().invoke(ledger, ["--requests", "200", "--drained", "600"], catch_exceptions=False)
    assert "PostgreSQL has each of the 800 requests once" in result.output
