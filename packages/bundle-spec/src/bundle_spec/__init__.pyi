from .checks.diff import Diff as Diff, diff as diff
from .checks.lint import lint as lint
from .checks.replay import replay as replay
from .checks.validate import validate as validate
from .errors import BundleError as BundleError, FileError as FileError
from .hub.locate import locate as locate
from .hub.pull import Pull as Pull, pull as pull
from .publish.push import Push as Push, push as push
from .session import ComputeUnitsChoice as ComputeUnitsChoice, Session as Session
from .writing.compile import compile_bundle as compile_bundle
from .writing.draft import Draft as Draft
from .writing.init import init as init
from .writing.probe import Probe as Probe, Tolerance as Tolerance
from .writing.transaction import create as create, edit as edit
