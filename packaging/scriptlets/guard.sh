# shellcheck shell=sh
# Part of both packages' removal scripts, after slurm-conf.sh: refuses a removal that would hurt a job or stop Slurm.
# Each check prints a line for each objection, with the way out.

# What cannot be read may hide anything, so it is an objection too, until the admin says otherwise.
doubt() {
    [ "${GPU_MODE_REMOVE_ANYWAY:-}" != yes ] || return 0
    echo "cannot tell whether Slurm still needs this package: $1." \
        "Put that right, or check by hand and repeat with GPU_MODE_REMOVE_ANYWAY=yes in the environment."
}

# A file that is absent needs nothing of ours, but only if this script would have seen it.
check_absent() {
    case $1 in
        /home/* | /tmp/*) doubt "$1 is absent, or RPM hides it from this script" ;;
        /*) ;;
        *) doubt "$1 is not an absolute path" ;;
    esac
}

# check_plugstack FILE PACKAGE DEPTH: follows includes as Slurm does, as globs beside the including file.
check_plugstack() (
    if [ "$3" -gt 8 ] || ! cat "$1" >/dev/null 2>&1; then
        doubt "$1 cannot be read, or includes itself"
        exit
    fi
    awk '{ sub(/#.*/, ""); $1 = $1; print }' "$1" | while IFS=' ' read -r kind name arguments; do
        case "$kind $name" in
            "required gpu_mode.so" | "required "*/gpu_mode.so) check_plugin_line "$2" "$arguments" ;;
            "include /"*) check_included "$name" "$2" "$3" ;;
            "include "*) check_included "$(dirname "$1")/$name" "$2" "$3" ;;
        esac
    done
)

# check_included GLOB PACKAGE DEPTH
check_included() {
    for file in $1; do
        if [ -e "$file" ]; then
            check_plugstack "$file" "$2" $(($3 + 1))
        else
            check_absent "$file"
        fi
    done
}

# check_plugin_line PACKAGE ARGUMENTS: a plugin that is disabled does without the programs.
check_plugin_line() {
    case "$1: $2 " in
        programs:*" disabled=yes "*) return ;;
    esac
    echo "Slurm still requires the plugin. Take its line, or its include, out of $stack and restart" \
        "slurmd.${prefix:+ If the Slurm in $prefix is no longer used, remove that instead.}"
}

# A comment starts a word. The signs in $# and ${#name} do not.
code_of() {
    grep -I '' "$1" | sed -E 's/(^|[[:space:]])#.*//'
}

# check_script FILE DEPTH: also looks into the *.sh files and the *.d folders that a script names in full.
check_script() (
    if ! head -c 1 "$1" >/dev/null 2>&1; then
        doubt "$1 cannot be read"
    elif code_of "$1" | grep -Eq "gpu-mode[\"']?[/[:space:]]+(prolog|epilog)|(bin|libexec)/gpu-mode($|[^-_.[:alnum:]])"; then
        echo "$1, named in $conf, calls gpu-mode and would drain this node. Take that call out."
    elif [ "$2" -lt 2 ]; then
        for path in $(code_of "$1" | grep -Eo '/[-_./[:alnum:]]*\.(sh|d)\>' | sort -u); do
            for file in "$path" "$path"/*; do
                [ ! -f "$file" ] || check_script "$file" $(($2 + 1))
            done
        done
    fi
)

# check_hooks SETTINGS: the value of Prolog= and Epilog= may be a glob.
check_hooks() {
    for script in $(values 'prolog|epilog' "$1"); do
        if [ -f "$script" ]; then
            check_script "$script" 0
        else
            check_absent "$script"
        fi
    done
}

# values KEY_PATTERN SETTINGS
values() {
    # The shell's own echo may act on a backslash.
    env echo "$2" | sed -En "s/^($1)=//p"
}

# check_slurm_conf PACKAGE: looks at $conf.
check_slurm_conf() {
    settings=$(slurm_settings "$conf")
    values '[?]' "$settings" | while read -r why; do
        doubt "$why"
    done
    if [ "$1" = programs ]; then
        check_hooks "$settings"
    fi
    stacks=$(values plugstackconfig "$settings")
    for stack in ${stacks:-$(dirname "$conf")/plugstack.conf}; do
        if [ -e "$stack" ]; then
            check_plugstack "$stack" "$1" 0
        else
            check_absent "$stack"
        fi
    done
}

objections() {
    if grep -qs '"job_id"' /run/gpu-mode/ledger.json; then
        echo "a job holds GPUs that must be put back. Wait for it, or run: gpu-mode restore --all --force"
    fi
    for conf in $(slurm_confs "$prefix"); do
        check_slurm_conf "$1"
    done
}

# refuse_if_needed plugin|programs [SLURM_PREFIX]: fails, with each objection, if that package is still needed.
refuse_if_needed() {
    prefix=${2:-}
    # A Slurm under a prefix that is gone needs its plugin no more. The folder itself is still there, with the plugin
    # in it, unless RPM hides it from this script, as it may /home and /tmp.
    [ ! -d "$prefix" ] || [ -e "$prefix/bin/sbatch" ] || [ -e "$prefix/sbin/slurmd" ] || return 0
    found=$(objections "$1" | sort -u)
    [ -n "$found" ] || return 0
    echo "$found" | sed 's/^/gpu-mode: /' >&2
    return 1
}
