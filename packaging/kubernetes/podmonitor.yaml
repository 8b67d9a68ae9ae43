apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hipleak
  namespace: hipleak
  labels:
    app.kubernetes.io/name: hipleak
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hipleak
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      # Keep the leaker's pod, namespace and container, not those of hipleak's own pod.
      honorLabels: true
      relabelings:
        - targetLabel: job
          replacement: hipleak
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_node_name]
        # Without this, a process outside Kubernetes would be blamed on hipleak's own pod.
        - action: labeldrop
          regex: pod|namespace|container
