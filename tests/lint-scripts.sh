#!/bin/bash
# Lints the shell scripts and the job-submit module, and checks that module's types. A checker that is not installed
# is skipped, which fails only in CI.
#
# Usage: lint-scripts.sh FOLDER, which is searched for checkers before PATH
set -euo pipefail
PATH=$1:$PATH
cd "$(dirname "$0")/.."
module=prologd/admin/src/job_submit/module.lua

run_shellcheck() {
    shellcheck --external-sources .ci/run packaging/{*.sh,*/*.sh,hooks/*} tests/{*.sh,*/*.sh,cluster/bin/*} \
        prologd/tests/*/*.sh
}

run_luacheck() {
    luacheck --quiet --no-color --std min --read-globals slurm -- "$module"
}

run_lua-language-server() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    mkdir "$scratch/source"
    cp "$module" tests/lua/slurm.lua "$scratch/source"
    echo '{"runtime.version": "Lua 5.1"}' >"$scratch/source/.luarc.json"
    lua-language-server --check "$scratch/source" --checklevel Hint --logpath "$scratch/log" \
        --metapath "$scratch/meta" >"$scratch/out" || { cat "$scratch/out"; exit 1; }
}

for checker in shellcheck luacheck lua-language-server; do
    if command -v "$checker" >/dev/null; then
        "run_$checker"
    else
        echo "Skipped: $checker is not installed."
        [[ ${CI-} != true ]]
    fi
done
