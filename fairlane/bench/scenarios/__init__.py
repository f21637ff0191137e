"""The workloads that need several tenants. Each module runs one, and renders its section of the report."""
