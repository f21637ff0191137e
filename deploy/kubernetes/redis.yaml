apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      containers:
        - name: redis
          image: redis:7.4
          args: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          ports: [{containerPort: 6379}]
          resources: {requests: {cpu: "1", memory: 4Gi}}  # without FAIRLANE_LEDGER_URL it holds the whole ledger
          readinessProbe: {exec: {command: [redis-cli, -e, ping]}, periodSeconds: 1}  # -e fails while Redis loads
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{port: 6379}]
---
# This Redis has no password, so only the replicas may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis}
spec:
  podSelector: {matchLabels: {app: redis}}
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [replica, prefill]}]}}]
