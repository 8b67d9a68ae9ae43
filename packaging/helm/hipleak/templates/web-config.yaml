{{- with include "hipleak.webConfig" . }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "hipleak.metadata" (list $ "hipleak-web-config") | nindent 2 }}
stringData:
  web.yml: |
    {{- trim . | nindent 4 }}
{{- end }}
