"""Types, their relations, and the conversion of Python values to and from them."""

from tff_lite.missing_names import advise_in_module
from tff_lite.types.analysis import (
    at_clients,
    at_server,
    check_concrete_instance_of,
    contains,
    contains_only,
    count,
    has_placement,
    is_average_compatible,
    is_numeric,
    is_scalar,
    is_shape_fully_defined,
    is_structure_of_floats,
    is_structure_of_integers,
    is_structure_of_tensors,
    is_sum_compatible,
    is_tensorflow_compatible_type,
    is_valid_bound,
    is_valid_weight,
    map_tensor_types,
    num_elements_in_shape,
    without_batch_dimension,
    without_placements,
)
from tff_lite.types.client_states import ClientStates
from tff_lite.types.core import (
    CLIENTS,
    SERVER,
    AbstractType,
    ClientStatesType,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
    Type,
    struct_type,
    to_type,
)
from tff_lite.types.errors import (
    PlacementError,
    TypeNotAssignableError,
    TypesNotEquivalentError,
    TypesNotIdenticalError,
)
from tff_lite.types.serialization import deserialize_type, serialize_type
from tff_lite.types.structure import Struct
from tff_lite.types.values import (
    MismatchError,
    build_as,
    flatten_as,
    infer_type,
    leaves_of,
    structure_from_tensor_type_tree,
    to_array,
    type_to_py_container,
    type_to_tf_tensor_specs,
    unflatten_as,
)

tensorflow_to_type = to_type
type_from_tensors = infer_type

advise_in_module(__name__)
