"""The continuous-batching engine: step loop, scheduler, KV pages, models and backends."""
