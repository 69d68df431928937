#!/bin/bash
# Fuzzes each parser for a while, starting from seeds/: run.sh [SECONDS]
set -euo pipefail
cd "$(dirname "$0")"
command -v cargo-fuzz >/dev/null || cargo install --locked cargo-fuzz
# The parsers forbid unsafe code, so they need no sanitizer, nor the nightly compiler that it takes.
options=(--fuzz-dir . --sanitizer none --debug-assertions)
cargo fuzz build "${options[@]}"
for target in $(cargo fuzz list --fuzz-dir .); do
    mkdir -p "corpus/$target"
    cargo fuzz run "${options[@]}" "$target" "corpus/$target" "seeds/$target" -- -max_total_time="${1:-30}" 2>"corpus/$target.log" ||
        { tail -n 40 "corpus/$target.log"; exit 1; }
    echo "$target: $(grep '^Done' "corpus/$target.log")"
done
