"""Everything that the passes of one comparison share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.judging.limits import LimitTable
from parity.pairing.anchors import Anchors
from parity.pairing.fingerprints import Links
from parity.pairing.search import Search
from parity.records import Recording

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter


@dataclass
class Bench:
    port: MindSporeAdapter
    feed: Feed
    padding: Padding
    limits: LimitTable
    links: Links

    def load(self, recording: Recording) -> None:
        self.recording = recording
        self.search = Search(recording)
        self.anchors = Anchors(recording, self.links, self.port.root)

    def unload(self) -> None:
        """Free the activations now: the records refer to one another, and would linger."""
        for value in self.recording.values:
            vars(value).pop("load", None)
            value.cache.clear()
        self.recording.release()
