"""The months that a tenant is invoiced for. A change of its billing day moves no month that has ended."""

import time

from msgspec.structs import replace

from fairlane.tenancy.periods import billing_month, billing_month_from
from fairlane.tenancy.plans import DEFAULT_SETTINGS, Plan, on_plan, overrides_of
from fairlane.tenancy.records import Tenant


def invoiced_month(tenant: Tenant, plan: Plan | None, year: int, month: int) -> range:
    """The one that begins in this calendar month. Each ends where the next begins."""
    past_days = _past_days(tenant, plan)
    present_day = on_plan(tenant, plan).billing_day

    def start_ms(month: int) -> int:
        for until_ms, day in past_days:
            has_ended_a_month = billing_month(1000 * tenant.created_at, day).stop <= until_ms
            if has_ended_a_month and (found_ms := billing_month_from(year, month, day).start) <= until_ms:
                return found_ms
        return billing_month_from(year, month, present_day).start

    return range(start_ms(month), start_ms(month + 1))


def invoiced_month_at(tenant: Tenant, plan: Plan | None, at_ms: int) -> range:
    year, month = time.gmtime(at_ms // 1000)[:2]
    beginning_now = invoiced_month(tenant, plan, year, month)
    return beginning_now if at_ms in beginning_now else invoiced_month(tenant, plan, year, month - 1)


def with_past_days(old: Tenant, old_plan: Plan | None, new: Tenant) -> Tenant:
    """`new`, remembering the days that have held so far, if its own day or its plan changes."""
    if len({(each.billing_day, each.plan, "billing_day" in overrides_of(each)) for each in (old, new)}) == 1:
        return new
    latest = (int(1000 * time.time()), on_plan(old, old_plan).billing_day)
    return replace(new, past_billing_days=[*_past_days(old, old_plan), latest])


def _past_days(tenant: Tenant, plan: Plan | None) -> list[tuple[int, int]]:
    """Its own, and then its plan's since."""
    own = tenant.past_billing_days
    if plan is None or "billing_day" in overrides_of(tenant):
        return own
    since_ms = own[-1][0] if own else 0
    return own + [
        (until_ms, day or DEFAULT_SETTINGS["billing_day"])
        for until_ms, day in plan.past_billing_days
        if until_ms > since_ms
    ]
