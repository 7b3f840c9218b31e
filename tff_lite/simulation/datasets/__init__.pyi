from .client_data import ClientData as ClientData
from .pipeline import ClientDataset as ClientDataset
