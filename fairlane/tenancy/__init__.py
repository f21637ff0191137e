"""Tenants, their keys and their usage."""
