"""A store of either kind, with calls that block and a clock that the test moves."""

import itertools
from datetime import UTC, datetime

from fairlane.tenancy import reports
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.payments import Payments
from fairlane.tenancy.plans import Plans
from fairlane.tenancy.records import Labels, Lease, Limits, Tenant
from fairlane.tenancy.stores.redis.store import RedisStore
from fairlane.tenancy.stores.sqlite.store import SqliteStore


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


class Blocking:
    """One part of a store, with calls that block."""

    def __init__(self, part, run):
        self._part = part
        self._run = run

    def __getattr__(self, name):
        return lambda *arguments: self._run(getattr(self._part, name)(*arguments))


class Harness:
    """A store's parts with calls that block, and the store's clock."""

    def __init__(self, runner, folder, url):
        self.run = runner.run
        self.now = at("2028-02-28T12:00")
        self._folder = folder
        self._url = url
        self._ids = itertools.count()
        self._open()

    def _open(self):
        self.store = (
            RedisStore(self._url, lambda: self.now) if self._url else SqliteStore(self._folder, lambda: self.now)
        )
        self.tenants = Blocking(Directory(self.store.directory), self.run)
        self.directory = Blocking(self.store.directory, self.run)
        self.meter = Blocking(self.store.meter, self.run)
        self.ledger = Blocking(self.store.ledger, self.run)
        self.outbox = Blocking(self.store.outbox, self.run)
        self.payments = Blocking(Payments(self.store), self.run)
        self.plans = Blocking(Plans(self.store.directory), self.run)
        self.locks = Blocking(self.store.locks, self.run)

    def restart(self):
        self.run(self.store.aclose())
        self._open()

    def tenant(self, name="a", **limits):
        assert self.tenants.add_tenant(Tenant(name, 1, limits=Limits(**limits)))

    def lease(self, tenant="a", key="key", prices="", tier="default"):
        return Lease(f"req_{next(self._ids)}", tenant, Labels(key, 'm "é"', tier, prices), int(self.now * 1000))

    def remaining(self, tenant="a", key=""):
        return {each.title: each.remaining for each in self.meter.limit_status(tenant, key).allowances()}

    def spend(self, usage, **lease):
        made = self.lease(**lease)
        assert self.meter.admit(made, usage.prompt_tokens, usage.completion_tokens).tokens
        assert self.ledger.settle(made, "completed", usage)
        return made

    def usage(self, *arguments, tenant="a"):
        return self.run(reports.usage(self.store.ledger, tenant, *arguments))

    def billed(self):
        return [(record.outcome, *record.counts[1:]) for record in self.ledger.records(None, None, 1000)]
