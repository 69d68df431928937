#!/bin/bash
# Installs those of these packages that the host lacks. Debian and Ubuntu have the same names for them.
#
# Usage, as root: setup-host.sh PACKAGE...
set -euo pipefail

if ! command -v apt-get >/dev/null; then
    echo "The test cluster needs a host with apt, such as Debian or Ubuntu. \`make check\` needs none." >&2
    exit 1
fi

missing=()
for package; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed" ]] || missing+=("$package")
done
# Later releases have moved this program out of util-linux.
command -v pivot_root >/dev/null || missing+=(util-linux-extra)
((${#missing[@]})) || exit 0
echo "Installing ${missing[*]}"
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
