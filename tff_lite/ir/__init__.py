"""The typed intermediate representation that computations are traced into."""

from tff_lite.ir.building import Bindings, fresh_name, make_lambda, pack_parts, select_all, select_parts
from tff_lite.ir.evaluation import Evaluator, Function, Leaves, intrinsic_arguments, split_fields
from tff_lite.ir.nodes import (
    Block,
    Call,
    CompiledComputation,
    Data,
    Intrinsic,
    Lambda,
    Literal,
    Node,
    Reference,
    Selection,
    Struct,
    call_intrinsic,
)
from tff_lite.ir.traversal import rewrite, walk
