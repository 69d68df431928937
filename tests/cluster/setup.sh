#!/bin/bash
# Fetches what the test cluster needs into CACHE, if it is not there yet: a Debian root for each Slurm release, and
# NVIDIA's nvidia-smi for our own simulated NVML. The host gets build tools, and no Slurm.
#
# Usage, as root: setup.sh CACHE RELEASE...
set -euo pipefail
cache=$1
shift

declare -A suites=([22.05]=bookworm [24.11]=trixie [26.05]=forky)
host_packages=(binutils debian-archive-keyring dpkg-dev e2fsprogs g++ git iproute2 kmod libclang-dev lua-check
    mmdebstrap python3-venv rpm shellcheck util-linux-extra)
every_root=(slurmd slurmctld slurm-client libslurm-dev munge procps mount iproute2 socat logrotate rpm systemd dbus kmod
    openssh-server openssh-client slurmdbd mariadb-server-core mariadb-client-core slurmrestd curl)
# Tests that one release is enough for run on 24.11. In forky, pivot_root has left util-linux.
declare -A extra_packages=([24.11]="dnf patchelf openmpi-bin libpam-slurm-adopt lua5.1 lua5.3 lua5.4" [26.05]=util-linux-extra)

require_debian() {
    grep -sqx ID=debian /etc/os-release && return
    echo "The test cluster needs a Debian host; run it in a Debian virtual machine." >&2
    exit 1
}

install_host_packages() {
    local package missing=()
    for package in "${host_packages[@]}"; do
        [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed" ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Runs inside the new root. These packages are unpacked, not installed: they would pull in a driver or a service.
# The rest of /tmp is mmdebstrap's: without its apt configuration there, it would clean the host's apt instead.
# shellcheck disable=SC2016
unpack='
    mkdir /tmp/fetched && cd /tmp/fetched
    apt-get download nvidia-smi prometheus || true
    apt-get download slurm-wlm-nvml-plugin || true
    for deb in *.deb; do dpkg-deb -x "$deb" unpacked; done
    find unpacked -type f \( -name nvidia-smi -o -name promtool \) -perm -100 -exec cp {} /usr/local/bin \;
    find unpacked -name gpu_nvml.so -exec cp {} /usr/lib/*/slurm-wlm \;
    rm -r /tmp/fetched'

make_root() {
    local release=$1 root=$cache/$1 packages recipe
    packages="${every_root[*]} ${extra_packages[$release]-}"
    recipe=$(cksum <<<"$packages$unpack")
    [[ $(cat "$root/.recipe" 2>/dev/null) != "$recipe" ]] || return 0
    echo "Fetching Slurm $release (Debian ${suites[$release]}) into $root"
    "$(dirname "$0")/bootstrap.sh" "$root" "${suites[$release]}" --variant=apt --components=main,contrib,non-free \
        --include="$packages" --dpkgopt='path-exclude=/usr/share/doc/*' --chrooted-customize-hook="$unpack"
    chroot "$root" dpkg-query -W slurmd | grep -q "\s$release" ||
        { echo "Debian ${suites[$release]} no longer has Slurm $release." >&2; exit 1; }
    echo "$recipe" >"$root/.recipe"
}

require_debian
install_host_packages
mkdir -p "$cache"
makers=()
# The oldest root's nvidia-smi and promtool serve every root.
for release in $(printf '%s\n' 22.05 "$@" | sort -u); do
    make_root "$release" &
    makers+=($!)
done
for maker in "${makers[@]}"; do wait "$maker"; done
for release in "$@"; do
    [[ $release == 22.05 ]] || ln -f "$cache"/22.05/usr/local/bin/{nvidia-smi,promtool} "$cache/$release/usr/local/bin/"
done
