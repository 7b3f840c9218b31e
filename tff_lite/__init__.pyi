from . import aggregators as aggregators
from . import learning as learning
from . import simulation as simulation
