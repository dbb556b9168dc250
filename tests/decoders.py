"""These stand in for `kept_frames` in the decoder processes, so this module must not import PyTorch."""

import hashlib
import os
import time
from unittest.mock import patch

from tssl.extraction.frames import kept_frames
from tssl.video.flow import FlowMeter

_measure, _measured = FlowMeter.displacement, {}


def _once(meter, before, after):
    key = hashlib.sha1(before.tobytes() + after.tobytes()).digest()
    if key not in _measured:
        _measured[key] = _measure(meter, before, after)
    return _measured[key]


def remembering(*arguments, **options):
    """Measure the flow between two pictures only once, since most tests extract the same few videos."""
    with patch.object(FlowMeter, "displacement", _once):
        yield from kept_frames(*arguments, **options)


def treacherous(path, *arguments, **options):
    for number, frame in enumerate(kept_frames(path, *arguments, **options)):
        if number == 3 and path.stem in ("crash", "hang"):
            os.abort() if path.stem == "crash" else time.sleep(60)
        yield frame
