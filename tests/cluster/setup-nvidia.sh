#!/bin/bash
# Fetches NVIDIA's own NVML, nvidia-smi and MPS programs into CACHE/nvidia, if they are not there yet. Each driver gets
# a folder that can be copied over a root. The packages are only unpacked, because they would pull in a kernel module.
#
# Usage, as root: setup-nvidia.sh CACHE
set -euo pipefail
cache=$1/nvidia

declare -A suites=([535]=bookworm [550]=trixie)

fetch_driver() {
    local driver=$1 folder=$cache/$1 fetched=$cache/$1.fetched deb library
    [[ ! -e $folder/usr/bin/nvidia-cuda-mps-control ]] || return 0
    echo "Fetching NVML $driver (Debian ${suites[$driver]}) into $folder"
    # shellcheck disable=SC2016
    "$(dirname "$0")/bootstrap.sh" "$fetched" "${suites[$driver]}" --variant=extract \
        --components=main,non-free --include=base-files \
        --extract-hook='cd "$1" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download libnvidia-ml1 nvidia-smi nvidia-cuda-mps'
    for deb in "$fetched"/*.deb; do dpkg-deb -x "$deb" "$fetched/unpacked"; done
    library=$(find "$fetched/unpacked" -type f -name "libnvidia-ml.so.$driver.*")
    [[ $library ]] || { echo "Debian ${suites[$driver]} no longer has driver $driver." >&2; exit 1; }
    install -D "$library" "$fetched/layer/usr/lib/libnvidia-ml.so.1"
    find "$fetched/unpacked" -type f -name nvidia-smi -perm -100 -exec install -D -t "$fetched/layer/usr/local/bin" {} +
    (cd "$fetched/unpacked" && cp --parents usr/bin/nvidia-cuda-mps-control usr/sbin/nvidia-cuda-mps-server ../layer)
    rm -rf "$folder"
    mv "$fetched/layer" "$folder"
    rm -rf --one-file-system "$fetched"
}

mkdir -p "$cache"
fetchers=()
for driver in "${!suites[@]}"; do
    fetch_driver "$driver" &
    fetchers+=($!)
done
for fetcher in "${fetchers[@]}"; do wait "$fetcher"; done
