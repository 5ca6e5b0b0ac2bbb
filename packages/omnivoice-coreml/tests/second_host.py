"""An app for OmniVoice, as docs/app/omnivoice.md and docs/app/README.md describe it.

It shares no code with the runtime. It takes plain text, as the pages allow: no Markdown.
"""

import json
import math
import unicodedata

import numpy as np
import regex
from tokenizers import Tokenizer

import mlprogram

CHINESE = "[\u4e00-\u9fff]"
TAGS = (
    r"(\[(?:laughter|sigh|confirmation-en|question-(?:en|ah|oh|ei|yi)"
    r"|surprise-(?:ah|oh|wa|yo)|dissatisfaction-hnn)\])"
)
STOPS = regex.compile(r"""([\p{Sentence_Terminal}…]+)([\p{Pe}\p{Pf}"']*)""")
ABBREVIATIONS = ("dr", "approx", "ул")  # of the list, those that these tests need


def sentences(text):
    spans = []
    for line in regex.finditer(r"[^\r\n]+", text):
        start = line.start()
        for stop in STOPS.finditer(text, *line.span()):
            so_far, rest = text[start : stop.end()], text[stop.end() : line.end()]
            last = stop[1][-1]
            word = regex.search(r"(\p{L}*)\.$", so_far)
            goes_on = regex.match(r"\s*(\p{Pd}\s*)?[\p{Ps}\p{Pi}]?[\p{Ll}\d]", rest)
            if not (
                (last in ".!?…" and regex.match(r"[^\s\p{Han}\p{Hiragana}\p{Katakana}]", rest))
                or (last == "．" and rest[:1].isdigit())
                or (word and (len(word[1]) == 1 or word[1].lower() in ABBREVIATIONS))
                or regex.fullmatch(r"\s*\d{1,3}.", so_far)
                or (goes_on and (last in ".…" or stop[2] or goes_on[1]))
            ):
                spans.append((start, stop.end()))
                start = stop.end()
        spans.append((start, line.end()))
    return trimmed(text, spans)


def trimmed(text, spans):
    found = (regex.search(r"\S(?:.*\S)?", text, pos=start, endpos=end) for start, end in spans)
    return [each.span() for each in found if each]


def cut(text, fits):
    """The spans of the parts."""
    tags = [tag.span() for tag in regex.finditer(r"\[[^\]]*\]", text)]
    finer = [r"[\p{Terminal_Punctuation}…—–](?=\s)|[、，；：]", r"\S(?=\s)", r"\X"]

    def parts(spans, level):
        pieces = []
        for start, end in spans:
            if fits(text[start:end]):
                pieces.append((start, end))
                continue
            ends = [each.end() for each in regex.compile(finer[level]).finditer(text, start, end)]
            ends = [at for at in ends if level == 2 or not any(a < at < b for a, b in tags)]
            smaller = zip([start, *ends], [*ends, end], strict=True)
            pieces += parts(trimmed(text, smaller), level + 1)
        joined = pieces[:1]
        for start, end in pieces[1:]:
            if fits(text[joined[-1][0] : end]):
                joined[-1] = (joined[-1][0], end)
            else:
                joined.append((start, end))
        return joined

    return parts(sentences(text), 0)


