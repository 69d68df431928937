#!/bin/bash
# Lints the job-submit module, and checks its types: run.sh CHECKER
set -euo pipefail
cd "$(dirname "$0")"
module=../../prologd/admin/src/job_submit/module.lua
luacheck --quiet --no-color --std min --read-globals slurm -- "$module"
[[ -x $1 ]] || { echo "Skipped: the types of the Lua module are not checked without micromamba."; [[ ! ${CI-} ]]; exit; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
cp "$module" slurm.lua "$scratch/source"
echo '{"runtime.version": "Lua 5.1"}' >"$scratch/source/.luarc.json"
"$1" --check "$scratch/source" --checklevel Hint --logpath "$scratch/log" --metapath "$scratch/meta" >"$scratch/out" ||
    { cat "$scratch/out"; exit 1; }
