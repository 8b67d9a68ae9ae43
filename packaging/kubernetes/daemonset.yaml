apiVersion: v1
kind: Namespace
metadata:
  name: hipleak
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hipleak
  namespace: hipleak
  labels:
    app.kubernetes.io/name: hipleak
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hipleak
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hipleak
    spec:
      # Probes see every process on the node; the daemon must see them too.
      hostPID: true
      # Pod names come from the node's own files, not from the API.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Outlive the leaker when the node runs out of memory.
      priorityClassName: system-node-critical
      # Before Linux 6.6 each of up to 200 probes takes about 100 ms to detach.
      terminationGracePeriodSeconds: 90
      # Add the label of your GPU nodes. hipleak needs no GPU of its own.
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - operator: Exists
      containers:
        - name: hipleak
          # Built from the Containerfile and pushed to your own registry.
          image: registry.example.com/hipleak:@VERSION@
          ports:
            - name: metrics
              containerPort: 10477
          securityContext:
            # Only a privileged container may open /dev/kmsg. It also lifts the AppArmor and
            # SELinux rules that would hide other pods' processes.
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
            limits:
              memory: 512Mi
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 45
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # Follow the node's unmounts, so that this pod keeps no volume busy.
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/hipleak
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          hostPath: {path: /var/lib/hipleak, type: DirectoryOrCreate}
