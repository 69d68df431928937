#!/bin/bash
# Prints the folder in which the Slurm under PREFIX looks for plugins, or nothing if that is not certain. A plugin in
# any other folder stops sbatch and slurmd once it is required, so a folder's name alone is never taken as evidence.
#
# Usage: plugin-folder.sh PREFIX
set -euo pipefail
shopt -s nullglob
prefix=${1%/}
library_folders=("$prefix"/lib64 "$prefix"/lib "$prefix"/lib/*-linux-*)

# Slurm cannot start without its own plugins, so their folder is searched even if Slurm was moved after it was built.
folders_with_slurms_plugins() {
    local parent plugin
    for parent in "${library_folders[@]}"; do
        for plugin in "$parent"/slurm*/auth_*.so; do
            dirname "$plugin"
        done
    done
}

paths_named_slurm() {
    LC_ALL=C grep -azxE '/[[:print:]]*/slurm[[:alnum:]._-]*' "$1" | tr '\0' '\n' || true
}

# The default of PluginDir is compiled into libslurm, and lies beside it unless the library was moved.
compiled_in_folders() {
    local parent folder
    for parent in "${library_folders[@]}"; do
        [[ -f $parent/libslurm.so ]] || continue
        paths_named_slurm "$parent/libslurm.so" | while IFS= read -r folder; do
            if [[ ${folder%/*} -ef $parent ]]; then
                echo "$folder"
            fi
        done
    done
}

# Copies a list of folders, keeping the first name of each: lib64 is often a link to lib.
distinct() {
    local folder real
    local -A seen=()
    while IFS= read -r folder; do
        real=$(realpath -m "$folder")
        [[ ${seen[$real]:-} ]] || echo "$folder"
        seen[$real]=yes
    done
}

is_one() {
    [[ $1 && $1 != *$'\n'* ]]
}

folders=$(folders_with_slurms_plugins | distinct)
if ! is_one "$folders"; then
    folders=$(compiled_in_folders | distinct)
fi
if is_one "$folders"; then
    echo "$folders"
fi
