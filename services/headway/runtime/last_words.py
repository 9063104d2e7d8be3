"""What a service writes as it exits, for the launcher or, as its pod's termination message, for the operator."""

import json
from dataclasses import dataclass, field
from typing import Self

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from headway.wire.live_pb2 import Progress

_MOST_BYTES = 3000
"""The kubelet keeps 4,096 bytes of a container's message, and less in a pod with more than three containers."""


@dataclass(frozen=True)
class LastWords:
    cause: str = ""
    progress: Progress = field(default_factory=Progress)

    def encode(self) -> bytes:
        """A long cause loses its middle: a message says most at its start, and a traceback at its end."""
        cause = self.cause.strip()
        while True:
            document = {"cause": cause, "progress": MessageToDict(self.progress)}
            encoded = json.dumps(document, ensure_ascii=False).encode(errors="replace")
            if len(encoded) <= _MOST_BYTES or len(cause) < 100:
                return encoded
            kept = len(cause) * 2 // 5
            cause = f"{cause[:kept]} … {cause[-kept:]}"

    @classmethod
    def decode(cls, text: str) -> Self:
        try:
            document = json.loads(text)
            return cls(str(document["cause"]), ParseDict(document["progress"], Progress(), ignore_unknown_fields=True))
        except (ValueError, KeyError, TypeError, ParseError, RecursionError):
            # It wrote none, and the kubelet gives the end of its log, which can be anything.
            return cls(text.strip())
