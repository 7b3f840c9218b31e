from . import baselines as baselines
from . import datasets as datasets
