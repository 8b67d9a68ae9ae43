{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hipleak.metadata" (list . "hipleak-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  hipleak.json: |
    {{- .Files.Get "files/hipleak.json" | nindent 4 }}
{{- end }}
