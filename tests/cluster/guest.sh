#!/bin/bash
# The first process of a virtual machine that machine.sh started. Sets up the cgroups, runs the test and powers off.
set -euo pipefail
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
{ read -r release && read -r cgroups && read -r test; } </mnt/order

run_test() {
    local loader=()
    if [[ $(ls /mnt/lib) ]]; then loader=(/mnt/lib/ld-linux-* --library-path /mnt/lib); fi
    CLUSTER_LOGS=1 GPU_MODE_TEST_IN_MACHINE=$test GPU_MODE_TEST_REPOSITORY=/mnt/repository \
        GPU_MODE_TEST_CACHE=/mnt/cache CARGO_TARGET_DIR=/mnt/target "${loader[@]}" /mnt/scenarios 2>&1 |
        cat >/dev/console || true
    # Setting a terminal waits until its output has been sent.
    stty -F /dev/console sane
    echo b >/proc/sysrq-trigger
    sleep infinity
}

# The test makes its usual sandbox, as on a host that has cgroup v1.
boot_with_v1() {
    local kind
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    ln -s /proc/self/fd /dev/fd
    for folder in /tmp /sys/fs/cgroup; do mount -t tmpfs tmpfs "$folder"; done
    for kind in devices freezer; do
        mkdir "/sys/fs/cgroup/$kind"
        mount -t cgroup -o "$kind" cgroup "/sys/fs/cgroup/$kind"
    done
    run_test
}

# The machine itself is the node, and systemd starts the test.
boot_with_v2() {
    echo n1 >/etc/hostname
    # With no id, systemd takes this for a first boot and enables every unit.
    echo 5e1a7ed0000000000000000000000001 >/etc/machine-id
    rm -rf /etc/systemd/system/*.wants
    # These would only take the console, or time.
    for unit in getty.target ldconfig.service systemd-{journal-catalog-update,binfmt,logind}.service; do
        ln -s /dev/null "/etc/systemd/system/$unit"
    done
    cat >/etc/systemd/system/scenario.service <<UNIT
[Unit]
Wants=multi-user.target dbus.service
After=multi-user.target dbus.service
[Service]
ExecStart=$0 --run-test
TasksMax=infinity
UNIT
    exec /usr/lib/systemd/systemd --unit=scenario.service --show-status=no
}

if [[ ${1-} == --run-test ]]; then run_test; fi
mkdir -p "/mnt/cache/$release"
mount --bind / "/mnt/cache/$release"
"boot_with_$cgroups"
