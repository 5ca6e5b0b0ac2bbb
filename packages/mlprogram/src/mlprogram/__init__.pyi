from .analysis.costs import Cost as Cost, count_cost as count_cost
from .analysis.lint import (
    Assessment as Assessment,
    Waiver as Waiver,
    assess as assess,
    lint as lint,
)
from .comparison import compare as compare
from .coremltools_patch import patch_coremltools as patch_coremltools
from .differences import Comparison as Comparison
from .engines import load as load, uses_core_ml as uses_core_ml
from .engines.base import Model as Model, State as State
from .engines.coreml.model import COMPUTE_UNIT_NAMES as COMPUTE_UNIT_NAMES
from .engines.coreml.placement import Placement as Placement, read_placement as read_placement
from .errors import (
    Error as Error,
    InputError as InputError,
    NotFiniteError as NotFiniteError,
    PackageError as PackageError,
    UnsupportedError as UnsupportedError,
)
from .findings import Finding as Finding, OpDifference as OpDifference, Peak as Peak
from .reader.describe import describe as describe
from .reader.signature import Description as Description, Feature as Feature, Signature as Signature
from .repair import Repair as Repair, fix as fix
from .repair.editing import Change as Change
from .trace import Trace as Trace
from .types import ComputeUnits as ComputeUnits, Engine as Engine
