#!/bin/bash
# From an array task in unprivileged Apptainer to a page, its report and a drained node.
# shellcheck source-path=SCRIPTDIR
. ./fleet.sh

installs() {
    name_node
    dpkg --install /dist/hipleak_*.deb
    cat >/etc/hipleak/web.yml <<END
tls_server_config: {cert_file: $CERT, key_file: $KEY}
basic_auth_users: {${PASSWORD%:*}: $PASSWORD_HASH}
END
    cat >>/etc/hipleak/hipleak.env <<END
HIPLEAK_WEB_LISTEN_ADDRESS=:10477
HIPLEAK_WEB_CONFIG_FILE=/etc/hipleak/web.yml
HIPLEAK_WEB_REPORTS=true
HIPLEAK_WEB_EXTERNAL_URL=https://$NODE:10477
END
    systemctl restart hipleak
}

node_is() { [ "$(sinfo --noheader --Node --format=%T)" = "$1" ]; }

starts_slurm() {
    cat >/etc/slurm/slurm.conf <<END
ClusterName=guest
SlurmctldHost=$NODE
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
HealthCheckProgram=/usr/libexec/hipleak/drain-node
HealthCheckInterval=30
NodeName=$NODE CPUs=1 RealMemory=2000
PartitionName=gpu Nodes=$NODE Default=YES
END
    echo ConstrainRAMSpace=yes >/etc/slurm/cgroup.conf
    systemctl start munge slurmctld slurmd
    eventually node_is idle
    sinfo --version | note
}

builds_image() {
    lay_out_container /tmp/leaker
    apptainer build --mksquashfs-args '-noI -noD -noF' /opt/leaker.sif /tmp/leaker
    # udev would do this.
    chmod 666 /dev/fuse
    apptainer --version | note
}

is_running() { [ "$(squeue --noheader --format=%T)" = RUNNING ]; }

submits() {
    useradd --create-home alice
    runuser -u alice -- sbatch --chdir=/home/alice --array=7 --mem=$MEMORY_MIB --wrap "exec apptainer exec \
        --bind $ROCM_LIBRARIES:/rocm --env ROCM_LIBRARY_PATH=$CONTAINER_LIBRARY_PATH /opt/leaker.sif workload ${LEAK[*]}"
    eventually is_running
    squeue --noheader --format='%i of %u' | note
    PATIENCE=120 eventually grep start /home/alice/slurm-1_7.out
}

drains() {
    eventually node_is draining
    kernel_killed_nothing
    is_running
    sinfo --noheader --format=%E | grep '^hipleak: .*1_7' | note
}

resumes() {
    scancel 1_7
    eventually node_is idle
}

step "the .deb installs, with TLS, a password and reports" installs
step "Prometheus scrapes it" start_pager /usr/share/hipleak/alerts.yml
step "Slurm starts, with the recipe as its health check" starts_slurm
step "Apptainer builds an image" builds_image
step "a user's array task runs it, with five minutes to live" submits
step "the node is drained before the kernel kills the task" drains
step "one page names the task, its user, the layer and the caller" \
    paged_once '.hpc_job == "1_7" and .hpc_user == "alice"'
step "its link opens the report over TLS" link_opens_report
step "the node is resumed once the task has gone" resumes
