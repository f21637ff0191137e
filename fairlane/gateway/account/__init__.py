"""A tenant's usage, bills and keys: its own routes, and what the admin API shares with them."""
