"""The ways in which two computations can fail to form a process."""


class TemplateInitFnParamNotEmptyError(TypeError):
    """`initialize` takes an argument."""


class TemplateStateNotAssignableError(TypeError):
    """A state that is returned does not fit the state that `next` takes."""


class TemplateNotMeasuredProcessOutputError(TypeError):
    """`next` does not return a `MeasuredProcessOutput`."""


class TemplateNextFnNumArgsError(TypeError):
    """`next` takes too few or too many arguments."""


class TemplateNotFederatedError(TypeError):
    """Something that must be placed is not."""


class TemplatePlacementError(TypeError):
    """Something is at the wrong placement."""


class AggregationNotFederatedError(TemplateNotFederatedError):
    """Something that an aggregation takes or returns is not placed."""


class AggregationPlacementError(TemplatePlacementError):
    """Something that an aggregation takes or returns is at the wrong placement."""
