#!/bin/bash
# Runs one end-to-end test in a virtual machine that has the cgroups it needs, and prints the machine's console. The
# machine has no network, and nothing that it writes is kept.
#
# Usage, as root: machine.sh ARCH CACHE STAGE PROGRAM SCRATCH RELEASE v1|v2 TEST
# PROGRAM is the test program, built for ARCH. guest.sh takes over inside.
set -euo pipefail
arch=$1 cache=$2 stage=$3 program=$4 scratch=$5 release=$6 cgroups=$7 test=$8
repository=$(realpath "$(dirname "$0")/../..")
host_arch=$(uname -m)
TIME_LIMIT_SECONDS=1200

# The guest finds all this under /mnt.
pack_payload() {
    local payload=$scratch/payload
    mkdir -p "$payload"/{repository/tests,target/stage,lib,cache}
    cp -r "$repository"/{README.md,config,docs,packaging} "$payload/repository"
    cp -r "$repository/tests/cluster" "$payload/repository/tests"
    cp -r "$stage"/{tools,own-nvml,"$release"} "$payload/target/stage"
    cp -r "$cache/nvidia" "$payload/cache"
    cp "$program" "$payload/scenarios"
    # A program built here may need a newer C library than the guest's.
    if [[ $arch == "$host_arch" ]]; then
        ldd "$program" | grep -o '/[^ ]*' | xargs cp -L -t "$payload/lib"
    fi
    printf '%s\n' "$release" "$cgroups" "$test" >"$payload/order"
    tar -C "$payload" -cf "$scratch/payload.tar" .
}

# /dev/kvm can be there on a host that cannot nest virtual machines.
has_kvm() {
    [[ $arch == "$host_arch" && -e /dev/kvm ]] && grep -Eqw 'vmx|svm' /proc/cpuinfo
}

case $arch in
x86_64) board=(-machine q35) emulated_cpu=qemu64 console=ttyS0 ;;
aarch64) board=(-machine virt) emulated_cpu=cortex-a72 console=ttyAMA0 ;;
esac
if has_kvm; then board+=(-accel kvm -cpu host); else board+=(-accel tcg -cpu "$emulated_cpu"); fi

kernel_options="root=/dev/nvme0n1 rw console=$console loglevel=1 panic=-1 mitigations=off cryptomgr.notests"
if [[ $cgroups == v2 ]]; then kernel_options+=" cgroup_no_v1=all"; fi
# The two disks are of two kinds, because the names of two of one kind race.
first_steps="mount -t devtmpfs dev /dev && modprobe -a virtio_pci virtio_blk && mount -t tmpfs tmpfs /mnt"
first_steps+=" && tar -xf /dev/vda -C /mnt && exec /mnt/repository/tests/cluster/guest.sh"

# The guest's users must be able to run what is copied for them.
umask 022
pack_payload
qemu=$cache/qemu
libraries=$qemu/usr/lib/$host_arch-linux-gnu
export QEMU_MODULE_DIR=$libraries/qemu TMPDIR=$scratch
exec setpriv --pdeathsig TERM timeout --foreground "$TIME_LIMIT_SECONDS" \
    "$libraries"/ld-linux-*.so.? --library-path "$libraries" "$qemu/usr/bin/qemu-system-$arch" \
    -L "$qemu/usr/share/qemu" -L "$qemu/usr/share/seabios" "${board[@]}" -m 1024 \
    -nodefaults -no-user-config -nic none -display none -serial stdio -no-reboot \
    -drive "if=none,id=root,format=raw,snapshot=on,file=$cache/$release.disk" -device nvme,drive=root,serial=root \
    -drive "if=virtio,format=raw,readonly=on,file=$scratch/payload.tar" \
    -kernel "$cache"/kernel/boot/vmlinuz-* -append "$kernel_options init=/bin/sh -- -c \"$first_steps\"" </dev/null
