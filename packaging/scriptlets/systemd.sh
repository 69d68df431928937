# shellcheck shell=sh
# Part of the daemon package's scripts, for RPM and dpkg. They enable nothing, and work in an image with no systemd.

# A daemon that is running is restarted. Its sockets stay open meanwhile, and its ledger stays in /run.
after_install() {
    [ -d /run/systemd/system ] || return 0
    systemctl daemon-reload || :
    systemctl --quiet is-active prologd.service || return 0
    if /usr/bin/gpu-mode check-config >/dev/null; then
        systemctl try-restart prologd.service || :
    else
        echo "gpu-mode: the old prologd goes on, since a new one could not start. It serves no other version's jobs." \
            "Mend what gpu-mode check-config reports, and run: systemctl restart prologd" >&2
    fi
}

before_removal() {
    systemctl --no-reload disable prologd.service >/dev/null 2>&1 || :
    [ -d /run/systemd/system ] || return 0
    systemctl stop gpu-mode-reconcile.timer prologd.socket prologd.service || :
}
