import itertools
import random
import time

import pytest
from msgspec.structs import replace

from fairlane.tenancy.billing_months import invoiced_month, invoiced_month_at, with_past_days
from fairlane.tenancy.plans import Plan
from fairlane.tenancy.records import Tenant
from tests.support.stores import at


@pytest.mark.parametrize("seed", range(20))
def test_no_change_of_the_billing_day_moves_an_ended_month_or_leaves_a_gap(seed, monkeypatch):
    rng = random.Random(seed)
    now = at("2027-01-10T12:00")
    monkeypatch.setattr(time, "time", lambda: now)
    tenant = Tenant("a", int(now), overrides=[])
    plans = {name: Plan(name, 1) for name in "xy"}

    def months():
        return [invoiced_month(tenant, plans.get(tenant.plan), 2027, number) for number in range(30)]

    for _ in range(25):
        now += 86_400 * rng.randint(0, 30)
        ended = [month for month in months() if 1000 * tenant.created_at < month.stop <= 1000 * now]
        day = rng.choice([1, 5, 15, 31])
        if rng.random() < 0.4:
            plan = plans[rng.choice("xy")]
            past = [*plan.past_billing_days, (int(1000 * now), plan.settings.get("billing_day"))]
            plans[plan.id] = replace(plan, settings={"billing_day": day}, past_billing_days=past)
        else:
            own = [{"billing_day": day, "overrides": ["billing_day"]}, {"billing_day": 1, "overrides": []}]
            changed = replace(tenant, **rng.choice([*own, {"plan": rng.choice([None, "x", "y"])}]))
            tenant = with_past_days(tenant, plans.get(tenant.plan), changed)
        assert set(ended) <= set(months())
        assert all(first.start < first.stop == second.start for first, second in itertools.pairwise(months()))
        assert int(1000 * now) in invoiced_month_at(tenant, plans.get(tenant.plan), int(1000 * now))
