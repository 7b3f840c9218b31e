from . import baselines as baselines
from . import datasets as datasets
from .dataset_computations import SequenceTypeNotAssignableError as SequenceTypeNotAssignableError
from .dataset_computations import SequenceTypeNotFoundError as SequenceTypeNotFoundError
from .dataset_computations import (
    compose_dataset_computation_with_computation as compose_dataset_computation_with_computation,
)
from .dataset_computations import (
    compose_dataset_computation_with_iterative_process as compose_dataset_computation_with_iterative_process,
)
from .dataset_computations import (
    compose_dataset_computation_with_learning_process as compose_dataset_computation_with_learning_process,
)
from .fitting.history import History as History
from .fitting.privacy import Privacy as Privacy
from .training_loop import EVALUATION_METRICS_PREFIX as EVALUATION_METRICS_PREFIX
from .training_loop import EVALUATION_TIME_KEY as EVALUATION_TIME_KEY
from .training_loop import ROUND_NUMBER_KEY as ROUND_NUMBER_KEY
from .training_loop import ROUND_TIME_KEY as ROUND_TIME_KEY
from .training_loop import TRAINING_TIME_KEY as TRAINING_TIME_KEY
from .training_loop import build_uniform_sampling_fn as build_uniform_sampling_fn
from .training_loop import run_training_process as run_training_process
