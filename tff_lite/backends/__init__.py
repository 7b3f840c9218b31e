"""Where computations run, and the forms that other systems can run them in."""

from tff_lite.backends import mapreduce, native
from tff_lite.missing_names import advise_in_module

advise_in_module(__name__)
