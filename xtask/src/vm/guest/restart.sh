#!/bin/bash
# The recipe that restarts a unit.
# shellcheck source-path=SCRIPTDIR
. ./fleet.sh

installs() {
    dpkg --install /dist/hipleak_*.deb
    [ -z "$(systemctl list-timers --all --no-legend "hipleak*")" ]
}

guards() {
    daemon "$1" --setenv=ROCM_LIBRARY_PATH --property=MemoryMax=${MEMORY_MIB}M workload "${@:2}"
    systemctl enable --now "hipleak-restart@$1.timer"
    property "$1" MainPID >"/run/$1.first"
}

is_first() { [ "$(property "$1" MainPID)" = "$(cat "/run/$1.first")" ]; }

restarts_leaker() {
    eventually not is_first trainer
    kernel_killed_nothing
    eventually systemctl is-active trainer
    journalctl --quiet --unit=hipleak-restart@trainer -o cat | grep Restarting | note
}

leaves_the_rest() {
    property trainer MainPID >/run/trainer.first
    systemctl start hipleak-restart@trainer
    is_first trainer
    is_first server
    [ -z "$(journalctl --quiet --unit=hipleak-restart@server.service)" ]
}

step "the .deb installs, and enables no recipe" installs
step "a healthy service starts, with the timer" guards server signal-churn -n 100000000 -r 10
step "so does one that has five minutes to live" guards trainer "${LEAK[@]}"
step "the leaker is restarted before the kernel kills it" restarts_leaker
step "its successor and the healthy one are left alone, with nothing logged" leaves_the_rest
