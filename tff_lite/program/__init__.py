"""Managers that save a program's state and release its results. As in TFF, their methods are async."""

from tff_lite.missing_names import advise_in_module
from tff_lite.program.file_releases import (
    CSVFileReleaseManager,
    CSVKeyFieldnameNotFoundError,
    CSVSaveMode,
    SavedModelFileReleaseManager,
    TensorBoardReleaseManager,
)
from tff_lite.program.releases import (
    DelayedReleaseManager,
    FilteringReleaseManager,
    GroupingReleaseManager,
    LoggingReleaseManager,
    MemoryReleaseManager,
    NotFilterableError,
    PeriodicReleaseManager,
    ReleaseManager,
)
from tff_lite.program.states import (
    FileProgramStateManager,
    ProgramStateExistsError,
    ProgramStateManager,
    ProgramStateNotFoundError,
)

advise_in_module(__name__)
