# shellcheck shell=sh
# Part of both packages' removal scripts.

# refuse_if_needed PROGRAM [SLURM_PREFIX]: fails, with each objection, if the package of that program is still needed.
refuse_if_needed() {
    if [ -x "$1" ]; then
        "$1" check-removal ${2:+"$2"}
        return
    fi
    [ "${GPU_MODE_REMOVE_ANYWAY:-}" != yes ] || return 0
    case $1 in
        /home/* | /tmp/*)
            echo "gpu-mode: RPM may hide $1 from this script, so it cannot tell whether Slurm still needs" \
                "this package. Check by hand, and repeat with GPU_MODE_REMOVE_ANYWAY=yes in the environment." >&2
            return 1
            ;;
    esac
}
