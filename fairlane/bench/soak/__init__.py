"""The soak test: a long run of every API and of misbehaving clients, then checks for leaks and billing errors."""
