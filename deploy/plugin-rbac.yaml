# All that a user of `kubectl dnsdrop` needs. Exec in a tracer's pod amounts to root on its node, and
# RBAC cannot tell those pods from others in their namespace. To grant it:
#   kubectl create clusterrolebinding dnsdrop-alice --clusterrole dnsdrop-plugin-read --user alice
#   kubectl create rolebinding dnsdrop-alice --clusterrole dnsdrop-plugin-run --user alice -n kube-system
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dnsdrop-plugin-read
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
---
# Bind this one only in the namespace of the DaemonSet, or of the temporary pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dnsdrop-plugin-run
rules:
  # An exec over a WebSocket is a `get`, and newer servers ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Only for temporary pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
