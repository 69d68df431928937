#!/bin/bash
# Builds the two debs into $DIST. `make deb` runs this, and sets the variables.
set -euo pipefail
umask 022
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
number=$(awk '$2 == "SLURM_VERSION_NUMBER" && /^.define/ { print $3 }' "$SLURM_INCLUDE_DIR/slurm/slurm_version.h")
slurm=$(printf '%d.%02d' $((number >> 16)) $((number >> 8 & 255)))
libc="libc6 (>= ${GLIBC:-$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)}), libgcc-s1"
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT
mkdir -p "$DIST" "$top"/{programs,plugin}/DEBIAN

# script FILE LAST_LINE PART...
script() {
    { echo '#!/bin/sh' && cat "${@:3}" && echo "$2"; } </dev/null >"$1"
    chmod 755 "$1"
}

# package FOLDER NAME VERSION LICENCE, with the rest of the control file on standard input
package() {
    { echo "$4" && echo && cat LICENSE-MIT; } | install -D -m 644 /dev/stdin "$1/usr/share/doc/$2/copyright"
    cat - >"$1/DEBIAN/control" <<END
Package: $2
Version: $3-$RELEASE
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-gpu-mode packager} <${DEBEMAIL:-root@localhost}>
Section: admin
Priority: optional
$(cat)
END
    dpkg-deb --root-owner-group -Zgzip --build "$1" "$DIST"
}

make -s install-programs PREFIX=/usr DESTDIR="$top/programs" GLIBC="$GLIBC"
gzip -9n "$top"/programs/usr/share/man/*/*
install -D -m 644 -t "$top/programs/usr/share/doc/gpu-mode/docs" docs/*
install -m 644 -t "$top/programs/usr/share/doc/gpu-mode" README.md CHANGELOG.md CONTRIBUTING.md
# If a release changes one of these, even in a comment, dpkg stops to ask at every site that has edited it. So new keys
# are described in prologd.toml(5), and not in the shipped file.
printf '%s\n' /etc/gpu-mode/prologd.toml /etc/logrotate.d/gpu-mode >"$top/programs/DEBIAN/conffiles"
# shellcheck disable=SC2016
{
    script "$top/programs/DEBIAN/postinst" '[ "$1" != configure ] || after_install' packaging/scriptlets/systemd.sh
    script "$top/programs/DEBIAN/prerm" '[ "$1" != remove ] || { refuse_if_needed /usr/bin/gpu-mode && before_removal; }' \
        packaging/scriptlets/{guard,systemd}.sh
    script "$top/programs/DEBIAN/postrm" '[ ! -d /run/systemd/system ] || systemctl daemon-reload || :'
}
# The plugin and the programs work together only in one version. Neither depends on the other, because a login node has
# only the plugin.
package "$top/programs" gpu-mode "$version" "MIT OR Apache-2.0" <<END
Depends: $libc
Breaks: gpu-mode-spank (<< $version)
Description: per-job NVIDIA GPU compute modes for Slurm: daemon and command
 prologd sets the compute mode of a Slurm job's GPUs, puts it back afterwards
 and keeps an audit log. Install this package on compute nodes.
END

make -s install-plugin PREFIX=/usr DESTDIR="$top/plugin" GLIBC="$GLIBC"
depends=$libc breaks="gpu-mode (<< $version), gpu-mode (>> $version+)"
if [[ $SLURM_PREFIX ]]; then
    # dpkg lets no two packages own one file, so each Slurm under a prefix has the fragment there.
    mkdir -p "$top/plugin$SLURM_PREFIX/share"
    mv "$top/plugin/usr/share/gpu-mode" "$top/plugin$SLURM_PREFIX/share"
    name=gpu-mode-spank-$slurm
else
    # dpkg cannot require a library by its file name, so these are the packages that are known to hold it.
    libraries=("$SLURM_INCLUDE_DIR"/../lib*/libslurm.so "$SLURM_INCLUDE_DIR"/../lib/*/libslurm.so)
    api=$({ readelf -d "${libraries[@]}" 2>/dev/null || true; } | sed -n 's/.*SONAME.*libslurm\.so\.\([0-9]*\).*/\1/p' | head -n 1)
    name=gpu-mode-spank
    depends+=", libslurm${api:?libslurm.so was not found} | libslurm${api}t64 | slurm-smd (>= $slurm)"
    breaks+=", slurm-smd (>= $slurm.999), slurm-wlm-basic-plugins (>= $slurm.999), slurm-wlm-basic-plugins (<< $slurm)"
fi
script "$top/plugin/DEBIAN/prerm" \
    "[ \"\$1\" != remove ] || refuse_if_needed '$SLURM_PLUGIN_DIR/gpu-mode-helper' '$SLURM_PREFIX'" \
    packaging/scriptlets/guard.sh
script "$top/plugin/DEBIAN/preinst" "[ \"\$1\" = abort-upgrade ] || refuse_if_misplaced '$SLURM_PLUGIN_DIR'" \
    packaging/scriptlets/placement.sh
package "$top/plugin" "$name" "$version+slurm$slurm" \
    "GPL-2.0-or-later, as it is compiled with Slurm's headers. Its source is MIT OR Apache-2.0." <<END
Depends: $depends
Breaks: $breaks
Description: the --gpu-mode option for Slurm $slurm
 The SPANK plugin that gives sbatch, salloc and srun the --gpu-mode option.
 Install it on login and compute nodes. It does nothing until plugstack.conf
 includes it.
END
