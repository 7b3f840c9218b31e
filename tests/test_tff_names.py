"""Each name of TensorFlow Federated's tutorials works, or its error names the alternative."""

import functools
import re
import subprocess
import sys

import numpy as np
import pytest

import tff_lite as tff
from tff_lite import missing_names

WORKING = {
    "": "federated_computation federated_broadcast federated_eval federated_map federated_max federated_mean "
    "federated_min federated_select federated_sum federated_value federated_zip sequence_reduce Computation "
    "TensorType StructType SequenceType FederatedType to_type CLIENTS SERVER tf_computation",
    "tensorflow.": "computation",
    "types.": "TensorType to_type tensorflow_to_type at_clients",
    "templates.": "IterativeProcess MeasuredProcessOutput AggregationProcess",
    "aggregators.": "UnweightedAggregationFactory SumFactory MeanFactory clipping_factory zeroing_factory "
    "PrivateQuantileEstimationProcess DifferentiallyPrivateFactory EncodedSumFactory SecureSumFactory",
    "learning.": "dp_aggregator build_federated_evaluation build_encoded_broadcast_process_from_model",
    "learning.algorithms.": "build_weighted_fed_avg build_unweighted_fed_avg build_fed_eval",
    "learning.models.": "from_keras_model functional_model_from_keras VariableModel FunctionalModel "
    "ModelWeights BatchOutput",
    "learning.optimizers.": "Optimizer build_sgdm",
    "learning.templates.": "compose_learning_process build_broadcast_process build_apply_optimizer_finalizer "
    "ClientWorkProcess ClientResult",
    "simulation.": "compose_dataset_computation_with_iterative_process",
    "simulation.datasets.": "emnist.load_data shakespeare.load_data",
}
ALTERNATIVES = {
    "analytics.heavy_hitters.iblt.build_iblt_computation": "federated_secure_sum",
    "backends.native.set_sync_local_cpp_execution_context": "set_local_execution_context",
    "backends.test.set_sync_test_cpp_execution_context": "set_local_execution_context",
    "learning.algorithms.build_fed_recon": "local_layers",
    "learning.algorithms.build_fed_recon_eval": "local_layers",
    "learning.models.ReconstructionModel": "local_layers",
    "jax_computation": "tff.jax.computation",
    "type_at_server": "FederatedType",
    "federated_secure_modular_sum": "backends.mapreduce",
    "federated_reduce": "federated_aggregate",
    "learning.build_federated_averaging_process": "build_weighted_fed_avg",
    "learning.build_federated_sgd_process": "build_fed_sgd",
    "learning.framework.build_model_delta_optimizer_process": "compose_learning_process",
    "learning.from_keras_model": "models.from_keras_model",
    "learning.Model": "VariableModel",
    "learning.state_with_new_model_weights": "set_model_weights",
    "learning.build_personalization_eval": "build_evaluation_by_client",
    "simulation.run_simulation": "run_training_process",
    "simulation.FileCheckpointManager": "FileProgramStateManager",
}


def resolve(path):
    return functools.reduce(getattr, path.split("."), tff)


def test_the_tutorials_names_exist():
    for prefix, names in WORKING.items():
        for name in names.split():
            assert resolve(prefix + name) is not None


@pytest.mark.parametrize("path", ALTERNATIVES)
def test_a_missing_name_gives_its_alternative(path):
    with pytest.raises(AttributeError, match=ALTERNATIVES[path]):
        resolve(path)


@pytest.mark.parametrize("owner", missing_names._ADVICE)
def test_advice_is_given_and_names_only_what_exists(owner):
    for patterns, advice in missing_names._ADVICE[owner].items():
        for path in re.findall(r"tff\.([\w.]*\w)", advice):
            resolve(path)
        for pattern in patterns.split() if owner.startswith("tff") else ():
            with pytest.raises(AttributeError, match=re.escape(advice)):
                resolve(f"{owner}.{pattern.replace('*', 'x')}".removeprefix("tff."))


def test_old_attributes_and_keywords_give_their_alternatives():
    struct = tff.to_type({"is_tensor": np.int32})
    assert struct.is_tensor == tff.TensorType(np.int32)
    for found in struct, struct[0]:
        with pytest.raises(AttributeError, match="isinstance"):
            found.is_struct()
    with pytest.raises(AttributeError, match="get_model_weights"):
        _ = tff.learning.templates.LearningAlgorithmState(*range(5)).model
    with pytest.raises(TypeError, match="`broadcast_process`. Use `model_distributor`"):
        tff.learning.algorithms.build_weighted_fed_avg(None, None, broadcast_process=None)


def test_other_attribute_errors_stay_as_they_are():
    class Broken(tff.learning.models.VariableModel):
        input_spec = property(lambda self: self.misspelt)

    Broken.__abstractmethods__ = frozenset()
    with pytest.raises(AttributeError, match="misspelt"):
        _ = Broken().input_spec
    with pytest.raises(AttributeError, match="report_local_unfinalized_metrics"):
        Broken().report_local_outputs()
    assert not hasattr(tff, "nothing")
    assert not hasattr(tff.types, "nothing")


def test_advice_does_not_wait_for_tensorflow():
    script = (
        "import sys, tff_lite as tff; hasattr(tff.learning, 'Model'); sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
