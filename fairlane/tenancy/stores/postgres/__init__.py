"""The older part of a Redis store's ledger, in PostgreSQL. stores/redis/mover.py fills it."""
