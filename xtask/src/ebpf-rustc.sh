#!/bin/sh
# Wraps rustc while the probes are built. Cargo derives `-C metadata`, and with it every mangled
# name, from the absolute path of each crate outside the probes' own folder. Naming the package
# instead makes the object the same in every checkout.
for argument; do
    shift
    case $argument in metadata=*) argument=metadata=$CARGO_PKG_NAME-$CARGO_PKG_VERSION ;; esac
    set -- "$@" "$argument"
done
exec "$@"
