"""Prices that make sums easy: a prompt token costs 0.001, a cached one 0.0001, and an output token 0.01."""

from fractions import Fraction

PRICE = {"input": "1000", "cached": "100", "output": "10000"}


def set_prices(server):
    assert server.admin("PUT", "/prices", {"*": {"default": PRICE}}).status == 200


def credit(server, tenant, amount, credit_id="first"):
    return server.admin("POST", f"/tenants/{tenant}/credits", {"id": credit_id, "amount": amount})


def balance(server, tenant):
    return Fraction(server.admin("GET", f"/tenants/{tenant}/credits").json["balance"])


def cost_of(records):
    return sum(Fraction(record["cost"] or 0) for record in records)
