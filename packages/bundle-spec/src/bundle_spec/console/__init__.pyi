from .app import App as App
from .launch import run_program as run_program
from .options import (
    BundleArgument as BundleArgument,
    ComputeUnitsOption as ComputeUnitsOption,
    EncodingOption as EncodingOption,
    EngineOption as EngineOption,
    JsonOption as JsonOption,
)
from .output import (
    finish as finish,
    has_errors as has_errors,
    print_findings as print_findings,
    print_json as print_json,
    print_table as print_table,
    printable as printable,
)
