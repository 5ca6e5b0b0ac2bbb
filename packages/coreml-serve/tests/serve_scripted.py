"""The chat stand-in, made to say what a test needs: tool calls and thoughts take a trained model.

It repeats the last text between « and » in its prompt, or the whole prompt if that has ECHO in it.
Everything but the choice of token is the real runtime. Its graphs can be held up: see `Gate`.
With the engine `coreml` it runs on the double, and notes the compute units of what it loads.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from coreml_model_kit.runtime.llm.chain import Chain
from llm_coreml.runtime.served import Served


def fake_mac(folder):
    import pytest
    from core_ml_double import FakeMac

    return FakeMac(pytest.MonkeyPatch(), Path(tempfile.mkdtemp(dir=folder.parent)))


class Scripted(Served):
    def __init__(self, folder, check_cancelled, **options):
        def gated(chain, chunks, ids, *others):
            with (folder / "calls").open("a") as calls:
                print(len(ids), file=calls)
            for _ in range(6000):
                if not any((folder / f"hold{pid}").exists() for pid in ("", os.getpid())):
                    break
                time.sleep(0.01)
            return run(chain, chunks, ids, *others)

        run, Chain.run = Chain.run, gated
        if mac := options["engine"] == "coreml" and fake_mac(folder):
            mac.load_error = (folder / "no-gpu").exists() and "No GPU."
        super().__init__(folder, check_cancelled, rows=1, **options)
        if mac:
            (folder / f"units-{os.getpid()}").write_text(" ".join(units for units, _ in mac.loads))
        self._logits = self._decoder.logits

    def stream(self, messages, **options):
        asked = {key: options[key] for key in ("tools", "thinking") if key in options}
        prompt, tokenizer = self.prompt_ids(messages, **asked), self._vocabulary.tokenizer
        text = tokenizer.to_bytes(prompt).decode()
        said = text if "ECHO" in text else text.rpartition("«")[2].partition("»")[0]
        encode = tokenizer.encode if "ECHO" in text else tokenizer.encode_marked
        script = [*encode(said), *self._generator.stop_ids]

        def logits(ids):
            scores, at = (
                np.zeros_like(self._logits(ids)),
                min(len(ids) - len(prompt), len(script) - 1),
            )
            if said[at:] == "ABORT":
                os.kill(os.getpid(), 9)
            if said[at:] == "RAISE":
                raise KeyError(text)
            scores[script[at]] = 100
            return scores

        self._decoder.logits = logits
        return super().stream(messages, **options)
