#!/bin/bash
# Runs the probe tests whose names contain one of the arguments. Each must match some test.
set -e
tests=$(/opt/probes --list)
for filter; do
    grep -qF -- "$filter" <<<"$tests" || {
        echo "no probe test matches $filter"
        exit 1
    }
done
exec /opt/probes --include-ignored --test-threads=1 "$@"
