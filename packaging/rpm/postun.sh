#!/bin/sh
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    # $1 is the number of versions left: 1 after an upgrade.
    if [ "$1" -ge 1 ]; then
        systemctl try-restart hipleak.service || true
    fi
fi
