# Runs once, as root, on a new cloud worker. The dispatcher puts these variables above it:
# user, public_key, secret, boot_record, and pool_script (in base64).
set -eu

id "$user" >/dev/null 2>&1 || useradd --create-home --password '*' "$user"
home=$(getent passwd "$user" | cut -d: -f6)
mkdir -p "$home/.ssh"
printf '\n%s\n' "$public_key" >>"$home/.ssh/authorized_keys"
chmod 700 "$home/.ssh"
chmod 600 "$home/.ssh/authorized_keys"
chown -R "$user:" "$home/.ssh"

mkdir -p "$(dirname "$boot_record")"
status=0
log=$boot_record.log
(umask 077 && : >"$log")
if [ -n "$pool_script" ]; then
    script=$boot_record.script
    (umask 077 && printf %s "$pool_script" | base64 -d >"$script" && chmod 700 "$script")
    case $(head -c 2 "$script") in
    '#!') "$script" >"$log" 2>&1 || status=$? ;;
    *) sh -e "$script" >"$log" 2>&1 || status=$? ;;
    esac
fi

# After the pool's script, which may have installed the engine.
if getent group docker >/dev/null; then
    usermod --append --groups docker "$user"
fi
if [ -d /run/systemd/system ]; then
    # The stock images are made for ECS, whose own agent must not take this machine for its own.
    # Docker waits there for this script to end, so waiting for Docker would never end.
    systemctl mask --now --no-block ecs.service || true
    systemctl start --no-block docker.service || true
    # Rootless Podman needs the user's systemd to outlive each SSH connection.
    loginctl enable-linger "$user" || true
fi

# Written last: finding the secret here tells the dispatcher both who we are and that we are done.
umask 077
{ echo "$secret" && echo "$status" && tail -n 5 "$log" | tail -c 500; } >"$boot_record.new"
chown "$user" "$boot_record.new"
mv "$boot_record.new" "$boot_record"
