"""What `bundle.json` says of a chain of chunks. The runtime reads the chain from these links."""

from collections.abc import Collection, Iterable, Sequence
from typing import cast

from bundle_spec import Draft
from bundle_spec.spec import Function, Link, Place, Tensor
from coreml_model_kit.llm_names import HIDDEN, HIDDEN_OUT

Stage = tuple[str, str]
"""A graph, and one of its functions."""


def link_outputs(draft: Draft, chain: Sequence[Stage], hidden_out: str = HIDDEN_OUT) -> None:
    """An input comes from the latest output of its name, or the stream from `hidden_out`."""
    links, sources = draft.manifest.setdefault("links", []), dict[str, Tensor]()
    for stage in chain:
        function = _function(draft, stage)
        fed = (name for name in function["inputs"] if name in sources)
        links += [Link(source=sources[name], target=_tensor(stage, name)) for name in fed]
        for name in function["outputs"]:
            sources[HIDDEN if name == hidden_out else name] = _tensor(stage, name)


def link_states(draft: Draft, prefill: Sequence[Stage], decode: Sequence[Stage]) -> None:
    """States go both ways."""
    for pair in zip(prefill, decode, strict=False):
        for state in _function(draft, pair[0])["states"]:
            a, b = (_tensor(stage, state) for stage in pair)
            draft.manifest["links"] += [Link(source=a, target=b), Link(source=b, target=a)]


def axes(draft: Draft, stages: Iterable[Stage], tensors: Collection[str], axis: int) -> list[Place]:
    """This axis of these tensors, in each stage that has them."""
    return [
        cast(Place, {**_tensor(stage, name), "axis": axis})
        for stage in stages
        for function in [_function(draft, stage)]
        for name in (*function["inputs"], *function["outputs"], *function["states"])
        if name in tensors
    ]


def _function(draft: Draft, stage: Stage) -> Function:
    graph, function = stage
    return draft.manifest["graphs"][graph]["functions"][function]


def _tensor(stage: Stage, name: str) -> Tensor:
    graph, function = stage
    if function == "main":
        return Tensor(graph=graph, tensor=name)
    return Tensor(graph=graph, function=function, tensor=name)
