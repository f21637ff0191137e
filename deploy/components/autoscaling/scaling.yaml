apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: replica}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: replica}
  minReplicaCount: 2
  maxReplicaCount: 16  # at most HAProxy's MAX_REPLICAS
  triggers:
    - type: prometheus
      metricType: Value  # the query is a mean, so it is not divided by the number of pods
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "0.5"  # seconds in the queue
        query: >-
          sum(rate(fairlane:queue_wait_seconds_total{namespace="fairlane", app="replica"}[2m]))
          / clamp_min(sum(rate(fairlane:queue_departures_total{namespace="fairlane", app="replica"}[2m])), 0.1)
  advanced:
    horizontalPodAutoscalerConfig:
      # A wait says little of how many replicas are missing or spare, and a new one takes minutes to load.
      behavior:
        scaleUp: {policies: [{type: Percent, value: 50, periodSeconds: 300}]}
        scaleDown: {stabilizationWindowSeconds: 900, policies: [{type: Pods, value: 1, periodSeconds: 300}]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: fairlane}
spec:
  selector: {matchExpressions: [{key: app, operator: In, values: [replica, prefill]}]}
  podTargetLabels: [app]
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization: {credentials: {name: fairlane, key: FAIRLANE_METRICS_KEY}}
