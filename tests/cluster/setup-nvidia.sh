#!/bin/bash
# Fetches NVIDIA's own NVML, nvidia-smi and MPS programs into CACHE/nvidia/DRIVER, if they are not there yet. That
# folder can be copied over a root. The packages are only unpacked, because they would pull in a kernel module.
#
# Usage, as root: setup-nvidia.sh CACHE 535|550
set -euo pipefail
driver=$2 folder=$1/nvidia/$2 fetched=$1/nvidia/$2.fetched

declare -A suites=([535]=bookworm [550]=trixie)

[[ ! -e $folder/usr/bin/nvidia-cuda-mps-control ]] || exit 0
echo "Fetching NVML $driver (Debian ${suites[$driver]}) into $folder"
mkdir -p "$1/nvidia"
DOWNLOAD="libnvidia-ml1 nvidia-smi nvidia-cuda-mps" "$(dirname "$0")/bootstrap.sh" "$fetched" "${suites[$driver]}" \
    --variant=extract --components=main,non-free --include=base-files
library=$(find "$fetched/unpacked" -type f -name "libnvidia-ml.so.$driver.*")
[[ $library ]] || { echo "Debian ${suites[$driver]} no longer has driver $driver." >&2; exit 1; }
install -D "$library" "$fetched/layer/usr/lib/libnvidia-ml.so.1"
find "$fetched/unpacked" -type f -name nvidia-smi -perm -100 -exec install -D -t "$fetched/layer/usr/local/bin" {} +
(cd "$fetched/unpacked" && cp --parents usr/bin/nvidia-cuda-mps-control usr/sbin/nvidia-cuda-mps-server ../layer)
rm -rf "$folder"
mv "$fetched/layer" "$folder"
rm -rf --one-file-system "$fetched"
