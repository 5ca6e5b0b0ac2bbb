from .checks.replay import has_non_finite as has_non_finite, run_in_fp16 as run_in_fp16
from .checks.report import write_report as write_report
from .errors import BundleChangedError as BundleChangedError
from .hub.locate import is_on_hub as is_on_hub
from .hub.remote import DEFAULT_BRANCH as DEFAULT_BRANCH, explain as explain
from .one_build import Stamp as Stamp
from .writing.compile import compile_graphs as compile_graphs
from .writing.identity import another_bundle as another_bundle, existing_bundle as existing_bundle
from .writing.probe import Lookup as Lookup, Output as Output
from .writing.transaction import Origin as Origin
