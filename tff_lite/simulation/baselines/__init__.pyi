from . import cifar100 as cifar100
from . import emnist as emnist
from . import models as models
from . import shakespeare as shakespeare
from .tasks import BaselineTask as BaselineTask
from .tasks import BaselineTaskDatasets as BaselineTaskDatasets
from .tasks import ClientSpec as ClientSpec
