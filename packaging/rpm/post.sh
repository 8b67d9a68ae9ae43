#!/bin/sh
systemd-sysusers hipleak.conf
# $1 is the number of versions installed. The site's presets decide whether a new unit is enabled.
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset hipleak.service >/dev/null 2>&1 || true
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
