# Puts attempts and the engines' images on instance storage. Runs as root at each boot.
set -eu
own=/mnt/dispatcher
label=dispatcher

mounted_at() {
    lsblk -nro MOUNTPOINT $devices | grep -m 1 '^/.'
}

# As after a reboot, when an array may take a moment to come together.
mount_own() {
    mkdir -p $own
    mount -o noatime -L $label $own 2>/dev/null
}

blank_devices() {
    for device in $devices; do
        # Nothing is on top of it, and 2 means that it has no signature.
        [ "$(lsblk -nro TYPE "$device" | grep -cv '^disk$\|^loop$')" = 0 ] || continue
        blkid -p "$device" >/dev/null || [ $? != 2 ] || echo "$device"
    done
}

format() {
    volume=$1
    if [ $# -gt 1 ] && command -v mdadm >/dev/null; then
        volume=/dev/md/$label
        mdadm --create $volume --run --level=0 --raid-devices=$# "$@"
    elif [ $# -gt 1 ] && command -v lvcreate >/dev/null; then
        volume=/dev/$label/scratch
        vgcreate $label "$@"
        lvcreate --yes --stripes $# --extents 100%FREE --name scratch $label
    fi
    mkfs.ext4 -q -m 0 -E nodiscard -L $label "$volume"
    mkdir -p $own
    mount -o noatime "$volume" $own
    : >"$state/formatted"
}

# What is there already comes along, such as images that the pool's script pulled.
move() {
    [ -d "$2" ] && return
    if [ -d "$1" ]; then cp -a "$1/." "$2"; else mkdir -m 700 "$2"; fi
}

move_engines() {
    # The boot script starts them again. After a reboot they wait for us anyway.
    for unit in docker.socket docker.service containerd.service; do
        [ -e "$boot_record" ] || systemctl stop $unit 2>/dev/null || true
    done
    for engine in docker containerd; do
        move /var/lib/$engine "$scratch/$engine"
        mkdir -p /var/lib/$engine
        mount --bind "$scratch/$engine" /var/lib/$engine
    done
}

# Links, which the user makes: a mount by root could be led astray by what is in the user's home.
move_home() {
    home=$(getent passwd "$user" | cut -d: -f6)
    for path in "$agent_home" .local/share/containers; do
        install -d -m 700 -o "$user" "$scratch/${path##*/}"
        [ -e "$boot_record" ] || runuser -u "$user" -- sh -ec '
            if [ -d "$1" ]; then cp -a "$1/." "$2" && rm -r "$1"; fi
            mkdir -p "${1%/*}"
            ln -s "$2" "$1"' sh "$home/$path" "$scratch/${path##*/}"
    done
}

# Each device has several links.
devices=$(for link in $scratch_devices; do [ ! -b "$link" ] || readlink -f "$link"; done | sort -u)
[ -n "$devices" ] || exit 0

# The Deep Learning images have a service that formats and mounts them, and it may not be done.
if [ -e "$state/formatted" ] || systemctl -q is-enabled dlami-nvme.service 2>/dev/null; then
    for _ in $(seq 120); do
        if mounted_at >/dev/null || mount_own; then break; fi
        sleep 1
    done
fi
if ! mounted_at >/dev/null; then
    blank=$(blank_devices)
    [ -n "$blank" ] || exit 0
    format $blank
fi

scratch=$(mounted_at)/dispatcher
install -d -m 755 "$scratch"
move_engines
move_home
