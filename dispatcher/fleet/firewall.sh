# Blocks the metadata service for every user but root. Runs as root at each boot.
set -eu
# The agent reads these rules before it runs a gang.
chmod 644 "$0"

for destination in $destinations; do
    case $destination in
    *,*) to="-d ${destination%,*} -p tcp --dport ${destination#*,}" ;;
    *) to="-d $destination" ;;
    esac
    case $destination in
    *:*) [ -e /proc/net/if_inet6 ] && tables=ip6tables || continue ;;
    *) tables=iptables ;;
    esac
    # Block bridged containers. The raw table comes before all the chains that Docker rewrites.
    $tables -w -t raw -I PREROUTING $to -j DROP
    # Block processes on the host network. "Not root" would also match the kernel's packets.
    $tables -w -I OUTPUT $to -m owner --uid-owner 1-4294967294 -j REJECT
    # Block the root of a gang's container, which is on the host network. It has a group that it
    # cannot leave (agent/engine/ranks.py).
    $tables -w -I OUTPUT $to -m owner --gid-owner 2140000000-2146999999 -j REJECT
done
