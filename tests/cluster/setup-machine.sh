#!/bin/bash
# Fetches what the virtual machines need into CACHE, if it is not there yet. Nothing is installed on the host.
#
# Usage, as root: setup-machine.sh emulator CACHE x86_64|aarch64    qemu and a kernel
#                 setup-machine.sh disk CACHE RELEASE               a disk with that release's root, for that kernel
set -euo pipefail
cache=$2

declare -A debian_arch=([x86_64]=amd64 [aarch64]=arm64)
declare -A qemu=([x86_64]=qemu-system-x86 [aarch64]=qemu-system-arm)
SPARE_MEGABYTES=400

# Unpacks Debian's packages and those that they depend on: extract FOLDER ARCH PACKAGES
extract() {
    local folder=$1 recipe="$2 $3"
    [[ $(cat "$folder/.recipe" 2>/dev/null) != "$recipe" ]] || return 0
    echo "Fetching $3 into $folder"
    "$(dirname "$0")/bootstrap.sh" "$folder" trixie --variant=extract --arch="${debian_arch[$2]}" --include="$3"
    if [[ $3 == linux-image-* ]]; then depmod --basedir "$folder/usr" "$(ls "$folder/usr/lib/modules")"; fi
    echo "$recipe" >"$folder/.recipe"
}

emulator() {
    extract "$cache/qemu" "$(uname -m)" "${qemu[$1]}"
    extract "$cache/kernel" "$1" "linux-image-cloud-${debian_arch[$1]}"
}

# Runs in a mount namespace of its own, so that the root itself gets no modules.
write_disk() {
    local root=$1 kernel=$2 disk=$3 megabytes
    mount --bind "$kernel/usr/lib/modules" "$root/usr/lib/modules"
    megabytes=$(du -sm "$root" | cut -f1)
    mke2fs -q -t ext4 -O ^has_journal -d "$root" "$disk" "$((megabytes * 5 / 4 + SPARE_MEGABYTES))M" >/dev/null
}

disk() {
    local root=$cache/$1 disk=$cache/$1.disk kernel=$cache/kernel
    [[ ! $disk -nt $root/.recipe || ! $disk -nt $kernel/.recipe ]] || return 0
    mkdir -p "$root/usr/lib/modules"
    rm -f "$disk.new"
    unshare --mount bash -ec 'write_disk "$@"' - "$root" "$kernel" "$disk.new"
    mv "$disk.new" "$disk"
}

export -f write_disk
export SPARE_MEGABYTES
"$1" "$3"
