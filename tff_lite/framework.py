"""The IR, the tools that work on it, serialization and the executors."""

from tff_lite.compiler.pieces import compile_local_computation_to_tensorflow, strip_placement
from tff_lite.compiler.reductions import (
    check_contains_only_reducible_intrinsics,
    replace_intrinsics_with_bodies,
    replace_secure_intrinsics_with_insecure_bodies,
)
from tff_lite.compiler.splitting import (
    as_function_of_federated_subparameters,
    as_function_of_subparameter,
    force_align_and_split_by_intrinsics,
    normalize_all_equal_bit,
)
from tff_lite.executors.caching import CachingExecutor
from tff_lite.executors.eager import EagerExecutor
from tff_lite.executors.federating import FederatingExecutor
from tff_lite.executors.protocol import Executor, ExecutorValue
from tff_lite.executors.reference_resolving import ReferenceResolvingExecutor
from tff_lite.executors.serialization import deserialize_value, serialize_value
from tff_lite.executors.thread_pool import ThreadPoolExecutor
from tff_lite.executors.tracing import TracingExecutor
from tff_lite.frontend.computations import ConcreteComputation
from tff_lite.frontend.contexts import ExecutionContext, current_context, set_default_context
from tff_lite.frontend.serialization import (
    deserialize_computation,
    load_computation,
    save_computation,
    serialize_computation,
)
from tff_lite.ir import (
    Block,
    Call,
    CompiledComputation,
    Data,
    Intrinsic,
    Lambda,
    Literal,
    Reference,
    Selection,
    Struct,
    call_intrinsic,
    intrinsics,
    walk,
)
from tff_lite.ir import Node as ComputationBuildingBlock
from tff_lite.ir.traversal import (
    contains_called_intrinsic,
    extract_nodes_consuming,
    transform_postorder,
    transform_preorder,
)
from tff_lite.local.operators import leafwise
from tff_lite.missing_names import advise_in_module
from tff_lite.types.schema import FormatError

advise_in_module(__name__)
