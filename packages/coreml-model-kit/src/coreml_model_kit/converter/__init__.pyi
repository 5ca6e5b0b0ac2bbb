from .compression.forms import (
    Matrix as Matrix,
    Weight as Weight,
    cut as cut,
    to_dense as to_dense,
    to_fp16 as to_fp16,
)
from .compression.gptq import Inputs as Inputs
from .compression.palette import palettize as palettize
from .compression.recipe import (
    PlainRecipe as PlainRecipe,
    Recipe as Recipe,
    SizedRecipe as SizedRecipe,
)
from .compression.rotation import BLOCK as BLOCK, rotate_blocks as rotate_blocks
from .compression.rounding import compress as compress, quantize as quantize
from .gemma4.config import GEMMA4_TYPES as GEMMA4_TYPES, Gemma4Config as Gemma4Config
from .gemma4.network import Gemma4 as Gemma4
from .graph import layers as layers
from .graph.builder import scope as scope
from .graph.package import (
    Function as Function,
    Input as Input,
    Range as Range,
    save_package as save_package,
)
from .graph.state import KVCache as KVCache, State as State
from .graph.tensor import (
    Tensor as Tensor,
    concat as concat,
    constant as constant,
    index_vector as index_vector,
    op as op,
    where as where,
)
from .llm.architecture import (
    ALL as ALL,
    Architecture as Architecture,
    Block as Block,
    Call as Call,
    Source as Source,
)
from .llm.calibration import Compressor as Compressor
from .llm.chunks import check_head_size as check_head_size, part_width as part_width
from .llm.compressing import write_compressed as write_compressed
from .llm.forward import Forward as Forward, Past as Past
from .llm.head import head_function as head_function, head_weight as head_weight
from .llm.links import axes as axes, link_outputs as link_outputs, link_states as link_states
from .llm.packages import (
    ChunkPackage as ChunkPackage,
    Head as Head,
    HeadPackage as HeadPackage,
    write_packages as write_packages,
)
from .llm.rope import Rope as Rope, read_rope as read_rope
from .llm.rotated import RotatedStream as RotatedStream, RotatedValues as RotatedValues
from .llm.tables import (
    table_weight as table_weight,
    write_rope as write_rope,
    write_table as write_table,
)
from .llm.tied import is_tied as is_tied
from .notices import (
    NOTICE as NOTICE,
    carry_license as carry_license,
    write_apache_license as write_apache_license,
    write_notice as write_notice,
)
