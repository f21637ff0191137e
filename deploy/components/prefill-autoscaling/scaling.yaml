apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: prefill}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: prefill}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: Value  # the query is a mean, so it is not divided by the number of pods
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "0.5"  # seconds in the queue
        query: >-
          sum(rate(fairlane:queue_wait_seconds_total{namespace="fairlane", app="prefill"}[2m]))
          / clamp_min(sum(rate(fairlane:queue_departures_total{namespace="fairlane", app="prefill"}[2m])), 0.1)
  advanced:
    horizontalPodAutoscalerConfig:
      # A wait says little of how many replicas are missing or spare, and a new one takes minutes to load.
      behavior:
        scaleUp: {policies: [{type: Percent, value: 50, periodSeconds: 300}]}
        scaleDown: {stabilizationWindowSeconds: 900, policies: [{type: Pods, value: 1, periodSeconds: 300}]}