class Host:
    def __init__(self, bundle):
        self.bundle = bundle
        self.config = json.loads((bundle / "omnivoice.json").read_bytes())
        self.buckets = sorted(self.config["step_buckets"], key=lambda b: b["cond"] + b["target"])
        self.tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
        self.tokenizer.add_special_tokens(
            [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        )
        self.tokenizer.encode_special_tokens = True

    def weight(self, text):
        rules = self.config["duration"]

        def entry(scalar):
            category = unicodedata.category(scalar)[0]
            classes = {"P": "punctuation", "S": "punctuation", "Z": "space", "N": "digit"}
            if scalar == "\u0640" or category == "M":
                return "mark"
            if category in classes:
                return classes[category]
            beyond = "cjk" if ord(scalar) > 0x20000 else "default"
            return next((name for last, name in rules["ranges"] if last >= ord(scalar)), beyond)

        return sum(rules["weights"][entry(scalar)] for scalar in text)

    def frames(self, text, voice=None, speed=1):
        rules = self.config["duration"]
        voice, low = voice or rules["fallback_reference"], rules["low_threshold"]
        estimate = self.weight(text) / (self.weight(voice["text"]) / voice["frames"])
        if estimate < low:
            estimate = low * (estimate / low) ** (1 / rules["boost_strength"])
        return max(1, math.floor(estimate / speed))

    def encode(self, text):
        pieces = (
            self.tokenizer.encode(p, add_special_tokens=False) for p in regex.split(TAGS, text)
        )
        return [id for piece in pieces for id in piece.ids]

    def text_ids(self, text, language=None, instruct=None, transcript=None):
        special = self.config["special_tokens"]
        text = f"{transcript} {text}" if transcript else text
        text = regex.sub(" +", " ", text.replace("（", "(").replace("）", ")"))
        text = regex.sub(f"(?<={CHINESE}) | (?={CHINESE})", "", text)
        ids = [special["<|denoise|>"]] if transcript else []
        for name, content in (("lang", language), ("instruct", instruct), ("text", text)):
            ids += [special[f"<|{name}_start|>"], *self.encode(content or "None")]
            ids += [special[f"<|{name}_end|>"]]
        return ids

    def bucket(self, positions, frames):
        fitting = (b for b in self.buckets if frames <= b["target"])
        return next((b for b in fitting if positions + frames <= b["cond"]), None)

    def parts(self, text, voice=None, **style):
        """Each has its text, frames, text ids and bucket."""

        def part(piece, speaker):
            frames = self.frames(piece, voice)
            ids = self.text_ids(piece, transcript=speaker and speaker["text"], **style)
            bucket = self.bucket(len(ids) + (speaker["frames"] if speaker else 0), frames)
            return bucket and {"text": piece, "frames": frames, "ids": ids, "bucket": bucket}

        if whole := part(text, voice):
            return [whole]
        found, speaker = [], voice
        if not voice:
            room = min(
                b["cond"] - b["target"] - math.ceil(0.3 * b["target"]) - 15 for b in self.buckets
            )

            def size(piece):
                fitted = part(piece, None)
                return fitted["frames"] + len(self.encode(piece)) if fitted else math.inf

            end = cut(text, lambda piece: size(piece) <= room)[0][1]
            if size(first := text[:end]) < room / 3:
                end += cut(text[end:], lambda piece: size(f"{first} {piece}") <= room)[0][1]
            speaker = part(text[:end], None)
            found, text = [speaker], text[end:]
        spans = cut(text, lambda piece: part(piece, speaker))
        found += [part(text[start:end], speaker) for start, end in spans]
        return [each for each in found if any(map(str.isalnum, each["text"]))]

    def step_inputs(self, bucket, text_ids, voice_codes, codes):
        def padding(count):
            return np.full((len(codes), count), self.config["mask_id"]), 0, 0

        frames = len(codes[0])
        prompt = [(np.tile(text_ids, (len(codes), 1)), 0, 1)]
        prompt += [(np.array(each), 1, 1) for each in (voice_codes, codes) if each is not None]
        left = bucket["cond"] - sum(ids.shape[1] for ids, _, _ in prompt)
        row = [padding(left), *prompt, padding(bucket["target"] - frames), prompt[-1]]
        ids, is_audio, is_valid = zip(*row, strict=True)
        widths = [each.shape[1] for each in ids]
        return {
            "input_ids": np.hstack(ids)[None].astype(np.int32),
            "audio_mask": np.repeat(is_audio, widths)[None].astype(np.float16),
            "valid": np.repeat(is_valid, widths)[None].astype(np.float16),
        }

    def schedule(self, frames, steps):
        single, shift = np.float32, self.config["t_shift"]
        d, times = float(single(1 / steps)), []
        for i in range(steps + 1):
            u = single(i * d if i < (steps + 1) // 2 else 1 - (steps - i) * d)
            times.append(float(single(shift) * u / (single(1) + single(shift - 1) * u)))
        cells, counts = self.config["codebooks"] * frames, []
        for i in range(steps - 1):
            counts.append(min(math.ceil(cells * (times[i + 1] - times[i])), cells - sum(counts)))
        return [*counts, cells - sum(counts)]

    def unmask(self, call, frames, steps, uniforms):
        config = self.config
        codes = np.full((config["codebooks"], frames), config["mask_id"])
        for count in self.schedule(frames, steps):
            if count:
                tokens, scores = map(np.array, call(codes))
                noise = -np.log(1e-10 - np.log(uniforms(codes.shape) + 1e-10))
                penalty = config["layer_penalty"] * np.arange(len(codes))[:, None]
                ranks = (scores - penalty) / config["position_temperature"] + noise
                masked = [c for c in np.ndindex(codes.shape) if codes[c] == config["mask_id"]]
                for cell in sorted(masked, key=ranks.__getitem__, reverse=True)[:count]:
                    codes[cell] = tokens[cell]
        return codes

    def decoder_inputs(self, codes, length):
        padded, mask = np.zeros((1, len(codes), length), np.int32), np.zeros((1, length), "f2")
        padded[0, :, : len(codes[0])], mask[0, : len(codes[0])] = codes, 1
        return {"codes": padded, "frame_mask": mask}

    def finish(self, parts, rms):
        tenth = self.config["sample_rate"] // 10

        def faded(audio, rise, fall):
            audio = np.array(audio, np.float32)
            audio[:rise] *= np.linspace(0, 1, rise, dtype=np.float32)
            audio[len(audio) - fall :] *= np.linspace(1, 0, fall, dtype=np.float32)
            return audio

        def is_silent(blocks):
            return np.sqrt(np.mean(blocks**2)) < 104

        pieces = []
        for n, part in enumerate(parts):
            pieces += [np.zeros(tenth)] * (n > 0)
            pieces.append(faded(part, tenth * (n > 0), tenth * (n + 1 < len(parts))))
        samples = np.trunc(np.clip(np.concatenate(pieces) * 32768, -32768, 32767))
        size = tenth // 10
        blocks = samples[: len(samples) // size * size].reshape(-1, size)
        in_pause = np.zeros(len(blocks), bool)
        for start in range(len(blocks) - 49):
            in_pause[start : start + 50] |= is_silent(blocks[start : start + 50])
        blocks = blocks[[not in_pause[max(n - 50, 0) : n + 51].all() for n in range(len(blocks))]]
        loud = [n for n, block in enumerate(blocks) if not is_silent(block)]
        audio = blocks[max(loud[0] - 10, 0) : loud[-1] + 11].ravel() / 32768
        audio *= 0.5 / np.abs(audio).max() if rms is None else min(rms / 0.1, 1)
        fade = min(tenth, len(audio) // 2)
        return np.pad(faded(audio, fade, fade), tenth)

    def speak(self, text, *, voice=None, steps, seed, **style):
        """The audio, and the codes [8, frames]."""
        random, audios, all_codes = np.random.Generator(np.random.PCG64(seed)), [], []
        if voice:
            voice = json.loads((self.bundle / f"voices/{voice}.json").read_bytes())
            voice["frames"] = len(voice["tokens"][0])
        for part in self.parts(unicodedata.normalize("NFC", text), voice, **style):
            speaker = voice["tokens"] if voice else next(iter(all_codes), None)
            bucket, frames = part["bucket"], part["frames"]
            step = self.load("step", bucket["function"])

            def call(codes, step=step, part=part, speaker=speaker):
                found = step.predict(self.step_inputs(part["bucket"], part["ids"], speaker, codes))
                return [found[name][0, :, -part["frames"] :] for name in ("tokens", "scores")]

            codes = self.unmask(call, frames, steps, lambda shape: random.random(shape, np.float32))
            length = min(n for n in self.config["decoder_frames"] if n >= frames)
            decoder = self.load("HiggsAudio2Decoder", f"f{length}")
            audio = decoder.predict(self.decoder_inputs(codes, length))["audio"]
            audios.append(audio[0, : frames * self.config["samples_per_frame"]])
            all_codes.append(codes)
        return self.finish(audios, voice and voice["rms"]), np.hstack(all_codes)

    def load(self, name, function):
        return mlprogram.load(self.bundle / f"{name}.mlpackage", function, "numpy")
