"""Runs in the virtual machine: opens an emulated Kvaser card, as set and as rigs want it."""

import json
import subprocess
import sys
from pathlib import Path

from limphome.runtime.links.base import LinkError
from limphome.runtime.links.socket_can import SocketCanPort
from limphome.runtime.rig.spec import CanLink

ip, out = sys.argv[1:]


def opening(channel, **settings):
    try:
        SocketCanPort(CanLink("bus", "socketcan", channel, {}, **settings)).close()
    except LinkError as error:
        return str(error)
    return "opens"


def change(command):
    subprocess.run(command.replace("sudo ip", ip), shell=True, check=True)


change("sudo ip link set can0 up && sudo ip link set card0 up type can bitrate 250000")
result = {"vcan": opening("can0", bitrate=500_000, data_bitrate=2_000_000)}
result["active"] = opening("card0", bitrate=250_000, listen_only=False)
result["unlike"] = opening("card0", bitrate=500_000)
change(result["unlike"].split("`")[1])
result["mended"] = opening("card0", bitrate=500_000)
result["sending"] = opening("card0", listen_only=False)
result["fd"] = opening("card0", data_bitrate=2_000_000)
Path(out, "result").write_text(json.dumps(result))
