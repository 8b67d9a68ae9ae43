#!/bin/bash
# The .rpm, the tarball and the container image, with the commands of docs/install.md.
# shellcheck source-path=SCRIPTDIR
. ./lib.sh

# Debian's rpm knows nothing of the packages that dpkg installed.
rpm() { command rpm --nodeps "$@"; }

rpm_installs() {
    rpm --install /dist/hipleak-*.rpm
    systemctl enable --now hipleak
    leaker_is_counted
}

rpm_upgrades() {
    echo HIPLEAK_WEB_LISTEN_ADDRESS=127.0.0.1:10478 >>/etc/hipleak/hipleak.env
    rpm --upgrade --force /dist/hipleak-*.rpm
    PORT=10478 metric_is ready 1
}

rpm_erases() {
    rpm --erase hipleak
    eventually no_probes
    [ ! -e /usr/bin/hipleak ]
    [ ! -L /etc/systemd/system/multi-user.target.wants/hipleak.service ]
    userdel hipleak
    rm -r /var/lib/hipleak
}

tarball_installs() {
    tar -xf /dist/hipleak-*.tar.gz -C /usr/local --strip-components=1 --no-overwrite-dir
    systemd-sysusers
    install -D -m 644 /usr/local/share/hipleak/hipleak.env /etc/hipleak/hipleak.env
    systemctl enable --now hipleak
    leaker_is_counted
    systemctl disable --now hipleak
    rm -r /var/lib/hipleak
}

images_agree() {
    local images settings='.[0].Config | [.Entrypoint, .Cmd, (.Env | sort), .ExposedPorts]'
    podman load --input /dist/hipleak-*-image.tar
    podman build --network=host -t built /dist
    podman tag "$(podman images --quiet localhost/hipleak)" hipleak
    images=$(for image in hipleak built; do podman inspect $image | jq -c "$settings"; done)
    [ "$(uniq <<<"$images" | wc -l)" = 1 ]
}

# The options are those that the DaemonSet asks of its runtime.
container_works() {
    mkdir /var/lib/hipleak
    podman run --detach --name hipleak --privileged --pid=host --cgroupns=host --network=host \
        --read-only --volume /:/host:ro,rslave --volume /var/lib/hipleak:/var/lib/hipleak hipleak
    leaker_is_counted
    counts_fault
    eventually names_caller podman exec hipleak hipleak
    podman stop --time 90 hipleak
    [ "$(podman wait hipleak)" = 0 ]
    eventually no_probes
}

step "the checksums match" env --chdir=/dist sha256sum --check SHA256SUMS
step "a leaking service starts" start_leaker 200
step "the .rpm installs, and counts the leaker" rpm_installs
step "installing it again restarts the unit, and keeps the settings" rpm_upgrades
step "erasing it leaves no probe" rpm_erases
step "the tarball installs in /usr/local, and counts the leaker" tarball_installs
step "the image loads, and the Containerfile builds its like" images_agree
step "its container counts the leaker and a fault, and names the caller" container_works
