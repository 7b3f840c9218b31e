"""Federated learning algorithms, each a short recipe over `tff.learning.templates`."""

from tff_lite.learning.algorithms.evaluation import build_fed_eval
from tff_lite.learning.algorithms.fed_avg import build_unweighted_fed_avg, build_weighted_fed_avg
