from .checks.metrics import (
    agreement as agreement,
    cosine as cosine,
    kl_divergence as kl_divergence,
    log_softmax as log_softmax,
    snr_db as snr_db,
)
from .checks.replay import has_non_finite as has_non_finite, run_in_fp16 as run_in_fp16
from .checks.report import write_report as write_report
from .errors import BundleChangedError as BundleChangedError, FileError as FileError
from .hub.locate import is_on_hub as is_on_hub, locate as locate
from .hub.remote import DEFAULT_BRANCH as DEFAULT_BRANCH, explain as explain
from .one_build import Stamp as Stamp
from .paths import user_path as user_path
from .session import ComputeUnitsChoice as ComputeUnitsChoice
from .strict_json import (
    format_json as format_json,
    parse_json as parse_json,
    read_json as read_json,
)
from .text_files import (
    MARK as MARK,
    MAX_BYTES as MAX_BYTES,
    decode as decode,
    iter_lines as iter_lines,
    name_of as name_of,
    read_bytes as read_bytes,
    read_text as read_text,
    refuse_pointer as refuse_pointer,
)
from .writing.compile import compile_graphs as compile_graphs
from .writing.identity import another_bundle as another_bundle, existing_bundle as existing_bundle
from .writing.probe import Lookup as Lookup, Output as Output, Tolerance as Tolerance
from .writing.transaction import Origin as Origin
