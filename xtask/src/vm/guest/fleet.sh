# shellcheck shell=bash source-path=SCRIPTDIR
# What the checks of the recipes share: a named node, a leaker with minutes to live, and a pager.
# shellcheck disable=SC2034 # The checks read these.
. ./lib.sh

PATIENCE=600
# It fills 256 MiB in about five minutes.
LEAK=(heavy-leak -n 100000000 -r 50 -b 15000)
MEMORY_MIB=256
NODE=gpu1
# A kubelet refuses a loopback address. This one is for documentation, and the guest has no network.
NODE_IP=192.0.2.1
CERT=/etc/ssl/node.crt KEY=/etc/ssl/node.key
PASSWORD=operator:open-sesame
# shellcheck disable=SC2016 # It is bcrypt's.
PASSWORD_HASH='$2b$04$MXAFQlTmeQAoywQqGeRLjeSnt4HpayDydGyUMNyP4g1SC4ptgD.9.'

daemon() { systemd-run --quiet --unit="$1" --property=Delegate=yes --setenv=PATH "${@:2}"; }

# One certificate serves every program here.
name_node() {
    hostname $NODE
    printf '127.0.0.1 localhost\n%s %s\n' $NODE_IP $NODE >/etc/hosts
    ip address add $NODE_IP/32 dev lo
    openssl ecparam -genkey -name prime256v1 -noout -out $KEY
    openssl req -x509 -key $KEY -subj /CN=$NODE -addext subjectAltName=DNS:$NODE -out $CERT
    chmod a+r $KEY
}

# Starts Prometheus with a file of rules, Alertmanager, and a webhook that keeps the pages.
start_pager() {
    mkdir /run/pages
    daemon webhook systemd-socket-activate --listen=127.0.0.1:9099 --accept --inetd /job/guest/webhook
    cat >/run/alertmanager.yml <<END
route:
  receiver: nobody
  routes:
    - {matchers: [severity = critical], receiver: pager, group_by: [...], group_wait: 0s}
receivers:
  - name: nobody
  - {name: pager, webhook_configs: [{url: "http://127.0.0.1:9099/", send_resolved: false}]}
END
    cat >/run/prometheus.yml <<END
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [$1]
alerting: {alertmanagers: [{static_configs: [{targets: ["127.0.0.1:9093"]}]}]}
scrape_configs:
  - job_name: hipleak
    honor_labels: true
    scheme: https
    tls_config: {ca_file: $CERT}
    basic_auth: {username: ${PASSWORD%:*}, password: ${PASSWORD#*:}}
    static_configs: [{targets: ["$NODE:10477"]}]
END
    daemon alerts prometheus-alertmanager --config.file=/run/alertmanager.yml \
        --web.listen-address=127.0.0.1:9093 --cluster.listen-address=
    daemon scraper prometheus --config.file=/run/prometheus.yml --web.listen-address=127.0.0.1:9090
    eventually is_scraped
}

is_scraped() {
    curl --silent --fail 'http://127.0.0.1:9090/api/v1/query?query=hipleak_ready' |
        jq --exit-status '.data.result[0].value[1] == "1"'
}

pages() { jq --slurp '[.[].alerts[]]' /run/pages/*.json; }

# There must be one page, with the labels that a condition of jq's asks for.
paged_once() {
    eventually pages
    pages | jq --raw-output '.[] | (.labels | tojson), (.annotations | to_entries[] | "\(.key): \(.value)")' | note
    pages | jq --exit-status "length == 1 and (.[0].labels | $1)
        and (.[0].annotations | tojson | test(\"application\") and test(\"signal_leak\"))"
}

link_opens_report() {
    local link
    link=$(pages | grep -oE -m 1 "https://$NODE:10477/report/[0-9]+" | sed -n 1p)
    curl --silent --fail --cacert $CERT --user $PASSWORD "$link" >/run/report.html
    grep -c signal_leak /run/report.html
    [ "$(curl --silent --cacert $CERT --write-out '%{http_code}' --output /dev/null "$link")" = 401 ]
    echo "$link: $(wc -c </run/report.html) bytes with the password, status 401 without" | note
}

kernel_killed_nothing() { grep -x 'oom_kill 0' /proc/vmstat; }

# Fills a folder with a container's files: the workload, its HSA, a shell, and any more programs.
# Large libraries would take minutes to pack, so the container mounts $ROCM_LIBRARIES for those.
ROCM_LIBRARIES=$(dirname "$HSA")
lay_out_container() {
    local loaded
    mkdir -p "$1"/{dev,etc,proc,sys,tmp,rocm,opt/rocm}
    loaded=$(LD_LIBRARY_PATH=$ROCM_LIBRARY_PATH ldd /opt/testbed/workload)
    cp --parents --target-directory="$1" "${@:2}" /bin/sh /usr/bin/{env,sleep,timeout} \
        /lib64/ld-linux-x86-64.so.2 /lib/x86_64-linux-gnu/libc.so.6 /opt/testbed/{workload,nullgpu.so} \
        "$(awk '$1 ~ /ld-linux/ { print $1 }' <<<"$loaded")"
    cp /job/guest/workload "$1/usr/bin"
    awk '$2 == "=>" { print $3 }' <<<"$loaded" | xargs -I{} find -L {} -size -5M -exec cp {} "$1/opt/rocm" \;
}
CONTAINER_LIBRARY_PATH=/opt/rocm:/rocm
