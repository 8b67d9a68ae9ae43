{{- if hasPrefix "system-" .Values.priorityClassName }}
# GKE admits pods of a system class only where a quota covers it. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "hipleak.metadata" (list . "hipleak") | nindent 2 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
