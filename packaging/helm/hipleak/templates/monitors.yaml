{{- if and .Values.podMonitor.enabled .Values.serviceMonitor.enabled }}
{{- fail "two monitors would scrape each node twice: enable podMonitor or serviceMonitor" }}
{{- else if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "hipleak.metadata" (list . "hipleak" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hipleak.selector" . | nindent 6 }}
  podMetricsEndpoints:
    {{- include "hipleak.endpoint" . | nindent 4 }}
{{- else if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "hipleak.metadata" (list . "hipleak") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "hipleak.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.web.port }}, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "hipleak.metadata" (list . "hipleak" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hipleak.selector" . | nindent 6 }}
  endpoints:
    {{- include "hipleak.endpoint" . | nindent 4 }}
{{- end }}
