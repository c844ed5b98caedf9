# Runs as root for the life of an instance, and powers it off once it has been idle with no
# dispatcher for $timeout seconds. Arvados's own dispatcher may take the instance over, so the guard
# goes by what both do: each keeps an SSH connection open, and crunch-run holds a lock.

# Succeeds if the instance is held, anyone is connected to its SSH port, or a container runs.
in_use() {
    [ -e "$held" ] && return
    # The state 01 is ESTABLISHED.
    grep -Eqs "^ *[0-9]+: [0-9A-F]+:$ssh_port_hex [0-9A-F:]+ 01 " /proc/net/tcp /proc/net/tcp6 && return
    for lock in /var/lock/crunch-run-*.lock; do
        # The lock is shared, as that of `crunch-run --list` is, so that neither misleads the other.
        [ -f "$lock" ] && ! flock --shared --nonblock "$lock" true || continue
        # A stuck arv-mount keeps the lock after its crunch-run has exited.
        [ -e "/proc/$(sed -n 's/.*"PID":\([0-9]*\).*/\1/p' "$lock")" ] && return
    done
    return 1
}

alone_since=''
while :; do
    if in_use; then
        alone_since=''
    elif IFS=. read -r now _ </proc/uptime && [ $((now - ${alone_since:=$now})) -gt "$timeout" ]; then
        echo "dispatcher: powering off after ${timeout}s with no dispatcher and nothing running"
        poweroff
        sleep 30
    fi
    sleep 1
done
