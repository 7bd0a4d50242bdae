"""Link prediction: training on a graph's edges, scoring pairs of vertices, and suggesting new edges."""

from dgcn.nn.links.decoder import PerceptronDecoder, decoder_of
from dgcn.nn.links.metrics import link_metrics
from dgcn.nn.links.objective import SliceLinks
from dgcn.nn.links.sharded import Links

__all__ = ["Links", "PerceptronDecoder", "SliceLinks", "decoder_of", "link_metrics"]
