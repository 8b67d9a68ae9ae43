#!/bin/sh
# $1 is the number of versions that will be left: 0 on removal, 1 on upgrade.
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable hipleak.service >/dev/null 2>&1 || true
    if [ -d /run/systemd/system ]; then
        systemctl stop hipleak.service || true
    fi
fi
