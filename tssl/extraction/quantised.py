"""Load the int8 model that a cache or an index stores. This module does not import PyTorch at first."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from tssl.cache import arrays
from tssl.video.isolation import keep_ready

if TYPE_CHECKING:
    from tssl.engines.base import Engine


def int8_engine(folder: Path) -> Engine:
    """Compile the model and start a decoder while PyTorch is imported, which takes as long as both."""
    from tssl.engines import graphs

    graph = graphs.from_bytes(*arrays.read_model(folder))
    with ThreadPoolExecutor() as pool:
        ready = pool.submit(graphs.compiled, graph, "int8")
        pool.submit(keep_ready, "tssl.extraction.frames", "tssl.video.flow")
        from tssl.engines.openvino import OpenVinoEngine

        return OpenVinoEngine(graph, "int8", ready.result())
