#!/bin/bash
# Fetches a Debian root with this release of Slurm into CACHE/RELEASE, if it is not there yet. A small root runs a
# cluster and no more. A full one also has the programs that the tests run beside it.
#
# Usage, as root: setup-root.sh CACHE RELEASE small|full
set -euo pipefail
root=$1/$2 release=$2 size=$3

declare -A suites=([22.05]=bookworm [24.11]=trixie [26.05]=forky)
[[ ${suites[$release]-} ]] || { echo "There is no root for Slurm $release; name one of ${!suites[*]}." >&2; exit 1; }

packages="slurmd slurmctld slurm-client libslurm-dev munge procps mount iproute2 socat openssh-server openssh-client"
# Slurm's plugin for NVML is unpacked and not installed, because it would pull in NVIDIA's driver.
only_unpacked=
if [[ $size == full ]]; then
    packages+=" systemd dbus kmod slurmdbd mariadb-server-core mariadb-client-core slurmrestd"
    # Debian has no NVML plugin for 26.05.
    if [[ $release != 26.05 ]]; then only_unpacked="slurm-wlm-nvml-plugin"; fi
    # The tests that one release is enough for run on 24.11.
    if [[ $release == 24.11 ]]; then
        packages+=" logrotate promtool rpm dnf patchelf openmpi-bin libpam-slurm-adopt lua5.1 lua5.3 lua5.4"
    fi
fi

recipe=$(cksum <<<"$packages $only_unpacked")
[[ $(cat "$root/.recipe" 2>/dev/null) != "$recipe" ]] || exit 0
echo "Fetching Slurm $release (Debian ${suites[$release]}) into $root"
DOWNLOAD=$only_unpacked "$(dirname "$0")/bootstrap.sh" "$root" "${suites[$release]}" --variant=apt \
    --components=main,contrib --include="$packages" --dpkgopt='path-exclude=/usr/share/doc/*'
chroot "$root" dpkg-query -W slurmd | grep -q "\s$release" ||
    { echo "Debian ${suites[$release]} no longer has Slurm $release." >&2; exit 1; }
if [[ $only_unpacked ]]; then
    mv "$root"/unpacked/usr/lib/*/slurm-wlm/gpu_nvml.so "$root"/usr/lib/*/slurm-wlm
    rm -r "$root/unpacked"
fi
echo "$recipe" >"$root/.recipe"
