from .analysis.lint.registry import CHECKS as CHECKS
from .caches import compiled_cache as compiled_cache
from .comparison.lockstep import Lockstep as Lockstep
from .comparison.stepping import Allowance as Allowance, Stepper as Stepper
from .differences import combine as combine
from .dtypes import pack_bits as pack_bits, unpack_bits as unpack_bits
from .engines.coreml.compiler import (
    compile_package as compile_package,
    require_macos as require_macos,
)
from .engines.saved_inputs import as_image as as_image
from .findings import Severity as Severity, group_repeats as group_repeats
from .ops import run_op as run_op
from .reader.describe import class_labels as class_labels
from .reader.files import (
    HEAD_BYTES as HEAD_BYTES,
    LFS_POINTER as LFS_POINTER,
    is_web_page as is_web_page,
    refuse_broken_link as refuse_broken_link,
)
from .reader.mlmodelc import is_compiled as is_compiled
from .reader.mlmodelc.layout import OUR_COMPILER as OUR_COMPILER
from .reader.mlpackage.package import Package as Package
from .reader.mlpackage.wire import wire_fields as wire_fields
from .reader.weights import EMPTY_WEIGHT_FILE as EMPTY_WEIGHT_FILE
from .report import (
    Markup as Markup,
    fault_summary as fault_summary,
    table as table,
    tag as tag,
    trace_sections as trace_sections,
    verdict as verdict,
    write_page as write_page,
)
from .report.comparison import percent as percent
from .toolchain import (
    import_coremltools as import_coremltools,
    keeping_interrupts as keeping_interrupts,
)
from .writer.model import write_compiled as write_compiled
from .writer.provenance import program_differences as program_differences
