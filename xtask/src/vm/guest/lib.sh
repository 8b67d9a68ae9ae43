# shellcheck shell=bash
# What the checks share. A step is a function; any command that fails in it fails it.

failed=0
trap '[ $failed = 0 ] || exit 1' EXIT

# step "WHAT IT SHOWS" COMMAND...: a failure prints the step's trace and the journal's end.
step() {
    (
        set -euxo pipefail
        "${@:2}"
    ) >/run/step.log 2>&1 3>/run/step.note
    local status=$?
    if [ $status -eq 0 ]; then
        echo "ok      $1 ($SECONDS s)"
        sed 's/^/          /' /run/step.note
    else
        failed=1
        echo "FAILED  $1"
        { tail -n 40 /run/step.log && journalctl -n 40; } | sed 's/^/          /'
    fi
}

# Shows its input below the step's line.
note() { cat >&3; }

# Unlike `!`, this fails a step.
not() { if "$@"; then return 1; fi; }

# Polls a command. The limit only ends a check that has failed.
eventually() {
    local deadline=$((SECONDS + ${PATIENCE:-180}))
    until "$@" 2>/dev/null; do
        [ $SECONDS -lt $deadline ] || { "$@"; return; }
        sleep 5
    done
}

# The values of the samples that match a regular expression. Fails if there is none.
metric() {
    curl --silent --fail --max-time 20 "http://127.0.0.1:${PORT:-10477}/metrics" |
        grep -E "^hipleak_$1" | sed 's/.* //' | grep .
}

metric_is() { [ "$(metric "$1")" = "$2" ]; }

metric_over() { [ "$(metric "$1")" -gt "$2" ]; }

property() { systemctl show --value --property "$2" "$1"; }

# Links and programs of the kinds that hipleak uses, and systemd does not.
probes() {
    bpftool --json link | jq -c '.[] | select(.type != "cgroup" and .type != "tracing")'
    bpftool --json prog | jq -c '.[] | select(.type == "kprobe" or .type == "raw_tracepoint")'
}

no_probes() { [ -z "$(probes)" ]; }

# Starts trainer.service: alice leaks signals, with ROCm in a home that only she can enter.
start_leaker() {
    id alice || useradd --create-home alice
    chmod 700 /home/alice
    install -D --owner=alice --mode=600 --target-directory=/home/alice/rocm "$HSA" "$HIP"
    systemd-run --unit=trainer --uid=alice --setenv=ROCM_LIBRARY_PATH \
        --setenv=OWN_LIBRARIES=/home/alice/rocm \
        /job/guest/workload signal-leak -n 100000000 -r "$1"
    eventually grep -q /home/alice/rocm/libhsa "/proc/$(leaker)/maps"
}

leaker() { property trainer MainPID; }

# The labels of the leaker's signals, as a pattern for `metric`.
signals() { echo "\\{.*pid=\"$(leaker)\".*resource=\"hsa_signal\""; }

leaker_is_counted() {
    eventually metric "process_info\\{.*pid=\"$(leaker)\".*unit=\"trainer.service\""
    eventually metric_over "acquired_total$(signals)" 100
}

# hipleak report, with the arguments given, must name the workload's leaking function.
names_caller() {
    "$@" report "$(leaker)" --format json | jq --exit-status '.resources[]
        | select(.resource == "hsa_signal") | any(.sites[0].frames[]; .function == "signal_leak")'
}

counts_fault() {
    local device='<3>amdgpu 0000:03:00.0: amdgpu:' pid
    pid=$(leaker)
    echo "$device [gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)" >/dev/kmsg
    echo "$device  in process workload pid $pid thread workload pid $pid" >/dev/kmsg
    eventually metric_is 'gpu_faults_total\{kind="page_fault"' 1
}
