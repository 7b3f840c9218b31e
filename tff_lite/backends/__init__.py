"""Where computations run, and the forms that other systems can run them in."""

from tff_lite.backends import mapreduce, native
