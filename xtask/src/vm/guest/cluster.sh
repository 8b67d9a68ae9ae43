# shellcheck shell=bash source-path=SCRIPTDIR
# A Kubernetes cluster of one node. It has no pod network, so pods use the node's.
. ./fleet.sh

export KUBECONFIG=/run/kubeconfig
API=https://$NODE:6443
TOKEN=only-in-this-guest

# kubectl takes seconds to start under emulation, which is too long for polling.
api() {
    curl --silent --fail --cacert $CERT --header "Authorization: Bearer $TOKEN" "$API/$1" |
        jq --exit-status --raw-output "$2"
}

start_control_plane() {
    echo "$TOKEN,admin,admin,system:masters" >/run/tokens
    cat >$KUBECONFIG <<END
{apiVersion: v1, kind: Config, current-context: guest,
 clusters: [{name: guest, cluster: {server: "$API", certificate-authority: $CERT}}],
 users: [{name: guest, user: {token: $TOKEN}}],
 contexts: [{name: guest, context: {cluster: guest, user: guest}}]}
END
    # As on GKE, a pod of a system class needs a quota.
    cat >/run/admission.yml <<END
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]
END
    daemon etcd etcd --data-dir=/run/etcd --heartbeat-interval=500 --election-timeout=2500
    daemon apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE_IP \
        --tls-cert-file=$CERT --tls-private-key-file=$KEY --token-auth-file=/run/tokens \
        --service-account-key-file=$KEY --service-account-signing-key-file=$KEY \
        --service-account-issuer=$API --admission-control-config-file=/run/admission.yml \
        --allow-privileged --enable-priority-and-fairness=false --watch-cache=false
    eventually api api/v1/namespaces/default .metadata.name
    local common=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
    daemon controllers kube-controller-manager "${common[@]}" \
        --controllers=daemonset,deployment,replicaset,resourcequota,serviceaccount
    daemon scheduler kube-scheduler "${common[@]}"
}

# Imports a folder as an image whose command sleeps, so that it can be the sandbox too.
import_image() {
    local dir sum
    dir=$(mktemp --directory)
    tar --create --file="$dir/layer.tar" --directory="$2" .
    sum=$(sha256sum <"$dir/layer.tar")
    jq --null-input --arg id "sha256:${sum%% *}" '{architecture: "amd64", os: "linux",
        config: {Cmd: ["/usr/bin/sleep", "infinity"]}, rootfs: {type: "layers", diff_ids: [$id]}}' >"$dir/config.json"
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$1\"], \"Layers\": [\"layer.tar\"]}]" >"$dir/manifest.json"
    tar --create --directory="$dir" . | ctr --namespace k8s.io images import -
}

# Takes the name of the sandbox's image.
start_node() {
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$1"
disable_apparmor = true
END
    cat >/run/kubelet.yml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
makeIPTablesUtilChains: false
resolvConf: ""
tlsCertFile: $CERT
tlsPrivateKeyFile: $KEY
authentication: {webhook: {enabled: false}, anonymous: {enabled: true}}
authorization: {mode: AlwaysAllow}
END
    systemctl start containerd
    daemon kubelet kubelet --config=/run/kubelet.yml --kubeconfig=$KUBECONFIG --node-ip=$NODE_IP
    eventually api api/v1/nodes/$NODE '.status.nodeInfo | "kubelet \(.kubeletVersion), \(.containerRuntimeVersion)"' | note
}
