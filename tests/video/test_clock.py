import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tssl.video.clock import Clock, median_fps


def plain_clock(seconds, fps):
    """Return the frame nearest to each tick that has one, and whether nearly all ticks have one."""
    if all(1 / 1.3 <= gap * fps <= 1.3 for gap in np.diff(seconds)):
        return list(range(len(seconds))), True
    nearest = {}
    for frame, exact in enumerate(seconds * fps):
        tick = round(exact)
        nearest[tick] = min(nearest.get(tick, (1, frame)), (abs(exact - tick), frame))
    return [frame for _, frame in nearest.values()], 1.3 * len(nearest) >= max(nearest) + 1


@given(
    st.lists(
        st.tuples(st.integers(1, 80), st.sampled_from([5, 24, 30, 60, 240]), st.sampled_from([0, 0.9])),
        min_size=1,
        max_size=5,
    )
)
def test_the_clock_against_a_plain_loop(videos):
    rng = np.random.default_rng(0)
    times = [
        np.cumsum([0, *(1 + jitter * rng.uniform(-1, 1, count - 1)) / fps]) for count, fps, jitter in videos
    ]
    clock = Clock(np.array(list(map(len, times))), enumerate(times), 25)
    for video, seconds in enumerate(times):
        frames = clock.frames(np.array([video]), np.arange(clock.lengths[video])[None])[0]
        assert (frames.tolist(), clock.steady[video]) == plain_clock(seconds, 25)


def test_the_median_frame_rate_leaves_still_images_out():
    assert median_fps(np.array([1, 1, 1, 26, 31, 61]), np.array([0, 0, 0, 1.0, 1.0, 1.0])) == 30
