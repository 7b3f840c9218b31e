"""The checks that type rules are made of. Each error names the argument and the way out."""

from tff_lite.types import (
    CLIENTS,
    FederatedType,
    FunctionType,
    Placement,
    PlacementError,
    SequenceType,
    StructType,
    Type,
    TypeNotAssignableError,
    has_placement,
    struct_type,
)
from tff_lite.types.structure import iter_elements


def require(holds: bool, argument: str, expected: str, found: Type) -> None:
    if not holds:
        subject = argument if " " in argument else f"`{argument}`"
        raise TypeError(f"Expected {subject} to be {expected}, but its type is {found}.")


def require_fits(found: Type, expected: Type, subject: str) -> None:
    if not expected.is_assignable_from(found):
        raise TypeNotAssignableError(f"Expected {subject} to be {expected}, but it is {found}.")


def require_sequence(found: Type, argument: str) -> Type:
    """Returns the element type of `found`."""
    require(isinstance(found, SequenceType), argument, "a sequence", found)
    return found.children()[0]


def member_at(placement: Placement, found: Type, argument: str) -> Type:
    """Returns the member type of `found`, which must be placed at `placement`."""
    match found:
        case FederatedType() if found.placement is placement:
            return found.member
        case FederatedType() if placement is CLIENTS:
            remedy = "Send it to the clients with federated_broadcast."
        case FederatedType():
            remedy = "Combine the clients' values first, for example with federated_sum."
        case _:
            remedy = f"Place it with federated_value(..., tff.{placement})."
    raise PlacementError(f"`{argument}` must be at {placement}, but its type is {found}. {remedy}")


def zipped_member(placement: Placement, found: Type, path: str = "value") -> Type:
    """Returns the struct of the members of a nest of values that are all at `placement`."""
    if not isinstance(found, StructType):
        return member_at(placement, found, path)
    fields = (
        (name, zipped_member(placement, field, f"{path}.{name}" if name else f"{path}[{index}]"))
        for index, (name, field) in enumerate(iter_elements(found))
    )
    return struct_type(fields, found.python_container)


def result_of(fn: Type, *operands: Type, argument: str) -> Type:
    """Returns what `fn` gives for `operands`."""
    require(isinstance(fn, FunctionType), argument, "a computation", fn)
    assert isinstance(fn, FunctionType)
    given = StructType(operands) if len(operands) > 1 else next(iter(operands), None)
    if not fn.takes(given):
        raise TypeNotAssignableError(f"`{argument}` takes {fn.parameter}, but it is given {given}.")
    if has_placement(fn.result):
        raise PlacementError(
            f"`{argument}` runs in one place, so it cannot return {fn.result}. Call it directly."
        )
    return fn.result
