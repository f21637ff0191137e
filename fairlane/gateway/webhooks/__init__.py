"""Tells an operator's webhooks of limits that are near or reached, and of low balances."""
