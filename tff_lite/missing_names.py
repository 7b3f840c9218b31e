"""Names that TensorFlow Federated has or had and tff_lite lacks, with what to use instead."""

import sys
from fnmatch import fnmatchcase
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_PLACED_TYPE = "Use tff.FederatedType(member, tff.CLIENTS), or tff.SERVER."
_RECONSTRUCTION = (
    "Federated reconstruction is not built. For layers that stay at each client, pass `local_layers` to "
    "tff.learning.algorithms.build_weighted_fed_avg."
)
_PERSONALIZATION = "Use tff.learning.algorithms.build_evaluation_by_client with a `fine_tuning_optimizer`."
_NO_LOOP = "Leave it out: the loop follows from the kind of data."
_OWN_DATA = "Read your copy with tff.simulation.datasets.ClientData.from_sqlite, from_hdf5 or from_function."

# By module or class: patterns of names, separated by spaces, and the advice for them.
_ADVICE = {
    "tff": {
        "analytics": "Heavy hitters (build_iblt_computation) and private histograms are not built. To count "
        "known items, use tff.federated_sum or tff.federated_secure_sum on each client's histogram.",
        "jax_computation experimental": "JAX is in tff.jax.computation.",
        "type_at_*": _PLACED_TYPE,
        "NamedTupleType": "Use tff.StructType.",
        "TypedObject": "Use tff.Value or tff.Computation.",
        "federated_apply": "Use tff.federated_map.",
        "federated_reduce": "Use tff.federated_aggregate.",
        "federated_collect": "Use tff.federated_stack or tff.aggregators.federated_sample.",
        "federated_secure_modular_sum": "Use tff.backends.mapreduce.federated_secure_modular_sum.",
        "utils": "See tff.templates, tff.aggregators and tff.structure.update_struct.",
    },
    "tff.types": {
        "type_at_*": _PLACED_TYPE,
        "ArrayShape": "A shape is a tuple of sizes, in which None is an unknown size.",
        "PlacementType": "Placements are not values. Use tff.CLIENTS or tff.SERVER in a tff.FederatedType.",
        "TypeRelation type_mismatch_error_message": "Use tff.Type.check_assignable_from and its kin.",
        "UnexpectedTypeError": "Catch TypeError.",
    },
    "tff.tensorflow": {
        "to_type": "Use tff.to_type, which takes TensorFlow's specs too.",
        "replace_intrinsics_with_bodies": "Use tff.framework.replace_intrinsics_with_bodies.",
        "transform_args transform_result": "Leave it out: computations take tensors, and give NumPy values.",
    },
    "tff.test": {
        "with_contexts": "Use tff.test.with_context, or parametrize the test by a context to enter.",
        "create_runtime_error_context set_no_default_context": "There is always a default context. "
        "tff.framework.set_default_context replaces it.",
    },
    "tff.backends": {
        "test": "The default context runs secure sums, so delete set_sync_test_cpp_execution_context and its "
        "kin, or use tff.backends.native.set_local_execution_context.",
        "xla": "Use tff.backends.native.set_local_execution_context(xla=True).",
    },
    "tff.backends.native": {
        "*mergeable* *remote*": "To use several machines, see tff.backends.native.dask_execution_context.",
        "set_*_context": "Delete the call, or use tff.backends.native.set_local_execution_context.",
        "create_*_context": "Use tff.backends.native.local_execution_context.",
        "*transform_to_native*": "Computations are compiled when called. tff.explain shows the result.",
    },
    "tff.backends.mapreduce": {
        "DistributeAggregateForm *distribute_aggregate*": "Use tff.backends.mapreduce.MapReduceForm.",
        "consolidate_and_extract_local_processing parse_tff_to_tf": "Use "
        "tff.framework.compile_local_computation_to_tensorflow.",
    },
    "tff.framework": {
        "*Context ContextStack get_context_stack": "See tff.framework.ExecutionContext and "
        "tff.framework.current_context.",
        "Remote* Mergeable*": "To use several machines, see tff.backends.native.dask_execution_context.",
        "*ExecutorFactory *executor_factory": "Use tff.backends.native.local_execution_context.",
        "FEDERATED_*": "The operators' definitions are in tff.framework.intrinsics.",
        "Placement PlacementLiteral": "Use tff.types.Placement.",
    },
    "tff.learning": {
        "build_federated_averaging_process": "Use tff.learning.algorithms.build_weighted_fed_avg.",
        "build_federated_sgd_process": "Use tff.learning.algorithms.build_fed_sgd.",
        "framework build_model_delta_optimizer_process ServerState": "Use "
        "tff.learning.templates.compose_learning_process, whose state is a "
        "tff.learning.templates.LearningAlgorithmState.",
        "from_keras_model from_compiled_keras_model": "Use tff.learning.models.from_keras_model.",
        "Model": "Use tff.learning.models.VariableModel.",
        "ModelWeights": "Use tff.learning.models.ModelWeights.",
        "BatchOutput": "Use tff.learning.models.BatchOutput.",
        "assign_weights_to_keras_model": "Use process.get_model_weights(state).assign_weights_to(model).",
        "state_with_new_model_weights": "Use process.set_model_weights(state, weights).",
        "reconstruction": _RECONSTRUCTION,
        "build_personalization_eval": _PERSONALIZATION,
        "LoopImplementation": _NO_LOOP,
        "add_debug_measurements*": "Use tff.aggregators.add_measurements, or a builder's `update_hook`.",
        "model_update_aggregator": "Use tff.learning.dp_aggregator and its kin.",
        "programs": "Use tff.fit or tff.simulation.run_training_process.",
    },
    "tff.learning.algorithms": {
        "build_fed_recon*": _RECONSTRUCTION,
        "build_personalization_eval_computation": _PERSONALIZATION,
    },
    "tff.learning.models": {"Reconstruction*": _RECONSTRUCTION},
    "tff.learning.optimizers": {"build_adafactor": "Pass a keras.optimizers.Adafactor."},
    "tff.learning.metrics": {
        "FinalizeThenSampleFactory": "Use tff.learning.metrics.finalize_then_sample.",
        "SecureSumFactory create_default_secure_sum_quantization_ranges": "Use "
        "tff.learning.metrics.secure_sum_then_finalize.",
    },
    "tff.learning.templates": {
        "build_functional_model_delta_client_work": "Use "
        "tff.learning.templates.build_model_delta_client_work, which takes every kind of model.",
    },
    "tff.program": {
        "*DataSource *DataSourceIterator": "Draw ids with tff.simulation.build_uniform_sampling_fn, and "
        "pass `data[id]`.",
        "*FederatedContext check_in_federated_context *ValueReference materialize_value": "Call computations "
        "directly: their results are always materialized.",
    },
    "tff.simulation": {
        "run_simulation*": "Use tff.simulation.run_training_process.",
        "FileCheckpointManager": "Use tff.program.FileProgramStateManager.",
        "CSVMetricsManager": "Use tff.program.CSVFileReleaseManager.",
        "TensorBoardManager": "Use tff.program.TensorBoardReleaseManager.",
        "*ClientData": "Use tff.simulation.datasets.ClientData.",
        "models": "Use tff.simulation.baselines.models.",
    },
    "tff.simulation.datasets": {"stackoverflow celeba flair gldv2 inaturalist": _OWN_DATA},
    "tff.simulation.baselines": {"stackoverflow landmark": _OWN_DATA},
    "Type": {
        "is_struct* is_tensor is_sequence is_function is_federated check_struct* check_tensor check_sequence "
        "check_function check_federated": "Use isinstance, as in isinstance(found, tff.StructType).",
    },
    "LearningAlgorithmState": {"model": "Use process.get_model_weights(state)."},
    "VariableModel": {
        "report_local_outputs federated_output_computation": "Use report_local_unfinalized_metrics and "
        "metric_finalizers.",
    },
    "TrainingOptions": {
        "broadcast_process": "Use `model_distributor`.",
        "model_update_aggregation_factory aggregation_process": "Use `model_aggregator`.",
        "loop_implementation use_experimental_simulation_loop": _NO_LOOP,
    },
}


def advice_for(owner: str, name: str) -> str | None:
    for patterns, advice in _ADVICE[owner].items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return advice
    return None


def _advise(owner: str, name: str) -> None:
    if advice := advice_for(owner, name):
        raise AttributeError(f"tff_lite has no {owner}.{name}. {advice}") from None


def advise_in_module(module_name: str) -> None:
    """Adds the advice to a module's AttributeErrors. Call it after any lazy `__getattr__` is set."""
    namespace = vars(sys.modules[module_name])
    load = namespace.get("__getattr__")

    def find(name: str) -> Any:
        _advise(module_name.replace("tff_lite", "tff"), name)
        if load is None:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return load(name)

    namespace["__getattr__"] = find


def advising(owner: Class) -> Class:
    """A class decorator that adds the advice to its instances' AttributeErrors."""

    def find(self: Any, name: str) -> Any:
        # Looking again keeps the true error of a property that failed.
        look_up = getattr(super(owner, self), "__getattr__", self.__getattribute__)  # type: ignore[arg-type]
        try:
            return look_up(name)
        except AttributeError:
            _advise(owner.__name__, name)
            raise

    owner.__getattr__ = find  # type: ignore[attr-defined]
    return owner
