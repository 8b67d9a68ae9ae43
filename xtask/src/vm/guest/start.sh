#!/bin/bash
# Puts the host's files in place and runs the job. Its output goes to the second serial port,
# and its exit status to the third.

prepare() {
    local place module
    while read -r place; do
        mkdir -p "$(dirname "$place")"
        if [ -d "/job/shares$place" ]; then mkdir -p "$place"; else touch "$place"; fi
        mount --bind "/job/shares$place" "$place" || return
    done </job/shares.txt
    for module in /opt/modules/*; do
        [ ! -e "$module" ] || insmod "$module" || return
    done
}

export HOME=/root LANG=C.UTF-8 PATH=$PATH:/job/guest
cd /job/guest || exit
stty --file=/dev/ttyS1 -opost

# Through a file: programs must not see a terminal, and what the job leaves running must not
# hold a pipe open.
touch /run/job.log
{ prepare && bash /job/run.sh; } >>/run/job.log 2>&1 &
job=$!
tail --follow --lines=+1 --pid=$job /run/job.log >/dev/ttyS1
wait $job
echo $? >/dev/ttyS2
