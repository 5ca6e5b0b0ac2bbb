"""The model card's examples work as they are shown, and so does the variant for apps."""

import soundfile
from bundle_edits import contents
from card_reader import follow_card

import bundle_spec
from moss_tts_coreml import Pipeline


def test_a_visitor_speaks_and_clones_with_the_bundles_own_script(toy, hub, tmp_path):
    card, copy, _ = follow_card(toy, hub, tmp_path)
    assert soundfile.info(copy / "cloned.wav").samplerate == 48000
    assert "48,000 Hz stereo, in frames of 80 ms" in card


def test_the_variant_for_apps_speaks_with_no_package_and_no_python_file(toy, hub, tmp_path):
    hub.add("owner/model", contents(toy))
    bundle_spec.pull("owner/model", out=tmp_path, variant="app")
    assert not {path.suffix for path in tmp_path.rglob("*")} & {".mlpackage", ".whl", ".py"}
    assert {each.rule for each in bundle_spec.validate(tmp_path)} == {"variant-copy"}
    assert next(Pipeline(tmp_path).stream("Hello.")).audio.shape == (3840, 2)
