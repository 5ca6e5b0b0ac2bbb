from .benchmark import (
    Measurement as Measurement,
    describe_machine as describe_machine,
    in_fresh_process as in_fresh_process,
    peak_memory_mib as peak_memory_mib,
    timed as timed,
)
from .blaming import (
    OTHER_CAUSES as OTHER_CAUSES,
    Fixes as Fixes,
    build_with as build_with,
    fault_in as fault_in,
    least_share as least_share,
    wider_bits as wider_bits,
    wider_calibrated_bits as wider_calibrated_bits,
    with_blame as with_blame,
)
from .build import new_bundle as new_bundle, require_compiled as require_compiled
from .evaluate_speech import (
    Case as Case,
    Evaluation as Evaluation,
    evaluate_samples as evaluate_samples,
)
from .extras import require_converter as require_converter, require_extra as require_extra
from .llm.texts import (
    cut_texts as cut_texts,
    open_texts as open_texts,
    read_calibration as read_calibration,
    to_be_continued as to_be_continued,
)
from .llm.verify import (
    Expected as Expected,
    Verifier as Verifier,
    all_must_hold as all_must_hold,
    stated_stops as stated_stops,
    stop_agreement as stop_agreement,
    verify_language_model as verify_language_model,
)
from .parity import (
    NEAR_TIE as NEAR_TIE,
    Bound as Bound,
    Judgement as Judgement,
    LogitParity as LogitParity,
    compare as compare,
    logit_bounds as logit_bounds,
    logit_figures as logit_figures,
    precision_of as precision_of,
)
from .vectors.dry_run import Call as Call, DryRun as DryRun
from .vectors.file import (
    Steps as Steps,
    Vector as Vector,
    summarize as summarize,
    write_vectors as write_vectors,
)
from .vectors.llm import decoder_vectors as decoder_vectors
from .vectors.shared import (
    DOCUMENTS as DOCUMENTS,
    TEXTS as TEXTS,
    Uniforms as Uniforms,
    sample_vectors as sample_vectors,
    sentence_vectors as sentence_vectors,
    text_vectors as text_vectors,
    token_vectors as token_vectors,
)
from .verify import (
    Evidence as Evidence,
    Verification as Verification,
    run_verification as run_verification,
)
