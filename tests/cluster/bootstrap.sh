#!/bin/bash
# Makes FOLDER afresh from a Debian suite, with its log beside it. The options are mmdebstrap's. The packages that
# $DOWNLOAD names are put in FOLDER/unpacked, without those that they depend on.
#
# Usage, as root: bootstrap.sh FOLDER SUITE OPTION...
set -euo pipefail
folder=$1 suite=$2
shift 2

options=(
    # On a host that is not Debian, apt does not trust Debian's keys by itself.
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    # The index of a testing suite may be past its date. Its signature is still checked.
    --aptopt='Acquire::Check-Valid-Until "false"'
)
if [[ ${DOWNLOAD-} ]]; then
    # shellcheck disable=SC2016
    options+=(--extract-hook='cd "$1" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download $DOWNLOAD &&
        for deb in *.deb; do dpkg-deb -x "$deb" unpacked && rm "$deb" || exit; done')
fi

umask 022
rm -rf --one-file-system "$folder"
mmdebstrap "${options[@]}" "$@" "$suite" "$folder" >"$folder.log" 2>&1 </dev/null && exit
tail "$folder.log" >&2
if grep -qE 'NO_PUBKEY|Missing key' "$folder.log"; then
    echo "This host's debian-archive-keyring is too old for Debian $suite; install Debian 12's or a later one." >&2
fi
exit 1
