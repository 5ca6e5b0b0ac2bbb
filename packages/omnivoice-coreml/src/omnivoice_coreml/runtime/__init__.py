"""Speaks with a bundle. It takes its sizes from the bundle, and needs no torch.

The duration, the sampling and the treatment of the audio are upstream's, except for these:

- Text is composed (NFC) and loses its Markdown. A line break is a space, where upstream deletes it
  and so joins words. A typed special token is ordinary text.
- `normalize` leaves the digits of other languages, and an unknown language is an error.
- A part is at most as long as the bundle's longest bucket. Upstream splits only texts over 30 s.
- Without a voice, all parts keep one pace. Upstream applies `speed` twice to the later ones.
- Without a voice, the first part's peak sets the level, and not the whole's, so that audio streams.
"""
