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

# refuse_if_needed SLURM_PREFIX HARMLESS_ARGUMENT: fails, with the way out, if removal would hurt a job.
refuse_if_needed() {
    # A Slurm under a prefix that is gone needs its plugin no more.
    [ -z "$1" ] || [ -e "$1/bin/sbatch" ] || [ -e "$1/sbin/slurmd" ] || return 0
    for conf in "${SLURM_CONF:-}" "$1/etc/slurm.conf" /etc/slurm/slurm.conf /run/slurm/conf/slurm.conf; do
        [ ! -f "$conf" ] || break
    done
    [ -f "$conf" ] || conf=/etc/slurm/slurm.conf
    stack=$(sed -n 's/^[[:space:]]*PlugStackConfig[[:space:]]*=[[:space:]]*\([^[:space:]#]*\).*/\1/Ip' "$conf" 2>/dev/null | tail -n 1)
    stack=${stack:-$(dirname "$conf")/plugstack.conf}
    refused=0
    if grep -qs '"job_id"' /run/gpu-mode/ledger.json; then
        echo "gpu-mode: a job holds GPUs that must be put back. Wait for it, or run: gpu-mode restore --all --force" >&2
        refused=1
    fi
    if [ -n "$(requiring_files "$stack" "$2")" ]; then
        echo "gpu-mode: Slurm still requires the plugin. Take its line, or its include, out of $stack and restart slurmd." >&2
        refused=1
    fi
    return $refused
}
