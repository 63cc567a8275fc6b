"""`oh.summary`."""

from ..graph.access import Source, indexed
from ..graph.summary import Summary, summarize


def summary(model: Source) -> Summary:
    """A model's interface, opset, operator counts, parameters, multiply-accumulates and heaviest nodes.

    >>> oh.summary(oh.sample_model()).operators["Conv"]
    12
    """
    return summarize(indexed(model))
