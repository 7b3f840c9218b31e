"""The parts that learning algorithms are composed of."""

from tff_lite.learning.templates.client_work import build_client_work, build_model_delta_client_work
from tff_lite.learning.templates.composition import compose_learning_process
from tff_lite.learning.templates.distributors import build_broadcast_process
from tff_lite.learning.templates.finalizers import (
    build_apply_optimizer_finalizer,
    build_identity_finalizer,
    reject_non_finite_update,
)
from tff_lite.learning.templates.local_training import (
    LocalTraining,
    Outcome,
    Progress,
    Server,
    TrainingOptions,
    Visit,
)
from tff_lite.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
    ModelUpdate,
)
from tff_lite.missing_names import advise_in_module

advise_in_module(__name__)
