#!/bin/bash
# The .deb and its confined unit, from installation to removal.
# shellcheck source-path=SCRIPTDIR
. ./lib.sh

settings=/etc/hipleak/hipleak.env

installs() {
    no_probes
    # A verdict then takes half as many calls, which emulation makes slow.
    mkdir /etc/systemd/system/hipleak.service.d
    printf '[Service]\nEnvironment=HIPLEAK_SENSITIVITY=high\n' \
        >/etc/systemd/system/hipleak.service.d/quick.conf
    dpkg --install /dist/hipleak_*.deb
    systemctl is-active hipleak
    systemctl is-enabled hipleak
    curl --silent --fail http://127.0.0.1:10477/health
    metric_is entry_only 0
}

is_confined() {
    local pid
    pid=$(property hipleak MainPID)
    [ "$(ps -o user= -p "$pid")" = hipleak ]
    # DAC_READ_SEARCH, SYS_PTRACE, SYS_ADMIN, LEASE and SYSLOG.
    grep "^CapEff:.$(printf %016x $((1 << 2 | 1 << 19 | 1 << 21 | 1 << 28 | 1 << 34)))" "/proc/$pid/status"
    LC_ALL=C systemd-analyze security --threshold=35 hipleak | tail -n 1 | note
}

finds_leaker() {
    start_leaker 1000
    leaker_is_counted
    eventually metric_over "process_descriptors\\{.*pid=\"$(leaker)\"" 2
}

calls_leak() {
    eventually metric_is "leak_state$(signals)" 2
    eventually journalctl --quiet --unit=hipleak --priority=warning --grep=hsa_signal -o cat | note
    not journalctl --unit=hipleak --grep='^<[0-7]>|\x1b'
}

operator_reads_report() {
    useradd --groups hipleak olive
    runuser -u olive -- hipleak status | grep trainer.service
    eventually names_caller runuser -u olive -- hipleak
}

others_are_refused() {
    not runuser -u alice -- hipleak report "$(leaker)" 2>/run/refusal
    grep -i group /run/refusal | note
}

passes_doctor() {
    hipleak doctor >/run/findings
    grep -F /home/alice/rocm/ /run/findings | note
    not grep 'lacks.* hsa_signal_create' /run/findings
}

doctor_asks_for_root() {
    not runuser -u alice -- hipleak doctor >/run/findings
    grep ^FAIL /run/findings | tee /run/failures | note
    [ "$(grep -c . /run/failures)" = 1 ]
    grep sudo /run/failures
}

restarted_since() { [ "$(property hipleak MainPID)" != "$1" ] && systemctl is-active hipleak; }

watchdog_restarts() {
    local pid level
    start_leaker 100
    leaker_is_counted
    pid=$(property hipleak MainPID)
    [ "$(property hipleak NRestarts)" = 0 ]
    level=$(metric "outstanding_objects$(signals)")
    kill -STOP "$pid"
    eventually restarted_since "$pid"
    journalctl --unit=hipleak --grep='Watchdog timeout'
    leaker_is_counted
    eventually reads_pool "$level"
}

# Signals made before the restart can only be known from the leaker's memory.
reads_pool() {
    local outstanding
    outstanding=$(metric "outstanding_objects$(signals)")
    [ $((outstanding - $(metric "acquired_total$(signals)"))) -gt $(($1 / 2)) ]
}

# A process that ended while leaking leaves its report in the state folder.
upgrades() {
    local ended pid
    ended=$(leaker)
    systemctl stop trainer
    eventually metric_is ended_leaking_total 1
    # Every other line is switched on too, with the value that it shows.
    sed -i 's/^#HIPLEAK_/HIPLEAK_/; s/:10477$/:10478/' $settings

    dpkg-deb --raw-extract /dist/hipleak_*.deb /tmp/next
    sed -i 's/^Version: .*/&+next/' /tmp/next/DEBIAN/control
    echo '# A new option.' >>/tmp/next$settings
    dpkg-deb -Znone --build /tmp/next /tmp/next.deb
    pid=$(property hipleak MainPID)
    dpkg --force-confold --install /tmp/next.deb

    restarted_since "$pid"
    PORT=10478 metric_is ready 1
    runuser -u olive -- hipleak report "$ended" | grep hsa_signal
}

removes() {
    not no_probes
    dpkg --remove hipleak
    eventually no_probes
    systemctl is-active trainer
    [ -e $settings ]
    [ -d /var/lib/hipleak ]
}

bad_setting_stops_it() {
    echo HIPLEAK_INTERVAL=soon >>$settings
    dpkg --force-confold --install /tmp/next.deb
    [ "$(property hipleak SubState)" = failed ]
    eventually journalctl --quiet --unit=hipleak --grep=soon -o cat | note
}

purges() {
    dpkg --purge hipleak
    [ ! -e /etc/hipleak ]
    [ ! -e /var/lib/hipleak ]
}

step "the .deb installs, and its unit becomes ready" installs
step "the unit has its own user, five capabilities and a score of 3.5 or lower" is_confined
step "a user's service, with ROCm in a private home, shows under its unit" finds_leaker
step "an amdgpu fault in the kernel log is counted" counts_fault
step "the leak is called, and logged as a warning" calls_leak
step "a member of the group hipleak gets a report that names the caller" operator_reads_report
step "other users get none" others_are_refused
step "an upgrade restarts it, and keeps settings and state" upgrades
export PORT=10478
step "the watchdog restarts a frozen daemon, which finds the level again" watchdog_restarts
step "hipleak doctor passes, and lists the user's libraries" passes_doctor
step "without privileges it asks for them, and blames nothing else" doctor_asks_for_root
step "removal leaves no probe, and the traced process running" removes
step "a wrong setting stops it with a message, not a restart loop" bad_setting_stops_it
step "purging leaves no settings or state" purges
