"""The sizes and links that `bundle.json` states, so that a validator can hold the files to them."""

from bundle_spec import Draft
from bundle_spec.spec import Link, Place, Tensor
from moss_tts_coreml import contract
from moss_tts_coreml.contract import (
    AUDIO,
    CODEC_DECODER,
    CODEC_ENCODER,
    CODES,
    GLOBAL_DECODER,
    LOCAL_DECODER,
    Sizes,
)

# For each size in `config.json`, the axes that must equal it.
_AXES = {
    "channels": [(CODEC_ENCODER, AUDIO, 1), (CODEC_DECODER, AUDIO, 1)],
    "samples_per_frame": [(CODEC_ENCODER, AUDIO, 2), (CODEC_DECODER, AUDIO, 2)],
    "codebooks": [(CODEC_ENCODER, CODES, 2), (CODEC_DECODER, CODES, 2)],
    "codebook_size": [(LOCAL_DECODER, contract.AUDIO_LOGITS, 1)],
    "hidden_size": [
        (GLOBAL_DECODER, contract.HIDDEN, 1),
        (LOCAL_DECODER, contract.GLOBAL_HIDDEN, 1),
    ],
    "context_length": [
        (GLOBAL_DECODER, contract.KEY_CACHE, 3),
        (GLOBAL_DECODER, contract.VALUE_CACHE, 3),
    ],
    "prefill_limit": [(GLOBAL_DECODER, contract.INPUT_IDS, 1)],
    "sample_rate": [],
}


def declare_relations(draft: Draft, sizes: Sizes, vocab_size: int) -> None:
    for name, axes in _AXES.items():
        places = (Place(graph=graph, tensor=tensor, axis=axis) for graph, tensor, axis in axes)
        stated = Place(file=contract.CONFIG, pointer=f"/{name}")
        draft.add_dimension(name, getattr(sizes, name), stated, *places)
    draft.add_dimension("vocabulary", vocab_size)
    draft.manifest["tokenizers"][contract.TOKENIZER]["vocabulary"] = "vocabulary"
    draft.manifest["links"] = [
        Link(
            source=Tensor(graph=GLOBAL_DECODER, tensor=contract.HIDDEN),
            target=Tensor(graph=LOCAL_DECODER, tensor=contract.GLOBAL_HIDDEN),
        ),
        Link(
            source=Tensor(graph=CODEC_ENCODER, tensor=CODES),
            target=Tensor(graph=CODEC_DECODER, tensor=CODES),
        ),
    ]
