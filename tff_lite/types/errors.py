"""The named errors of the type system."""


class TypeNotAssignableError(TypeError):
    """A value of one type was given where another is needed."""


class TypesNotEquivalentError(TypeError):
    """Two types differ in more than their Python containers."""


class TypesNotIdenticalError(TypeError):
    """Two types differ, if only in their Python containers."""


class PlacementError(TypeError):
    """A value is not where an operator needs it."""
