"""What a hostile tenant can send, for the `hostile` workload and the soak test."""
