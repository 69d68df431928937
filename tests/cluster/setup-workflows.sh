#!/bin/bash
# Fetches the workflow tools of the user guide into CACHE/workflows, if they are not there yet. That folder can be
# copied over the root of Slurm 24.11, whose Python they are for.
#
# Usage, as root: setup-workflows.sh CACHE
set -euo pipefail
cache=$1 folder=$1/workflows
tools=(submitit==1.5.4 dask-jobqueue==0.9.0 snakemake==9.13.7 snakemake-executor-plugin-slurm==1.8.0)

[[ $(cat "$folder/.recipe" 2>/dev/null) != "${tools[*]}" ]] || exit 0
echo "Fetching ${tools[*]} into $folder"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
version=$(chroot "$cache/24.11" python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
python3 -m venv "$scratch/venv"
pip=("$scratch/venv/bin/pip" --quiet --disable-pip-version-check)
# For another Python than its own, pip takes only wheels. Snakemake needs this package, which has none.
"${pip[@]}" wheel --wheel-dir "$scratch/wheels" connection-pool
rm -rf "$folder"
"${pip[@]}" install --python-version "$version" --only-binary :all: --find-links "$scratch/wheels" --no-compile \
    --target "$folder/usr/local/lib/python$version/dist-packages" "${tools[@]}"
echo "${tools[*]}" >"$folder/.recipe"
