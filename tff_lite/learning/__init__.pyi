from . import algorithms as algorithms
from . import metrics as metrics
from . import models as models
from . import optimizers as optimizers
from . import templates as templates
from .aggregator_recipes import compression_aggregator as compression_aggregator
from .aggregator_recipes import ddp_secure_aggregator as ddp_secure_aggregator
from .aggregator_recipes import dp_aggregator as dp_aggregator
from .aggregator_recipes import robust_aggregator as robust_aggregator
from .aggregator_recipes import secure_aggregator as secure_aggregator
from .algorithms.evaluation import build_federated_evaluation as build_federated_evaluation
from .algorithms.evaluation import build_local_evaluation as build_local_evaluation
from .encoded_broadcast import build_encoded_broadcast_process as build_encoded_broadcast_process
from .encoded_broadcast import (
    build_encoded_broadcast_process_from_model as build_encoded_broadcast_process_from_model,
)
from .templates.client_work import ClientWeighting as ClientWeighting
