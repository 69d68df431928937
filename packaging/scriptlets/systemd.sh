# shellcheck shell=sh
# Part of the daemon package's scripts, for RPM and dpkg. They enable nothing, and work in an image with no systemd.

# A daemon that is running is restarted. Its sockets stay open meanwhile, and its ledger stays in /run.
after_install() {
    [ -d /run/systemd/system ] || return 0
    systemctl daemon-reload || :
    systemctl try-restart prologd.service || :
}

before_removal() {
    systemctl --no-reload disable prologd.service >/dev/null 2>&1 || :
    [ -d /run/systemd/system ] || return 0
    systemctl stop gpu-mode-reconcile.timer prologd.socket prologd.service || :
}
