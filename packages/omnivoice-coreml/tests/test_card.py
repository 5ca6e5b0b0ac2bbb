"""The model card's examples work as they are shown, and the variant for apps has the voices."""

import soundfile
from bundle_edits import load
from card_reader import follow_card
from omnivoice_support import write_voice

import bundle_spec
import omnivoice_coreml
from bundle_spec.spec.variants import variant_files
from omnivoice_coreml.cli import app


def test_a_visitor_speaks_with_the_compiled_models_alone(checkpoint, hub, tmp_path):
    voices = write_voice(tmp_path / "voices", "rita").parent
    options = {"checkpoint": checkpoint, "buckets": [96], "voices": voices}
    bundle = omnivoice_coreml.build(
        tmp_path / "bundle", **options
    )  # the shared one is not compiled
    _, copy, names = follow_card(bundle, hub, tmp_path)
    assert (soundfile.info(copy / "ferry.wav").frames > 0, names["audio"].size > 0) == (True, True)
    assert (list(copy.glob("*.mlpackage")), (copy / "voices/rita.json").is_file()) == ([], True)


def test_the_variant_follows_the_voices(copy, run_cli):
    voice = (copy / "voices/rita.json").read_text("utf-8")
    assert run_cli(app, "voice", "remove", copy, "rita").code == 0
    assert {each.rule for each in bundle_spec.validate(copy)} == {
        "format-missing",
        "license-missing",
    }
    assert "voices" not in load(copy)["variants"]["app"]["paths"]
    with bundle_spec.edit(copy) as draft:
        draft.write_text("voices/rita.json", voice)
    assert "voices/rita.json" in variant_files(load(copy), "app")
