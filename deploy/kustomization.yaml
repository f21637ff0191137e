# Push the image, name it below, and then:
#   kubectl create namespace fairlane
#   kubectl -n fairlane create secret generic fairlane --from-literal=FAIRLANE_ADMIN_KEY=... --from-literal=FAIRLANE_METRICS_KEY=...
#   kubectl apply -k deploy
# To keep usage records in PostgreSQL, add --from-literal=FAIRLANE_LEDGER_URL=postgresql://... to the secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fairlane
resources: [kubernetes/replicas.yaml, kubernetes/redis.yaml, kubernetes/haproxy.yaml]
# Remove the # from those that you want. Each one's kustomization.yaml says what it needs.
components:
#  - components/roles
#  - components/autoscaling
#  - components/prefill-autoscaling
images:
  - {name: fairlane, newName: fairlane, newTag: 0.1.0}
configMapGenerator:
  - {name: haproxy, files: [haproxy.cfg]}
