"""`Struct` and the helpers for nests of structs."""

from tff_lite.local.tensor_helpers import assign, identity
from tff_lite.types.containers import from_container, update_struct
from tff_lite.types.structure import (
    Struct,
    flatten,
    has_field,
    is_same_structure,
    iter_elements,
    map_structure,
    name_list,
    name_list_with_nones,
    name_to_index_map,
    pack_sequence_as,
    to_elements,
    to_odict,
    to_odict_or_tuple,
)
