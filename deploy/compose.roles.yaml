# Makes compose.yaml's replicas decode replicas, and adds a prefill replica, which HAProxy is not told of:
#   FAIRLANE_ADMIN_KEY=... FAIRLANE_PEER_KEY=... docker compose -f deploy/compose.yaml -f deploy/compose.roles.yaml up
x-peer: &peer
  FAIRLANE_PEER_KEY: ${FAIRLANE_PEER_KEY:?set it to a random text of at least 16 characters}
  FAIRLANE_PEER_HOST: 0.0.0.0  # the container's address, which only this project's containers should reach
  FAIRLANE_PEER_PORT: "8100"
  FAIRLANE_REMOTE_PREFILL_TOKENS: "512"

x-decode: &decode
  environment: {<<: *peer, FAIRLANE_ROLE: decode}

services:
  replica-1: *decode
  replica-2: *decode
  replica-3: *decode
  prefill:
    extends: {file: compose.yaml, service: replica-1}
    environment: {<<: *peer, FAIRLANE_ROLE: prefill}
