# Runs once, as root, on a new cloud worker, in the shell that has run start_guard.sh. boot.py puts
# variable assignments above this script and above each program that it installs. It also strips
# whole-line comments from all of them, so those do not count against the cloud's limit on user data.

# Writes a systemd drop-in. Takes a unit's name, and the lines to add to it.
configure() {
    mkdir -p "/etc/systemd/system/$1.d"
    printf '%b\n' "$2" >"/etc/systemd/system/$1.d/dispatcher.conf"
}

# Runs a program now, and after each reboot before any job can start. Takes its name, its source,
# what its failure means, and lines for [Unit]. Does nothing if an earlier part has failed.
set_up() {
    [ "$status" = 0 ] && [ -n "$2" ] || return 0
    printf %s "$2" >"$state/$1"
    sh "$state/$1" >"$state/$1.log" 2>&1 || {
        status=$? log=$state/$1.log
        echo "So $3." >>"$log"
        return
    }
    enable_unit "$1" "Before=sshd.service ssh.service docker.service containerd.service\n$4" \
        'Type=oneshot\nRemainAfterExit=yes' || ! has_systemd
}

# A stock image builds its driver during boot, and the pool's script may want to set up the GPUs.
# If the driver never comes the script still runs, since it may be what installs one.
wait_for_gpus() {
    [ -n "$has_gpus" ] && command -v nvidia-smi >/dev/null || return 0
    timeout 300 sh -c 'until nvidia-smi -L; do sleep 1; done' >/dev/null 2>&1 || true
}

id "$user" >/dev/null 2>&1 || useradd --create-home --password '*' "$user"
if has_systemd; then
    # By default a user may have only a third of the machine's threads, and before systemd 252
    # cannot limit CPUs. This must come before the user's first login.
    configure "user-$(id -u "$user").slice" '[Slice]\nTasksMax=infinity'
    configure "user@$(id -u "$user").service" '[Service]\nDelegate=cpu memory pids'
fi
home=$(getent passwd "$user" | cut -d: -f6)
mkdir -p "$home/.ssh"
printf '\n%s\n' "$public_key" >>"$home/.ssh/authorized_keys"
chmod 700 "$home/.ssh"
chmod 600 "$home/.ssh/authorized_keys"
chown -R "$user:" "$home/.ssh"

status=0
log=$boot_record.log
(umask 077 && : >"$log")
if [ -n "$pool_script" ]; then
    wait_for_gpus
    script=$boot_record.script
    (umask 077 && printf %s "$pool_script" | base64 -d >"$script" && chmod 700 "$script")
    case $(head -c 2 "$script") in
    '#!') "$script" >"$log" 2>&1 || status=$? ;;
    *) sh -e "$script" >"$log" 2>&1 || status=$? ;;
    esac
fi

# The rest comes after the pool's script, which may have installed an engine, iptables or dmsetup,
# reset the firewall, mounted the disks or moved the home.
home=$(getent passwd "$user" | cut -d: -f6)
ln -sfn "$home/$agent_home" "$state/agent"
ln -sfn "$notice" "$home/$notice_link"
if getent group docker >/dev/null; then
    usermod --append --groups docker "$user"
fi
if has_systemd; then
    # The stock images are made for ECS, whose agent must not claim this machine.
    systemctl mask --now --no-block ecs.service || true
fi
set_up firewall "$firewall" "jobs cannot be kept from the metadata service; the image needs iptables" \
    FailureAction=poweroff
set_up scratch "$scratch" "the instance storage cannot be used" ''
if has_systemd; then
    # Docker may be waiting for this script to end, so waiting for Docker would never end. It is
    # not simply enabled: in an image that orders it after cloud-init, that can make a cycle.
    set_up engine 'systemctl start --no-block docker.service || true' 'Docker cannot start' ''
    # Supervisors and rootless Podman need the user's systemd to outlive each SSH connection.
    loginctl enable-linger "$user" || true
fi

# The boot record is written last. Its secret tells the dispatcher both that this is the instance it
# launched and that the boot has finished.
umask 077
{ echo "$secret" && echo "$status" && tail -n 5 "$log" | tail -c 500; } >"$boot_record.new"
chown "$user" "$boot_record.new"
mv "$boot_record.new" "$boot_record"
