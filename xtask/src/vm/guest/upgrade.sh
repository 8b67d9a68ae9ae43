#!/bin/bash
# An earlier release's .deb is upgraded to this one in mid-leak.
# shellcheck source-path=SCRIPTDIR
. ./lib.sh

settings=/etc/hipleak/hipleak.env
export PORT=10478
PATIENCE=600

installs_earlier() {
    dpkg --install /opt/earlier.deb
    printf 'HIPLEAK_WEB_LISTEN_ADDRESS=127.0.0.1:%s\nHIPLEAK_SENSITIVITY=high\n' $PORT >>$settings
    cp $settings /run/settings
    systemctl restart hipleak
    useradd --groups hipleak olive
    hipleak --version | tee /run/earlier | note
}

calls_leak() {
    start_leaker 1000
    eventually metric_is "leak_state$(signals)" 2
    eventually names_caller hipleak
}

# What a report must keep, whatever a release adds to it.
stored_report() {
    runuser -u olive -- hipleak report "$(cat /run/ended)" --format json | jq --exit-status '
        .resources[] | select(.resource == "hsa_signal")
        | [.state, .acquired, .history, [.sites[0].frames[].function]]'
}

stores_report() {
    leaker >/run/ended
    systemctl stop trainer
    eventually metric_is ended_leaking_total 1
    eventually stored_report >/run/report
}

upgrades() {
    dpkg --force-confold --install /dist/hipleak_*.deb
    [ "$(hipleak --version)" != "$(cat /run/earlier)" ]
    cmp "/proc/$(property hipleak MainPID)/exe" /usr/bin/hipleak
    hipleak --version | note
}

keeps_verdict() {
    local first
    first=$(eventually metric "leak_state$(signals)")
    [ "$first" = 2 ]
    { hipleak check trainer.service || [ $? -ne 4 ]; } | grep -E 'leaking|critical' | note
}

keeps_report() { stored_report | cmp - /run/report; }

step "the earlier .deb installs, and takes two settings" installs_earlier
step "it calls a leak" calls_leak
step "that process ends, and leaves a report" stores_report
step "it calls a second leak" calls_leak
step "this .deb installs over it, and its daemon takes over" upgrades
step "the first scrape of the leaker, on the port that was set, still says leaking" keeps_verdict
step "the settings are as they were" cmp $settings /run/settings
step "an operator reads the stored report, with the same history and stack" keeps_report
step "the live leak's caller is named" eventually names_caller hipleak
