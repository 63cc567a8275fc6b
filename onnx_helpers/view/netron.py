"""`oh.open_in_netron`."""

import atexit
import shutil
import tempfile
from pathlib import Path

from ..core.errors import UnsupportedError
from ..graph.access import Source, copied, stored
from ..graph.shapes import annotate_shapes
from ..storage.write import write_model


def open_in_netron(model: Source, *, browse: bool = True) -> str:
    """Serve a copy of the model as it is now, with its shapes, in Netron on this machine, and give the address.

    It needs the `netron` extra. The server runs until `netron.stop()`.

    >>> oh.open_in_netron(oh.sample_model())  # doctest: +SKIP
    'http://127.0.0.1:8080'
    """
    try:
        import netron
    except ImportError as error:
        raise UnsupportedError("Netron is not installed; run: pip install netron") from error
    graph, folder = copied(model), tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    annotate_shapes(graph)
    write_model(stored(graph), path := Path(folder, "model.onnx"))  # unchecked: a broken model is worth a look too
    host, port = netron.start(str(path), ("127.0.0.1", 0), browse=browse)
    return f"http://{host}:{port}"
