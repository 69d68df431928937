#!/bin/bash
# Runs a command with a Rust that can build for aarch64: the one on PATH if it has that standard library, or else
# conda-forge's, which micromamba puts in FOLDER.
#
# Usage: with-aarch64-rust.sh FOLDER COMMAND...
set -euo pipefail
folder=$1
shift
triple=aarch64-unknown-linux-gnu
# Left to choose, micromamba can pair a compiler with the standard library of another version.
version=1.94.0

if [[ -d $(rustc --print target-libdir --target "$triple") ]]; then
    exec "$@"
fi
if [[ ! -d $folder/lib/rustlib/$triple ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "Rust's standard library for aarch64 is missing; run 'rustup target add $triple', or install micromamba." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        "rust=$version" "rust-std-$triple=$version"
fi
PATH=$folder/bin:$PATH exec "$@"
