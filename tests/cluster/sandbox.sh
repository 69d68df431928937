#!/bin/bash
# Holds a throwaway machine open until standard input closes: its own mounts, processes, network and cgroups, on an
# overlay of ROOT that lives in memory. The host's Slurm, /dev and /etc are never touched.
#
# Usage, as root: sandbox.sh ROOT SCRATCH nodes|systemd LAYER...
# Each LAYER is copied over the root. Prints "pid N", N being the machine's first process, when it can be entered.
set -euo pipefail

# Makes the machine's files, and becomes its first process.
build() {
    local root=$1 scratch=$2 init=$3 new=$2/root layer layers=()
    shift 3
    mount -t tmpfs -o mode=755 tmpfs "$scratch"
    mkdir "$scratch"/{upper,work,root}
    mount -t overlay -o "lowerdir=$root,upperdir=$scratch/upper,workdir=$scratch/work" overlay "$new"
    # mmdebstrap has left the usual device files, links and folders in the root's /dev.
    mount -t tmpfs -o mode=755 tmpfs "$new/dev"
    cp -a "$root"/dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} "$new/dev"
    for layer; do layers+=(-C "$layer" .); done
    tar -c "${layers[@]}" | tar -C "$new" -x --no-same-owner --no-same-permissions --no-overwrite-dir

    mkdir -m 1777 "$new"/{dev/shm,dev/pts,host}
    mount -t devpts -o newinstance,ptmxmode=666 devpts "$new/dev/pts"
    ln -s pts/ptmx "$new/dev/ptmx"

    # The host's /proc still gives this process's id on the host.
    local pid
    read -r pid _ </proc/self/stat
    mount -t proc proc "$new/proc"
    mount --bind -o ro "$new/proc/sys" "$new/proc/sys"
    mount -t sysfs -o ro sysfs "$new/sys"
    cd "$new"
    pivot_root . host
    exec env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin /usr/local/bin/boot "$init" "$pid"
}

if [[ $1 == --build ]]; then
    shift
    umask 022
    build "$@"
fi

# Our own child of this process's group in each hierarchy that Slurm or systemd will use.
groups=()
hierarchies=
if [[ $3 == systemd ]]; then kinds=(unified); else kinds=(devices freezer); fi
for kind in "${kinds[@]}"; do
    if [[ $kind == unified ]]; then
        mount=$(findmnt -n -f -t cgroup2 -o TARGET || true) own=$(sed -n 's/^0:://p' /proc/self/cgroup)
    else
        mount=$(findmnt -n -f -t cgroup -O "$kind" -o TARGET || true) own=$(sed -n "s/^[0-9]*:$kind://p" /proc/self/cgroup)
    fi
    if [[ $mount ]] && mkdir "$mount$own/gpu-mode-test-$$" 2>/dev/null; then
        groups+=("$mount$own/gpu-mode-test-$$")
        hierarchies+=" $kind"
    fi
done
echo "$hierarchies" >"$4/etc/cgroup-hierarchies"

finish() {
    # unshare ignores SIGTERM, and a frozen process ignores SIGKILL.
    kill -KILL "$machine" 2>/dev/null || true
    wait "$machine" 2>/dev/null || true
    shopt -s globstar nullglob
    for group in "${groups[@]}"; do
        for _ in {1..200}; do
            for state in "$group"/**/freezer.state; do echo THAWED >"$state" || true; done 2>/dev/null
            find "${groups[@]}" -depth -type d -delete 2>/dev/null || true
            [[ -d $group ]] || break
            sleep 0.05
        done
    done
}

(
    for group in "${groups[@]}"; do echo "$BASHPID" >"$group/cgroup.procs"; done
    exec unshare --mount --pid --net --uts --ipc --cgroup --fork --kill-child "$0" --build "$@"
) </dev/null &
machine=$!
exec >/dev/null
trap finish EXIT
# Ctrl-C is for the program that started us. When that ends, our input closes.
trap '' INT
cat
