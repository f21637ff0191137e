"""KV pages from other replicas: remote prefill, and prefixes that another replica has cached."""
