#!/bin/sh
# Runs in the machine, in a guest's namespace. Each command prints what the guest got.
#
#   guest.sh configure   takes a lease, patiently, and configures its address
#   guest.sh lease       sends one DISCOVER, and never a second
#   guest.sh instance    sends one metadata request
#   guest.sh repeat      does the last two side by side, for at most 20 minutes

case $1 in
    configure)
        udhcpc -i eth0 -fnq -t 80 -s "$0" 2>/dev/null >/run/address.$$
        ip address replace "$(cat /run/address.$$)/24" dev eth0
        ip route replace 169.254.0.0/16 dev eth0
        cat /run/address.$$
        ;;
    lease)
        udhcpc -i eth0 -fnq -t 1 -T "${SECONDS_TO_WAIT:-200}" -s "$0" 2>/dev/null || echo "no lease"
        ;;
    instance)
        busybox timeout "${SECONDS_TO_WAIT:-200}" busybox wget -qO- \
            "http://${2:-169.254.169.254}/openstack/latest/meta_data.json" 2>/dev/null |
            sed -n 's/.*"uuid": "\([^"]*\)".*/\1\n/p' | grep . || echo "no metadata"
        ;;
    repeat)
        for what in lease instance; do
            timeout 1200 sh -c "while sleep 3; do $0 $what; done" &
        done
        wait
        ;;
    # udhcpc calls this script too.
    bound) echo "$ip" ;;
esac
