"""One policy holds for damage in any container: keep what can be read, and say what was lost."""

from array import array

import numpy as np

from tssl._core.text import some

_GAP = 1.6  # times the usual distance between frames
_NEAR = 1.0  # seconds


class Damage:
    """A decoder notes here what goes wrong while it reads a whole video."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.times = array("d")  # of the frames so far
        self.faults: list[float] = []  # seconds near which the decoder met an error
        self.doubts: list[float] = []  # the same for signs that healthy files have too
        self.jumps: list[float] = []  # seconds at which the clock jumped
        self.unreadable: list[str] = []  # names of images
        self.broken = False  # the container is faulty somewhere
        self.cut = False  # the file lacks its end
        self.promised = 0.0  # seconds, by the header

    @property
    def now(self) -> float:
        return self.times[-1] if self.times else 0.0

    def _gaps(self, step: float) -> list[tuple[float, float]]:
        times = np.array([-step, *self.times])
        return [(times[n] + step, times[n + 1]) for n in np.flatnonzero(np.diff(times) > _GAP * step)]

    def loss(self) -> str:
        """Say what was lost, or return "" for a healthy video. A gap or a short end alone is no damage."""
        if self.unreadable:
            count, names = len(self.unreadable), some(self.unreadable)
            return f"{count:,} of its images cannot be read ({names}), so neighbours stand in; replace them"
        if not (self.faults or self.doubts or self.broken or self.cut):
            return ""
        step = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.04
        gaps, end = self._gaps(step), self.now + step

        def near_gap(seconds: float) -> bool:
            return any(start - _NEAR <= seconds <= stop + _NEAR for start, stop in gaps)

        if not (self.faults or self.broken or self.cut or any(map(near_gap, self.doubts[:1000]))):
            return ""
        found, short = [], self.promised > end + 2 * step
        if gaps:
            longest = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[:4])
            spans = some([f"{start:.2f} to {stop:.2f} s" for start, stop in longest])
            found.append(f"it has no frames from {spans}")
        breaks_off = self.cut or short or any(seconds > end - _NEAR for seconds in self.faults[-1:])
        inside = sorted({round(seconds) for seconds in self.faults if seconds <= end - _NEAR})
        if inside:
            found.append(f"its picture is disturbed near {some([f'{seconds} s' for seconds in inside])}")
        if breaks_off:
            how = "breaks off" if self.cut or short else "ends in an error"
            found.append(f"it {how} at {end:.1f} s" + f" of {self.promised:.1f} s" * short)
        what = ", and ".join(found) or "a part of the file cannot be read"
        return f"{what}. The {len(self.times):,} frames that can be read are kept; look for a better copy"

    def remark(self) -> str:
        """Say where the times differ from the file's own, or return "" if they do not."""
        where = some([f"{seconds:.1f} s" for seconds in self.jumps])
        return where and f"its clock jumps at {where}; the frames after a jump are timed as if it had not"
