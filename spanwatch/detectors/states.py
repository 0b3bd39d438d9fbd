"""The states of one run's detectors as bytes. Among very many open runs, each step makes the trip both ways."""

from collections.abc import Mapping
from typing import Any

import msgspec

from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.plugin import STATE_BYTES, UNSAVABLE, Plugin, SavedState, dict_type

_encode = msgspec.msgpack.Encoder().encode
_decode_apart = msgspec.msgpack.Decoder(dict[str, SavedState]).decode


class DetectorStates:
    """Each SavedState by its key. They are handled in one go, and one by one only to find the one that is at fault."""

    def __init__(self, plugins: list[Plugin]) -> None:
        self._plugins = plugins
        self._writers = [(plugin.key, plugin.cls.version, plugin.state_of) for plugin in plugins]
        fields = {plugin.key: tuple[int, plugin.state_type] for plugin in plugins}  # type: ignore[name-defined]
        self._decode = msgspec.msgpack.Decoder(dict_type(fields)).decode

    def dump(self, detectors: Mapping[str, BaseDetector]) -> bytes:
        """A detector with nothing to remember is left out."""
        states = {key: (version, state) for key, version, of in self._writers if (state := of(detectors[key]))}
        try:
            if len(data := _encode(states)) <= STATE_BYTES:
                return data
        except UNSAVABLE:
            pass
        return _encode({plugin.key: plugin.dump(detectors[plugin.key]) for plugin in self._plugins})

    def restore(self, data: bytes) -> dict[str, Any]:
        try:
            states = self._decode(data)
        except (ValueError, msgspec.MsgspecError):
            return self._restore_apart(data)
        detectors = {}
        for plugin in self._plugins:
            detector = detectors[plugin.key] = plugin.new()
            if saved := states.get(plugin.key):
                version, state = saved
                if version != detector.version:
                    return self._restore_apart(data)
                detector.__dict__.update(state)
        return detectors

    def _restore_apart(self, data: bytes) -> dict[str, Any]:
        saved = _decode_apart(data)
        return {plugin.key: plugin.restore(saved.get(plugin.key)) for plugin in self._plugins}
