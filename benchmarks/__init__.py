"""This project beside its peers, at the real size. docs/performance.md has the method.

The peers that the page does not describe:

- zenz: the same graph and engine, started again at each key, as the published port does.
- MOSS: our own torch model with a KV cache added, and not upstream's code.
- OmniVoice: upstream's `omnivoice` 0.2.1, on 7 s of speech in 16 steps, in a 5 s voice.
- Gemma: transformers with fp32 weights and the same pruned vocabulary. It needs 16 GiB of memory.
"""
