# Three replicas behind HAProxy, on one machine: FAIRLANE_ADMIN_KEY=... docker compose -f deploy/compose.yaml up
# compose.roles.yaml adds a prefill replica. FAIRLANE_LEDGER_URL, if set, names a PostgreSQL database for usage records.
# They run on the CPU. For GPUs, give each replica one under deploy.resources.reservations.devices.
name: fairlane

x-replica: &replica
  build: {context: .., dockerfile: deploy/Dockerfile}
  command: [serve, --redis-url, "redis://redis:6379", --files-dir, /files, --shutdown-delay, "3", --shutdown-timeout, "60"]
  environment:
    FAIRLANE_ADMIN_KEY: ${FAIRLANE_ADMIN_KEY:?set it to a random text of at least 16 characters}
    FAIRLANE_LEDGER_URL: ${FAIRLANE_LEDGER_URL:-}
    FAIRLANE_MODEL: ${FAIRLANE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    FAIRLANE_THREADS: ${FAIRLANE_THREADS:-2}  # each; the default would have all three take every core
  volumes: ["files:/files", "cache:/home/fairlane/.cache"]
  shm_size: 1gb  # NCCL needs more than the default 64 MB, if a replica has several GPUs
  stop_grace_period: 85s
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}

services:
  replica-1: *replica
  replica-2: *replica
  replica-3: *replica
  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    restart: unless-stopped
    # With -e, it fails while Redis loads its data.
    healthcheck: {test: [CMD, redis-cli, -e, ping], interval: 2s, start_period: 30m}
  haproxy:
    image: haproxy:3.0
    environment: {LISTEN: ":8000", REPLICA_1: "replica-1:8000", REPLICA_2: "replica-2:8000", REPLICA_3: "replica-3:8000"}
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped

volumes: {cache: {}, files: {}, redis: {}}
