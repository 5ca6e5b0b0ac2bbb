"""The sizes that `bundle.json` states, so that a validator can hold the files to them."""

from bundle_spec import Draft
from bundle_spec.spec import Place
from zenz_coreml import contract
from zenz_coreml.converter.app_files import Contents


def declare_relations(draft: Draft, contents: Contents) -> None:
    vocabulary, context, shapes = contents.vocabulary, contents.context, contents.shapes
    contexts = [Place(file=contract.CONFIG, pointer="/context_length")]
    masks = []
    for variant in contents.variants:
        graph = variant.name
        if variant.role == "stateless" or shapes == "range":
            contexts.append(Place(graph=graph, tensor=contract.INPUT_IDS, axis=1))
        if variant.role == "stateful":
            caches = (contract.KEY_CACHE, contract.VALUE_CACHE)
            contexts += [Place(graph=graph, tensor=cache, axis=3) for cache in caches]
            masks.append(Place(graph=graph, tensor=contract.ATTENTION_MASK, axis=1))
            masks.append(Place(file=contract.CONFIG, pointer=f"/artifacts/{graph}/mask_length"))
    draft.add_dimension("context", context, *contexts)
    if masks:
        draft.add_dimension("mask_length", contract.mask_length(context, shapes), *masks)

    sizes = [Place(file=contract.CONFIG, pointer="/vocab_size")]
    if vocabulary.tokenizer.get_vocab_size() == contents.vocab_size:  # a table may have spare rows
        sizes.append(Place(tokenizer=contract.TOKENIZER))
    draft.add_dimension("vocabulary", contents.vocab_size, *sizes)
