#!/bin/sh
# Brings up the rig's SocketCAN interfaces: all of them at boot, or the one named when it is plugged in.
only="${1:-}"
status=0
export PATH="$PATH:/usr/sbin:/sbin" # udev sets none

# shellcheck disable=SC2317,SC2329 # a rig may have no bus
wanted() { [ -z "$only" ] || [ "$only" = "$1" ]; }

if [ -z "$only" ]; then
    # A board with no CAN controller of its own lacks mttcan. Users of a USB adapter blacklist
    # it, so that the adapter keeps the name can0.
    for module in can_raw mttcan; do
        modprobe --quiet --use-blacklist "$module" || true
    done
fi
@BUSES@
exit "$status"
