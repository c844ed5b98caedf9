# Installs the program in $guard, and starts it now and at each boot. It runs as root, before the
# rest of a boot script, so that the machine does not run up a bill whatever else goes wrong.

has_systemd() {
    [ -d /run/systemd/system ]
}

# Writes and enables a systemd unit. Takes a program's name, and lines for [Unit] and [Service].
enable_unit() {
    has_systemd || return
    printf '[Unit]\n%b\n[Service]\nExecStart=/bin/sh %s\n%b\n[Install]\nWantedBy=multi-user.target\n' \
        "$2" "$state/$1" "$3" >"/etc/systemd/system/dispatcher-$1.service" &&
        systemctl enable "dispatcher-$1.service"
}

set -eu
install -d -m 755 "$state"
printf %s "$guard" >"$state/guard"
if ! enable_unit guard StartLimitIntervalSec=0 'Restart=always\nRestartSec=1\nOOMScoreAdjust=-1000' ||
    ! systemctl start --no-block dispatcher-guard.service; then
    setsid sh "$state/guard" </dev/null >"$state/guard.log" 2>&1 &
fi
