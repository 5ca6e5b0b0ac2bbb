from . import schema as schema, signatures as signatures
from .card_fields import FRONT_MATTER as FRONT_MATTER, HUB_MODEL as HUB_MODEL, LANGUAGE as LANGUAGE
from .digests import config_hashes as config_hashes, content_digest as content_digest
from .files import hash_file as hash_file
from .manifest import (
    MANIFEST as MANIFEST,
    UNNAMED_LICENSE as UNNAMED_LICENSE,
    Bucket as Bucket,
    Comparison as Comparison,
    Dimension as Dimension,
    Figure as Figure,
    Function as Function,
    Index as Index,
    Inside as Inside,
    JsonPlace as JsonPlace,
    License as License,
    Link as Link,
    Manifest as Manifest,
    Place as Place,
    Scales as Scales,
    Source as Source,
    Tensor as Tensor,
    Variant as Variant,
    Waiver as Waiver,
    indexed_names as indexed_names,
    read_manifest as read_manifest,
)
from .privacy import PRIVATE as PRIVATE
from .schema import violations as violations
from .sidecars import weights_file as weights_file, write_array as write_array
from .signatures import (
    Kind as Kind,
    boxes as boxes,
    each_feature as each_feature,
    function_of as function_of,
)
from .variants import variant_files as variant_files
