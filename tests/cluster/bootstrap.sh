#!/bin/bash
# Makes FOLDER afresh from a Debian suite, with its log beside it. The options are mmdebstrap's.
#
# Usage, as root: bootstrap.sh FOLDER SUITE OPTION...
set -euo pipefail
folder=$1 suite=$2
shift 2

rm -rf --one-file-system "$folder"
# The index of a testing suite may be past its date. Its signature is still checked.
mmdebstrap --aptopt='Acquire::Check-Valid-Until "false"' "$@" "$suite" "$folder" >"$folder.log" 2>&1 </dev/null ||
    { tail "$folder.log" >&2; exit 1; }
