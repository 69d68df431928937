# shellcheck shell=sh
# Part of both packages' removal scripts, for RPM and dpkg. It uses no percent sign, which RPM would expand.

# Prints each plugstack file that requires the plugin, following includes. $2 is a line to pass over.
requiring_files() (
    [ -f "$1" ] && [ "${3:-0}" -lt 8 ] && cd "$(dirname "$1")" || exit 0
    sed 's/#.*//' "$1" | awk 1 | while read -r kind name arguments; do
        case "$kind $name $arguments " in
            *" $2 "*) ;;
            "required gpu_mode.so "* | "required "*"/gpu_mode.so "*) echo "$1" ;;
            "include "*) for file in $name; do requiring_files "$(realpath -sm "$file")" "$2" $((${3:-0} + 1)); done ;;
        esac
    done
)

# values KEY_PATTERN FILE: prints the values of a key of slurm.conf.
values() {
    sed -En "s/^[[:space:]]*($1)[[:space:]]*=[[:space:]]*([^[:space:]#]*).*/\2/Ip" "$2" 2>/dev/null
}

# refuse_if_needed plugin|programs [SLURM_PREFIX]: fails, with the way out, if removing that package would hurt a job.
refuse_if_needed() {
    prefix=${2:-} refused=0 harmless=none
    # A Slurm under a prefix that is gone needs its plugin no more. The folder itself is still there, with the plugin
    # in it, unless RPM hides it from this script, as it may /home and /tmp.
    [ ! -d "$prefix" ] || [ -e "$prefix/bin/sbatch" ] || [ -e "$prefix/sbin/slurmd" ] || return 0
    running=$(sed -n 's/.*"slurm_conf":"\([^"]*\)".*/\1/p' /run/gpu-mode/node.json 2>/dev/null)
    for conf in "${SLURM_CONF:-}" "$prefix/etc/slurm.conf" "$running" /usr/local/etc/slurm.conf \
        /run/slurm/conf/slurm.conf /etc/slurm/slurm.conf; do
        [ ! -f "$conf" ] || break
    done
    stack=$(values PlugStackConfig "$conf" | tail -n 1)
    stack=${stack:-$(dirname "$conf")/plugstack.conf}

    if grep -qs '"job_id"' /run/gpu-mode/ledger.json; then
        refuse "a job holds GPUs that must be put back. Wait for it, or run: gpu-mode restore --all --force"
    fi
    if [ "$1" = programs ]; then
        harmless=disabled=yes
        for script in $(values 'Prolog|Epilog' "$conf"); do
            if grep -Eqs '^[^#]*gpu-mode[/ ](prolog|epilog)' "$script"; then
                refuse "$script, named in $conf, calls gpu-mode and would drain this node. Take that call out."
            fi
        done
    fi
    if [ -n "$(requiring_files "$stack" "$harmless")" ]; then
        refuse "Slurm still requires the plugin. Take its line, or its include, out of $stack and restart slurmd.${prefix:+ If the Slurm in $prefix is no longer used, remove that instead.}"
    fi
    return $refused
}

refuse() {
    echo "gpu-mode: $1" >&2
    refused=1
}
