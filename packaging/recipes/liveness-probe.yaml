# Has the kubelet restart a container that is about to run out, and in no other case.
#
# 1. Install the chart with `--set settings.group=10477`.
# 2. Add to the workload's image, which needs `sh` and `timeout`:
#        COPY --from=YOUR_REGISTRY/hipleak:VERSION /usr/bin/hipleak /usr/local/bin/
# 3. Put the container's name in place of `server`, twice, and apply this:
#        kubectl patch deployment NAME --patch-file liveness-probe.yaml
#
# The container can then read what hipleak knows of every process on its node.
spec:
  template:
    spec:
      securityContext:
        supplementalGroups: [10477]
      volumes:
        - name: hipleak
          hostPath: {path: /var/lib/hipleak, type: DirectoryOrCreate}
      containers:
        - name: server
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts:
            - {name: hipleak, mountPath: /var/lib/hipleak, readOnly: true}
          # This replaces the container's own probe. To keep that, run it first, with `|| exit`.
          livenessProbe:
            httpGet: null
            tcpSocket: null
            grpc: null
            exec:
              command:
                - sh
                - -c
                - timeout 10 hipleak check "$POD_NAMESPACE/$POD_NAME/server"; [ $? -ne 6 ]
            # Longer than the command may take, since the kubelet counts a timeout as a failure.
            timeoutSeconds: 15
            periodSeconds: 15
            failureThreshold: 4
