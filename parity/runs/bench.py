"""Everything that the passes of one comparison share."""

from __future__ import annotations

from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.chunks import CHUNK, meanwhile
from parity.judging.limits import LimitTable
from parity.judging.measure import prepare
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
        large = [value for value in recording.values if value.size >= CHUNK]
        self._preparing = [meanwhile(partial(prepare, value)) for value in large]

    def unload(self) -> None:
        """Free the activations now: the records refer to one another, and would linger."""
        wait([task for task in self._preparing if not task.cancel()])
        self._preparing.clear()
        for value in self.recording.values:
            vars(value).pop("load", None)
            value.cache.clear()
        self.recording.release()
