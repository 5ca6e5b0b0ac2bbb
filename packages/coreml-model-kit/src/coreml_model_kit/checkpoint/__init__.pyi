from .config import Fields as Fields
from .config import read_config as read_config
from .config import require_file as require_file
from .random import default_spread as default_spread
from .random import write_random_safetensors as write_random_safetensors
from .tensors import Tensors as Tensors
from .upstream import Checkpoint as Checkpoint
from .upstream import Upstream as Upstream
