"""Federated learning algorithms, each a short recipe over `tff.learning.templates`."""

from tff_lite.learning.algorithms.by_client import (
    ClientMetrics,
    build_evaluation_by_client,
    client_model_weights,
)
from tff_lite.learning.algorithms.dp_sgd import build_dp_sgd, dp_sgd_epsilons, dp_sgd_noise_multiplier
from tff_lite.learning.algorithms.evaluation import build_fed_eval
from tff_lite.learning.algorithms.fed_avg import (
    build_unweighted_fed_avg,
    build_weighted_fed_avg,
    build_weighted_fed_avg_with_optimizer_schedule,
)
from tff_lite.learning.algorithms.fed_nova import build_fed_nova
from tff_lite.learning.algorithms.fed_prox import build_unweighted_fed_prox, build_weighted_fed_prox
from tff_lite.learning.algorithms.fed_sgd import build_fed_sgd
from tff_lite.learning.algorithms.kmeans import build_fed_kmeans
from tff_lite.learning.algorithms.mime import (
    build_mime_lite_with_optimizer_schedule,
    build_unweighted_mime_lite,
    build_weighted_mime_lite,
)
from tff_lite.learning.algorithms.scaffold import build_scaffold
from tff_lite.missing_names import advise_in_module

advise_in_module(__name__)
