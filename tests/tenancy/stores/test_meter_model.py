"""The meter of each store against a plain model, which keeps every record and adds them up in fractions."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pytest
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.money import UNIT
from fairlane.tenancy.directory import KeySettings
from fairlane.tenancy.documents import SERVER
from fairlane.tenancy.payments import CannotPost, Entry
from fairlane.tenancy.plans import Plan
from fairlane.tenancy.records import Limits, Tenant
from tests.support.stores import at

PRICES = ["1000/100/4000", "0.000000000001/0/2999.999999999999", "500/9000.5/0", "0/0/0"]
DISCOUNTS = ["0", "12.3457", "100"]
CHOICES = {
    "max_concurrent": [2, 5],
    "tokens_per_day": [0, 300, 2000],
    "tokens_per_month": [900, 10**14],
    "spend_per_day": ["0.3", "1.000000000000000000000001"],
    "spend_per_month": ["0", "2.5", "1000000000000"],
}


@dataclass
class Request:
    key: str
    rates: list  # for an input, a cached and an output token
    prepaid: bool
    is_live: bool
    prompt: int = 0
    output: int = 0  # granted, and once it is billed generated
    cached: int = 0
    fee: Fraction = Fraction(0)
    day: object = None  # on which it was billed

    def use(self, unit):
        if unit == "requests":
            return 1 if self.is_live and not self.day else 0
        if unit == "tokens":
            return self.prompt + self.output
        fresh, cached, output = self.rates
        prompt = (
            (self.prompt - self.cached) * fresh + self.cached * cached if self.day else self.prompt * max(fresh, cached)
        )
        return prompt + self.output * output + self.fee


class Model:
    def __init__(self, harness):
        self.harness = harness
        self.requests = []
        self.credits = Fraction(0)
        self.own = {}  # the tenant's settings
        self.plan = {}
        self.key_limits = {}
        self.counts_against = {}

    @property
    def today(self):
        return datetime.fromtimestamp(self.harness.now, UTC).date()

    def setting(self, name, default=None):
        return self.own.get(name, self.plan.get(name, default))

    def month_of(self, day):
        while day.day != self.setting("billing_day", 1) and not (
            (day + timedelta(1)).day == 1 and day.day < self.setting("billing_day", 1)
        ):
            day -= timedelta(1)
        return day

    def balance_left(self):
        return self.credits - sum(each.use("spend") for each in self.requests if each.prepaid or not each.day)

    def remaining(self, key, prepaid, is_live=True):
        """(scope, limit's name, unit, what is left)"""
        found = [("", "balance", "spend", max(0, self.balance_left()))] if prepaid else []
        tenant_limits = {name: self.setting(f"limits.{name}") for name in CHOICES}
        for scope, limits in [("", tenant_limits), *((k, self.key_limits[k]) for k in self.counts_against[key])]:
            for name, limit in limits.items():
                unit = "requests" if name == "max_concurrent" else name.split("_")[0]
                if limit is None or (unit == "requests" and not is_live):
                    continue
                period = self.month_of if name.endswith("month") else lambda day: day
                used = sum(
                    each.use(unit)
                    for each in self.requests
                    if (not scope or scope in self.counts_against.get(each.key, ()))
                    and (not each.day or period(each.day) == period(self.today))
                )
                found.append((scope, name, unit, max(0, Fraction(limit) - used)))
        return found

    def grant(self, request, wanted):
        each_token = {"tokens": 1, "spend": request.rates[2], "requests": 0}
        left = self.remaining(request.key, request.prepaid, request.is_live)
        rooms = [room // each_token[unit] for _, _, unit, room in left if each_token[unit]]
        tokens = min(wanted, min(rooms), max(4, min(rooms) // 32)) if rooms else wanted
        request.output += tokens
        return tokens

    def admit(self, request, wanted):
        request.output = 1
        if any(
            room < request.use(unit) for *_, unit, room in self.remaining(request.key, request.prepaid, request.is_live)
        ):
            return 0
        request.output = 0
        self.requests.append(request)
        return self.grant(request, wanted)


def some_limits(rng):
    return {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.25}


class Walk:
    """Each method is one random step, taken on the store and on the model."""

    def __init__(self, harness, rng):
        self.harness = harness
        self.rng = rng
        self.model = Model(harness)
        self.open = []
        self.billed = []
        self.seen = Counter()
        harness.plans.add(Plan("plan", 1), SERVER)
        harness.tenants.add_tenant(Tenant("a", 1, plan="plan", overrides=[]))
        parent = self.add_key({"tokens_per_month": 10**6})
        self.add_key({})
        child = self.add_key({"spend_per_day": "2"}, parent)
        successor, _ = harness.tenants.rotate_key("a", child.id, 999, None)
        self.model.key_limits[successor.id] = {}
        self.model.counts_against[successor.id] = [successor.id, child.id, parent.id]
        self.limited_keys = [parent.id, child.id]

    def add_key(self, limits, maker=None):
        key, _ = self.harness.tenants.add_key("a", KeySettings(limits=Limits(**limits)), SERVER, maker)
        self.model.key_limits[key.id] = limits
        self.model.counts_against[key.id] = [key.id, *([maker.id] if maker else [])]
        return key

    def admit(self):
        rng = self.rng
        prices, discount, prepaid = rng.choice(PRICES), rng.choice(DISCOUNTS), rng.random() < 0.7
        rates = [Fraction(price) / 10**6 * (1 - Fraction(discount) / 100) for price in prices.split("/")]
        request = Request(
            rng.choice(list(self.model.key_limits)), rates, prepaid, rng.random() < 0.8, rng.randint(1, 80)
        )
        label = f"{prices};discount={discount}{';prepaid' if prepaid else ''}"
        lease = self.harness.lease(key=request.key, prices=label, tier="flex" if request.is_live else "batch")
        wanted = rng.randint(1, 128)
        tokens = self.harness.meter.admit(lease, request.prompt, wanted).tokens
        assert tokens == self.model.admit(request, wanted)
        self.seen["admitted" if tokens else "refused"] += 1
        if tokens:
            self.open.append((lease, request))

    def renew(self):
        if self.open:
            lease, request = self.rng.choice(self.open)
            tokens = self.harness.meter.renew(lease, Usage(), 100).tokens
            assert tokens == self.model.grant(request, 100)
            self.seen["short" if tokens < 100 else "full"] += 1

    def settle(self):
        if self.open:
            lease, request = self.open.pop(self.rng.randrange(len(self.open)))
            request.cached = self.rng.randint(0, request.prompt)
            request.output = self.rng.choice([request.output, self.rng.randint(0, request.output)])
            request.day = self.model.today
            if self.rng.random() < 0.1:
                assert self.harness.ledger.settle(lease, None, Usage())
                self.forget(request)
            else:
                assert self.harness.ledger.settle(
                    lease, "completed", Usage(request.prompt, request.cached, request.output)
                )
                self.billed.append((lease, request))

    def refund(self):
        if self.billed:
            lease, request = self.billed.pop(self.rng.randrange(len(self.billed)))
            assert self.harness.ledger.settle(lease, "failed", Usage())
            self.forget(request)

    def forget(self, request):
        self.model.requests = [each for each in self.model.requests if each is not request]

    def pay(self):
        kind = self.rng.choice(["credit", "credit", "correction"])
        amount = self.rng.choice(["0.25", "0.000000000000000000000007", "0.5", "-0.1"])
        debit = -Fraction(amount) if kind == "credit" else Fraction(amount)
        arguments = (kind, Tenant("a", 1, prepaid=True), Entry(str(self.rng.random()), amount, 0), SERVER)
        if debit > max(0, self.model.balance_left()):
            with pytest.raises(CannotPost):
                self.harness.payments.post(*arguments)
            return
        assert [self.harness.payments.post(*arguments)[1] for _ in range(2)] == [True, False]
        if kind == "credit":
            self.model.credits -= debit
        else:
            self.model.requests.append(Request("", [0, 0, 0], True, False, fee=debit, day=self.model.today))

    def change_settings(self):
        rng = self.rng
        settings = {f"limits.{name}": limit for name, limit in some_limits(rng).items()}
        settings |= {"billing_day": rng.choice([1, 15, 30, 31])} if rng.random() < 0.5 else {}
        if rng.random() < 0.5:
            self.model.plan = settings
            self.harness.plans.change("plan", lambda old: replace(old, settings=settings), SERVER)
            return
        self.model.own = settings = settings | {f"limits.{rng.choice(list(CHOICES))}": None}
        limits = Limits(**{name: settings.get(f"limits.{name}") for name in CHOICES})
        fields = {"limits": limits, "billing_day": settings.get("billing_day", 1), "overrides": list(settings)}
        self.harness.tenants.change_tenant("a", lambda old: replace(old, **fields))

    def change_key(self):
        key_id = self.rng.choice(self.limited_keys)
        self.model.key_limits[key_id] = limits = some_limits(self.rng)
        self.harness.tenants.change_key("a", key_id, lambda _, old: old._replace(limits=Limits(**limits)), SERVER)

    def wait(self):
        self.harness.now += self.rng.choice([1, 3600, 86_400, 86_400, 9 * 86_400, -86_400])

    def restart(self):
        while self.open:
            self.settle()
        self.harness.restart()

    def compare(self):
        key = self.rng.choice(list(self.model.key_limits))
        status = self.harness.meter.limit_status("a", key)._replace(prepaid=True)
        left = {
            (each.key_id, each.name): Fraction(each.remaining, UNIT if each.kind.unit == "spend" else 1)
            for each in status.allowances()
        }
        assert left == {(scope, name): room for scope, name, _, room in self.model.remaining(key, True)}
        spent = sum(each.use("spend") for each in self.model.requests if each.prepaid and each.day)
        assert Fraction(status.balance, UNIT) == self.model.credits - spent
        assert status.balance >= 0


@pytest.mark.parametrize("seed", range(3))
def test_every_decision_and_every_remainder_is_the_plain_models(harness, seed):
    harness.now = at("2028-01-29T23:00")
    walk = Walk(harness, rng := random.Random(seed))
    weights = {"admit": 30, "renew": 20, "settle": 16, "refund": 2, "pay": 5, "wait": 6, "restart": 1}
    weights |= {"change_settings": 4, "change_key": 2}
    for step in rng.choices(list(weights), list(weights.values()), k=400):
        getattr(walk, step)()
        walk.compare()
    assert min(walk.seen[name] for name in ("admitted", "refused", "short")) >= 10
    walk.restart()
    assert Fraction(harness.usage()[0]["cost"]) == sum(each.use("spend") for each in walk.model.requests)


def test_the_largest_prices_and_balances_are_exact(harness):
    harness.tenant()
    for number in range(3):
        harness.payments.post(
            "credit", Tenant("a", 1), Entry(str(number), "999999999999.999999999999999999999999", 0), SERVER
        )
    price = "999999999.999999999999"
    harness.spend(Usage(2**31 - 2, 1, 1), prices=f"{price}/0/{price};discount=0.0001;prepaid")
    cost = (2**31 - 2) * Fraction(price) / 10**6 * Fraction("0.999999")
    assert Fraction(harness.meter.limit_status("a").balance, UNIT) == 3 * (10**12 - Fraction(1, UNIT)) - cost


def test_a_keys_buckets_are_debited_with_its_tenants_and_survive_a_restart(harness):
    harness.tenant(requests_per_minute=10)
    key, _ = harness.tenants.add_key("a", KeySettings(limits=Limits(requests_per_minute=1, tokens_per_minute=600)))
    harness.spend(Usage(99, 0, 1), key=key.id)
    harness.restart()
    assert harness.meter.admit(harness.lease(key=key.id), 1, 1).tokens == 0
    harness.now += 3
    assert harness.remaining(key=key.id) == {
        "requests_per_minute": 9,
        "key.requests_per_minute": 0,
        "key.tokens_per_minute": 530,
    }
