apiVersion: apps/v1
kind: Deployment
metadata: {name: haproxy}
spec:
  replicas: 2
  selector: {matchLabels: {app: haproxy}}
  template:
    metadata: {labels: {app: haproxy}}
    spec:
      terminationGracePeriodSeconds: 85
      containers:
        - name: haproxy
          image: haproxy:3.0
          env:
            - {name: LISTEN, value: ":8000"}
            - {name: REPLICAS, value: "replicas.fairlane.svc.cluster.local:8000"}
            - {name: MAX_REPLICAS, value: "64"}
          ports: [{name: http, containerPort: 8000}]
          resources: {requests: {cpu: 500m, memory: 512Mi}}
          readinessProbe: {tcpSocket: {port: http}}
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          volumeMounts: [{name: configuration, mountPath: /usr/local/etc/haproxy}]
      volumes:
        - {name: configuration, configMap: {name: haproxy}}
---
apiVersion: v1
kind: Service
metadata: {name: fairlane}
spec:
  selector: {app: haproxy}
  sessionAffinity: ClientIP  # each HAProxy remembers only the conversations that it has seen
  ports: [{name: http, port: 8000}]
