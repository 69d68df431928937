#!/bin/bash
# A site's build host: Debian 13 with its own Rust, the oldest that is supported, and of Slurm only libslurm-dev.
#
# Usage, as root: builder.sh fetch ROOT              makes ROOT, if it is not there yet
#                 builder.sh run ROOT WORK SCRIPT    runs SCRIPT there with no network, and the folder WORK as /work
# A script's changes outside /work end with it.
set -euo pipefail

packages=cargo,rustc,gcc,libc6-dev,binutils,make,libclang-dev,libslurm-dev,dpkg-dev,rpm,dnf,dnf-plugins-core,createrepo-c

fetch() {
    local root=$1 recipe
    recipe=$(cksum <<<"$packages")
    [[ $(cat "$root/.recipe" 2>/dev/null) != "$recipe" ]] || return 0
    echo "Fetching a build host (Debian trixie) into $root"
    "$(dirname "$0")/bootstrap.sh" "$root" trixie --variant=apt --include="$packages" \
        --dpkgopt='path-exclude=/usr/share/doc/*'
    echo "$recipe" >"$root/.recipe"
}

# Runs in namespaces of its own, so none of these mounts reaches the host.
enter() {
    local root=$1 work=$2 script=$3 scratch=$4 new=$4/root
    mount -t tmpfs -o mode=755 tmpfs "$scratch"
    mkdir "$scratch"/{upper,work,root}
    mount -t overlay -o "lowerdir=$root,upperdir=$scratch/upper,workdir=$scratch/work" overlay "$new"
    mount -t tmpfs -o mode=755 tmpfs "$new/dev"
    cp -a /dev/{null,zero,random,urandom} "$new/dev"
    ln -s /proc/self/fd "$new/dev/fd"
    ln -s fd/0 "$new/dev/stdin"
    mount -t proc proc "$new/proc"
    mkdir "$new/work"
    mount --bind "$work" "$new/work"
    exec chroot "$new" env -i --chdir=/work HOME=/root PATH=/usr/sbin:/usr/bin bash -c "$script"
}

run() {
    local root=$1 work=$2 script=$3 scratch status=0
    scratch=$(mktemp -d)
    unshare --mount --pid --net --fork --kill-child "$0" enter "$root" "$work" "$script" "$scratch" || status=$?
    rmdir "$scratch"
    # Under sudo, what is built in the repository should still belong to the user. Other tests may be reading the rest.
    find "$work" ! -uid "$(stat -c %u "$work")" -exec chown --no-dereference --reference="$work" {} +
    return "$status"
}

umask 022
case ${1:-} in
    fetch | run | enter) "$@" ;;
    *) echo "Usage: builder.sh fetch ROOT, or builder.sh run ROOT WORK SCRIPT" >&2 && exit 2 ;;
esac
