#!/bin/bash
# Builds the source RPM and the two binary RPMs into $DIST. `make rpm` runs this, and sets the variables.
set -euo pipefail
umask 022
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT
mkdir -p "$top/SOURCES" "$DIST"

sed "s/^%global upstream_version .*/%global upstream_version $version/
     s/^%global package_release .*/%global package_release $RELEASE/" packaging/rpm/gpu-mode.spec >"$top/gpu-mode.spec"
tar -czf "$top/SOURCES/gpu-mode-$version.tar.gz" --owner=0 --group=0 --transform "s,^,gpu-mode-$version/,S" \
    --exclude=target --exclude=corpus --exclude=artifacts \
    Cargo.{toml,lock} clippy.toml Makefile README.md CHANGELOG.md CONTRIBUTING.md LICENSE-* config docs packaging prologd slurm-sys spank-plugin tests

# Fetching the crates takes a while, so it is done once for each Cargo.lock.
vendored=$CARGO_TARGET_DIR/vendor-$(cksum <Cargo.lock | cut -d' ' -f1).tar.gz
if [[ ! -e $vendored ]]; then
    "${CARGO:-cargo}" vendor --locked --quiet "$top/vendor" >/dev/null
    mkdir "$top/.cargo"
    printf '%s\n' '[source]' 'crates-io.replace-with = "vendored"' 'vendored.directory = "vendor"' >"$top/.cargo/config.toml"
    tar -C "$top" -czf "$top/vendor.tar.gz" --owner=0 --group=0 vendor .cargo
    mv "$top/vendor.tar.gz" "$vendored"
fi
cp "$vendored" "$top/SOURCES/gpu-mode-$version-vendor.tar.gz"

defines=(--define "_topdir $top" --define "slurm_include_dir $SLURM_INCLUDE_DIR" --define "slurm_plugin_dir $SLURM_PLUGIN_DIR")
[[ -z $SLURM_PREFIX ]] || defines+=(--define "slurm_prefix $SLURM_PREFIX")
[[ -z $GLIBC ]] || defines+=(--define "glibc $GLIBC")
rpmbuild --quiet "${defines[@]}" --define "making_source_rpm 1" -bs --nodeps "$top/gpu-mode.spec"
# In place, so that what make has built is not built again. make has also shown that the tools are there.
rpmbuild "${defines[@]}" -bb --build-in-place --nodeps "$top/gpu-mode.spec" >"$top/log" 2>&1 || { cat "$top/log" >&2; exit 1; }
cp -v "$top"/SRPMS/*.rpm "$top"/RPMS/*/*.rpm "$DIST" | sed "s/.* -> '\(.*\)'/\1/"
