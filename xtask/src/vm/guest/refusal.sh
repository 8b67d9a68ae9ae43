#!/bin/bash
# On a kernel where hipleak cannot work, it must say so, and name the cause given as $1.
# shellcheck source-path=SCRIPTDIR
. ./lib.sh

cause=$1

fails_with_cause() {
    local status=0
    timeout 120 hipleak "$1" >/run/message 2>&1 || status=$?
    cat /run/message
    [ $status -eq 1 ]
    grep -iF "$cause" /run/message | note
}

serve_refuses() {
    fails_with_cause serve
    [ "$(wc -l </run/message)" -eq 1 ]
    eventually no_probes
}

step "hipleak serve exits 1, with one message that names the cause" serve_refuses
step "so does hipleak doctor" fails_with_cause doctor
