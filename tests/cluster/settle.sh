#!/bin/bash
# Makes the virtual machine in which it runs the node n1, as sandbox.sh does for a sandbox.
#
# Usage, as root: settle.sh LAYER...
set -euo pipefail
[[ ${GPU_MODE_TEST_IN_MACHINE-} ]] || { echo "settle.sh overwrites /etc, and is only for guest.sh's machine." >&2; exit 1; }
[[ ! -e /work ]] || { echo "A virtual machine holds only one cluster; split the test." >&2; exit 1; }
umask 022

copy_to_root() {
    tar -C "$1" -c . | tar -C / -x --no-same-owner --no-same-permissions --no-overwrite-dir --keep-directory-symlink
}

for layer; do copy_to_root "$layer"; done
furnish
# Otherwise the kernel runs modprobe each time that a GPU's device file is opened, which is slow under emulation.
echo >/proc/sys/kernel/modprobe
copy_to_root /nodes/n1
chmod 666 /run/nvml-sim/log
rm -r /nodes/n1 && ln -s .. /nodes/n1
touch /etc/cgroup-hierarchies
systemctl daemon-reload
systemctl start ssh
