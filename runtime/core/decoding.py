"""Choosing a link's decoder."""

from limphome.runtime.core.plugin_decoder import PluginDecoder, Report, warn
from limphome.runtime.decoders.base import Decoder
from limphome.runtime.decoders.can.decoder import CanDecoder
from limphome.runtime.decoders.garbage import GarbageWatch
from limphome.runtime.decoders.push import PushDecoder
from limphome.runtime.decoders.serial.protocols import SERIAL_PROTOCOLS
from limphome.runtime.rig.spec import CanLink, PushLink, Rig


def make_decoder(rig: Rig, name: str, report: Report = warn) -> Decoder:
    """`report` is told when a plug-in protocol fails."""
    link = rig.links[name]
    signals = rig.signals_on(name)
    if isinstance(link, PushLink):
        return PushDecoder(link.arrays)
    quiet_ns = min(min(feed.timeouts_ns) for feed in rig.feeds if feed.link == name) // 2
    if isinstance(link, CanLink):
        decoder = CanDecoder({signal: link.signals[signal] for signal in signals}, link.checks)
        return GarbageWatch(decoder, decoder.groups, quiet_ns, can=True)
    messages = {str(key): carried for key, carried in rig.messages(name, signals).items()}
    built_in = type(link.protocol) in SERIAL_PROTOCOLS.values()
    serial = (
        link.protocol.decoder(messages, link.baud)
        if built_in
        else PluginDecoder(link, messages, report)
    )
    return GarbageWatch(serial, messages.values(), quiet_ns, can=False)
