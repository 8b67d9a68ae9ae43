apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: hipleak
  namespace: hipleak
  labels:
    app.kubernetes.io/name: hipleak
# `cargo xtask package` appends the alert rules here.
spec:
