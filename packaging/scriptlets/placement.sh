# shellcheck shell=sh
# Part of the plugin package's install script. Debian's Slurm, SchedMD's debs and the RPMs satisfy
# the same dependency but keep their plugins in different folders, and a plugin in the wrong one stops Slurm.

holds_slurms_plugins() {
    ls "$1"/auth_*.so >/dev/null 2>&1
}

# No program of ours is installed yet to read slurm.conf, so any PluginDir line near it counts.
is_in_plugin_dir() {
    grep -Rqsi "^[^#]*PluginDir *=\(.*[\": ]\)\?$1/*\([\":[:space:]]\|\$\)" \
        "$(dirname "${SLURM_CONF:-/etc/slurm/slurm.conf}")" /usr/local/etc /run/slurm/conf
}

# refuse_if_misplaced FOLDER: fails if the package was built for another of those kinds of Slurm than is installed.
refuse_if_misplaced() {
    case $1 in
        /usr/lib64/slurm | /usr/lib/*/slurm | /usr/lib/*/slurm-wlm) ;;
        *) return 0 ;;
    esac
    if holds_slurms_plugins "$1" || is_in_plugin_dir "$1"; then
        return 0
    fi
    for folder in /usr/lib64/slurm /usr/lib/*/slurm /usr/lib/*/slurm-wlm; do
        if holds_slurms_plugins "$folder"; then
            echo "gpu-mode: this package puts the plugin in $1, but Slurm looks in $folder." \
                "Build it against this Slurm, or with SLURM_PLUGIN_DIR=$folder." >&2
            return 1
        fi
    done
}
