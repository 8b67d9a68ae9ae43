{{- $webConfig := include "hipleak.webConfig" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hipleak.metadata" (list . "hipleak") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hipleak.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- merge (include "hipleak.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* hipleak takes protection away only at a restart. */}}
        {{- merge (dict "checksum/web-config" (sha256sum $webConfig)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      # Probes see every process on the node; the daemon must see them too.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      # Pod names come from the node's own files, not from the API.
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # Before Linux 6.6 each of up to 200 probes takes about 100 ms to detach.
      terminationGracePeriodSeconds: 90
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: hipleak
          {{- with .Values.image }}
          image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args:
            - serve
            {{- include "hipleak.options" . | trim | nindent 12 }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.web.port }}
          securityContext:
            # Only a privileged container may open /dev/kmsg. It also lifts the AppArmor and
            # SELinux rules that would hide other pods' processes.
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          startupProbe:
            {{- include "hipleak.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 45
          readinessProbe:
            {{- include "hipleak.probe" . | nindent 12 }}
          livenessProbe:
            {{- include "hipleak.probe" . | nindent 12 }}
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # Follow the node's unmounts, so that this pod keeps no volume busy.
              mountPropagation: HostToContainer
            - {name: state, mountPath: /var/lib/hipleak}
            {{- if $webConfig }}
            - {name: web, mountPath: /etc/hipleak/web, readOnly: true}
            {{- end }}
            {{- if .Values.web.tls.secretName }}
            - {name: tls, mountPath: /etc/hipleak/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          hostPath: {path: /var/lib/hipleak, type: DirectoryOrCreate}
        {{- if $webConfig }}
        - name: web
          secret: {secretName: hipleak-web-config, defaultMode: 0400}
        {{- end }}
        {{- with .Values.web.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0400}
        {{- end }}
