#!/bin/bash
# Fetches a Debian root with Slurm 24.11 for aarch64 into CACHE, if it is not there yet. The host cannot run that root's
# programs, so its packages are only unpacked, and what their scripts would have done is done here.
#
# Usage, as root: setup-aarch64.sh CACHE
set -euo pipefail
cache=$1 root=$1/24.11
packages='slurmd,slurmctld,slurm-client,libslurm-dev,munge,procps,mount,iproute2,socat,systemd,dbus,kmod'
packages+=,openssh-server,openssh-client,mawk

# Usage: unpack SUITE FOLDER OPTION...
unpack() {
    "$(dirname "$0")/bootstrap.sh" "$2" "$1" --variant=extract --arch=arm64 --components=main,non-free "${@:3}"
}

# The simulator is made for bookworm's nvidia-smi. Its dependencies would bring in the real driver.
add_nvidia_smi() {
    local other=$cache/nvidia-smi
    DOWNLOAD=nvidia-smi unpack bookworm "$other" --include=base-files
    find "$other/unpacked" -type f -name nvidia-smi -perm -100 -exec install -D -t "$cache/nvidia/535/usr/local/bin" {} +
    rm -rf --one-file-system "$other"
}

add_users() {
    local user id=900
    cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
    cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
    for user in munge slurm messagebus sshd; do
        echo "$user:*:$id:$id::/nonexistent:/usr/sbin/nologin" >>"$root/etc/passwd"
        echo "$user:*:$id:" >>"$root/etc/group"
        id=$((id + 1))
    done
}

# Usage: give_to USER PATH...
give_to() {
    chown -R "$(grep "^$1:" "$root/etc/passwd" | cut -d: -f3,4)" "${@:2}"
}

configure() {
    local program
    mkdir -p "$root/mnt" "$root"/{etc,var/lib,var/log}/munge
    head -c 128 /dev/urandom | install -m 600 /dev/stdin "$root/etc/munge/munge.key"
    chmod 700 "$root"/{etc,var/log}/munge
    give_to munge "$root"/{etc,var/lib,var/log}/munge
    for program in "$root"/usr/sbin/slurm*-wlm; do ln -sf "${program##*/}" "${program%-wlm}"; done
    ln -s mawk "$root/usr/bin/awk"
}

recipe=$(cksum <"$0")
[[ $(cat "$root/.recipe" 2>/dev/null) != "$recipe" ]] || exit 0
echo "Fetching Slurm 24.11 (Debian trixie) for aarch64 into $root"
mkdir -p "$cache"
unpack trixie "$root" --include='?essential' --include="$packages"
add_nvidia_smi
add_users
configure
echo "$recipe" >"$root/.recipe"
