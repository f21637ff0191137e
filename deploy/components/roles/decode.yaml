apiVersion: apps/v1
kind: StatefulSet
metadata: {name: replica}
spec:
  template:
    spec:
      containers:
        - name: fairlane
          env:
            - {name: FAIRLANE_ROLE, value: decode}
            - {name: FAIRLANE_PEER_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: FAIRLANE_PEER_PORT, value: "8100"}
            - {name: FAIRLANE_REMOTE_PREFILL_TOKENS, value: "512"}
