from .adapter_config import ADAPTER_FILES as ADAPTER_FILES, base_of as base_of
from .config import (
    Fields as Fields,
    read_config as read_config,
    read_optional as read_optional,
    require_file as require_file,
    require_ids_below as require_ids_below,
)
from .lora import ADAPTER_PREFIX as ADAPTER_PREFIX, Adapter as Adapter
from .random import (
    default_spread as default_spread,
    write_random_safetensors as write_random_safetensors,
)
from .tensors import Tensors as Tensors
from .upstream import (
    LICENSE_FILES as LICENSE_FILES,
    STAND_IN as STAND_IN,
    Checkpoint as Checkpoint,
    Upstream as Upstream,
)
from .weights import Weights as Weights
