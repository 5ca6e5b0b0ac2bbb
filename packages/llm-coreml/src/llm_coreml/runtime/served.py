"""The entry point that coreml-serve finds."""

from pathlib import Path
from typing import Any

from bundle_spec import Session
from coreml_model_kit.llm_names import Rows
from coreml_model_kit.runtime import CancelCheck, Description, Reply, Stream
from llm_coreml.contract import DEFAULT_SAMPLING
from llm_coreml.runtime.bundle import open_decoder, read_config, read_vocabulary
from llm_coreml.runtime.pipeline import Pipeline


class Served(Pipeline):
    def __init__(self, folder: Path, check_cancelled: CancelCheck, **options: Any) -> None:
        super().__init__(folder, **options)
        self._decoder.share(check_cancelled)

    @staticmethod
    def describe(folder: Path, rows: Rows = "auto", **options: Any) -> Description:
        session = Session(folder, **options)
        config = read_config(session)
        return Description(
            capabilities=("completion", *read_vocabulary(session).abilities),
            architecture=config["architecture"],
            context=open_decoder(session, rows=rows).context,
            width=config["hidden_size"],
            sampling=_stated_sampling(config),
        )

    def complete(self, prompt: str, *, schema: Any = None, **options: Any) -> Stream[Reply]:
        ids = self._generator.raw_ids(prompt, self._vocabulary.tokenizer.prefix)
        return self._generator.generate(ids, constrain=self._schemas.constraint(schema), **options)


def _stated_sampling(config: dict[str, Any]) -> dict[str, float]:
    """An older bundle does not record it, so there it is whatever is no default of transformers."""
    if "stated_sampling" in config:
        return config["stated_sampling"]
    sampling = config["sampling"].items()
    return {key: value for key, value in sampling if value not in (0, DEFAULT_SAMPLING.get(key))}
