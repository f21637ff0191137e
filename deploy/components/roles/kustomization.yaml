# Adds prefill replicas, and makes the others decode replicas. The secret `fairlane` needs FAIRLANE_PEER_KEY.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [prefill.yaml]
patches: [{path: decode.yaml}]
