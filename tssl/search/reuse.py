"""An index has read its videos out already, so other commands take their components from it if they can."""

from contextlib import suppress
from typing import TYPE_CHECKING

from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import TOKENS
from tssl.features.readout import cache_components, span_components
from tssl.features.spans import WHOLE_VIDEO, Components
from tssl.search.builder import SubIndexBuilder
from tssl.search.index import VideoIndex

if TYPE_CHECKING:
    from tssl.temporal.head import Head


def _indexed(cache: FeatureCache, videos: list[str], head: Head) -> Components | None:
    """Return the components in the index beside the cache, if it is exact and up to date with both."""
    with suppress(TsslError):  # there is no index, or it is unfinished or damaged
        index = VideoIndex.open(cache.path.resolve().with_name("index"), device="cpu")
        builder, origin = SubIndexBuilder(cache, head, 0.0, True, SILENT), index.find_cache()
        is_own = origin is not None and origin.samefile(cache.path)
        if is_own and builder.serves(index.videos) and builder.current(index.videos):
            return index.videos.components(index.stored_vectors(videos))
    return None


def video_components(
    cache: FeatureCache, videos: list[str], head: Head | None, progress: Progress = SILENT
) -> Components:
    """Return components of whole videos, which give the same features as those of `cache_components`.

    An index keeps only a component's direction. That is all that fusion reads of those which a head makes
    from flow, but not of those from the tokens, which are quick to read again.
    """
    if head is None or not head.settings.motion or (indexed := _indexed(cache, videos, head)) is None:
        return cache_components(cache, videos, head, progress)
    return indexed | span_components((({TOKENS: cache.track(video)}, WHOLE_VIDEO) for video in videos), None)
