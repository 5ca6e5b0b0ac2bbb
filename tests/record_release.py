"""Records what later releases must honour. At a release: `python tests/record_release.py NAME`."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from shown_names import shown

RELEASES = Path(__file__).parent / "released"
TEXT = "The ferry leaves at dawn."
PERSONAL = {
    ".env": "PRIVATE setting",
    ".gitignore": "notes.txt\n",
    "AuthKey.pem": "PRIVATE key",
    "NOTICE.orig": "PRIVATE edit",
    "notes.txt": "PRIVATE notes",
    "usage.md": "For everyone.",
}
_PERIOD = 1031  # a prime above the number of codes, so that no two rows of a table are alike
# These keep MOSS's stand-in from ending before it has spoken.
_STEERING = {"transformer.wte.weight": slice(10), "local_transformer.ln_f.bias": slice(None)}


def first_codes(folder):
    """What the two speech bundles in `folder` begin with, in each of their voices."""
    import moss_tts_coreml
    import omnivoice_coreml

    moss = moss_tts_coreml.Pipeline(folder / "moss-tts", engine="numpy")
    omnivoice = omnivoice_coreml.Pipeline(folder / "omnivoice", engine="numpy")
    takes = {"moss-tts": moss.stream(TEXT, reference=folder / "voice.npy", greedy=True)}
    for voice in omnivoice.voices:
        takes[voice] = omnivoice.stream("Hello.", voice=voice, quality=1, duration=1)
    return {name: next(iter(take)).codes[:4].tolist() for name, take in takes.items()}


def _checkpoint(write, folder):
    """A stand-in's checkpoint whose weights repeat, so that its bundle packs into kilobytes."""
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    from safetensors.numpy import load_file, save_file

    folder.mkdir()
    write(folder)
    pattern = np.random.default_rng(0).choice([-1.5, -0.5, 0.5, 1.5], _PERIOD)
    for path in folder.rglob("*.safetensors"):
        tensors = load_file(path)
        for name, array in tensors.items():
            if array.size > 1 and array.dtype.kind != "i":
                values = array.astype(np.float32)
                spread = 2 ** np.floor(np.log2(values.std() + 1e-9))
                repeated = values.mean().round() + spread * np.resize(pattern, array.shape)
                if kept := _STEERING.get(name):
                    repeated[kept] = values[kept]
                tensors[name] = repeated.astype(array.dtype)
        save_file(tensors, path, {"format": "pt"})
    return folder


def _pull_copy(source, out):
    """Pull `source` from a loopback Hub, so that `out` has this release's receipt."""
    from bundle_edits import contents
    from loopback_hub import LoopbackHub

    hub = LoopbackHub()
    try:
        hub.add("owner/chat", contents(source))
        with tempfile.TemporaryDirectory() as home:
            settings = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": home}
            command = ["coreml-bundle", "pull", "owner/chat", "--out", str(out)]
            subprocess.run(command, env=settings, check=True)
    finally:
        hub.close()


def _write_bundles(out, scratch):
    import gemma_ru_coreml.stand_in
    import llm_coreml.stand_in
    import moss_tts_coreml.stand_in
    import omnivoice_coreml.stand_in
    import zenz_coreml.stand_in

    def run(*words):
        subprocess.run([str(word) for word in words], cwd=out, check=True)

    codec = _checkpoint(moss_tts_coreml.stand_in.write_codec, scratch / "codec")
    for model, package, options in (
        ("zenz", zenz_coreml, ["--context", 64]),
        ("gemma-ru", gemma_ru_coreml, ["--context", 96, "--prefill-length", 8]),
        ("llm", llm_coreml, ["--context", "96,128", "--prefill-length", 8]),
        ("moss-tts", moss_tts_coreml, ["--codec", codec]),
        ("omnivoice", omnivoice_coreml, ["--buckets", 128]),
    ):
        source = _checkpoint(package.stand_in.write_checkpoint, scratch / model)
        run(f"{model}-coreml", "build", "--checkpoint", source, "--out", model, *options)
    for model in ("zenz", "gemma-ru", "llm"):  # probes of audio would not pack
        run(f"{model}-coreml", "verify", model, "--positions", 16, "--engine", "numpy")

    _pull_copy(out / "llm", out / "llm-pulled")
    # The same copy, after its owner has put files of their own in it and measured it again.
    _pull_copy(out / "llm", used := out / "llm-used")
    for name, text in PERSONAL.items():
        (used / name).write_text(text)
    run("coreml-bundle", "init", used)

    recording = scratch / "noise.wav"
    soundfile.write(recording, np.random.default_rng(0).uniform(-0.5, 0.5, 72_000), 24_000)
    add = ("omnivoice-coreml", "voice", "add", "omnivoice")
    run(*add, "recorded", "--recording", recording, "--text", TEXT, "--license", "CC0")
    run(*add, "designed", "--instruct", "female, elderly", "--text", TEXT)
    moss = moss_tts_coreml.Pipeline(out / "moss-tts")
    moss_tts_coreml.runtime.voice.write_voice(out / "voice.npy", moss.encode_reference(recording))
    (out / "codes.json").write_text(json.dumps(first_codes(out)))


def main(version):
    release = RELEASES / version
    release.mkdir(parents=True, exist_ok=True)
    (release / "names.txt").write_text("\n".join(shown()) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        (out := Path(scratch, "bundles")).mkdir()
        _write_bundles(out, Path(scratch))
        with tarfile.open(release / "bundles.tar.xz", "w:xz") as archive:
            archive.add(out, ".")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "packages/bundle-spec/tests"))
    sys.path.append(str(Path(__file__).parents[1] / "packages/mlprogram/tests"))
    main(sys.argv[1])
