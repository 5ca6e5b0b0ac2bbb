"""The generated block of a model card."""

import sys
import tarfile

import pytest
import yaml
from bundle_edits import load
from card_reader import follow_card
from manual_pages import ROOT
from markdown_it import MarkdownIt

import mlprogram
from bundle_spec import BundleError
from bundle_spec.publish.card import BEGIN, END, update_card


@pytest.fixture
def manifest(toy):
    return load(toy)


def front_matter(card):
    return yaml.safe_load(card.split("---\n")[1])


def test_the_block_has_licence_base_model_contract_and_parity(manifest):
    card = update_card("", manifest)
    expected = {"license": "apache-2.0", "base_model": ["upstream/toy"], "library_name": "coreml"}
    assert front_matter(card) == expected | {
        "base_model_relation": "quantized",
        "tags": ["coreml", "ios", "macos"],
    }
    for words in (
        "Apache-2.0",
        "By nobody.",
        "(https://huggingface.co/upstream/toy) at `abc123`",
        "1..8, 32",
        "Cosine similarity 0.99999",
    ):
        assert words in card[card.index(BEGIN) : card.index(END)]
    assert "No run of these files on Apple hardware is recorded." in card


def test_two_base_models_are_no_merge_unless_the_author_says_so(manifest):
    manifest["sources"]["codec"] = {"location": "upstream/codec"}
    earlier = "---\nbase_model: [upstream/codec, upstream/toy]\n---\n"
    for card, relation in [
        ("", "quantized"),
        (earlier, "quantized"),
        ("---\nbase_model_relation: merge\n---\n", "merge"),
    ]:
        fields = front_matter(update_card(card, manifest))
        assert (len(fields["base_model"]), fields["base_model_relation"]) == (2, relation)


def test_figures_for_other_files_are_not_shown(manifest):
    manifest["files"]["embed.bin"]["sha256"] = "0" * 64
    card = update_card("", manifest)
    assert ("cosine" in card.lower(), "have not been compared" in card) == (False, True)


def test_only_the_block_changes_on_an_update(manifest):
    first = update_card("---\ntags: [ёлка]\n---\nBefore.\r\n", manifest) + "After.\n"
    first = first.replace("tags:", "# my comment\ntags:")
    second = update_card(first, {**manifest, "version": "2.0.0"})
    assert second == first.replace("| 1.0.0 |", "| 2.0.0 |") != first
    assert ("Before.\r\n" in second, front_matter(second)["tags"]) == (True, ["ёлка"])


def test_several_licences_are_all_named_for_the_hub(manifest):
    manifest["licenses"].append({"id": "CC-BY-NC-4.0", "files": ["LICENSE"]})
    fields = front_matter(update_card("---\nlicense: mit\n---\n", manifest))
    assert (fields["license"], fields["license_name"]) == ("other", "apache-2.0-and-cc-by-nc-4.0")


@pytest.mark.parametrize(
    "text",
    [f"<script>x</script> {END}", "a | b\n\n# c", "![x](y) **z** `w` &lt;", "- a", "1. a", "---"],
)
def test_text_from_a_manifest_stays_text(manifest, text):
    def rendered(words):
        manifest["description"] = manifest["graphs"]["head"]["compression"] = words
        manifest["card"] = {
            "notes": [words],
            "facts": {words: words},
            "subjects": {"*": words},
            "examples": [{"text": words, "language": words, "code": f"```\n{words}\n{BEGIN}"}],
        }
        card = update_card(update_card("", manifest), manifest)
        tokens = MarkdownIt("commonmark").enable("table").parse(card[card.index(BEGIN) :])
        inline = [child for token in tokens for child in token.children or []]
        return [each.type for each in tokens + inline], [each.content for each in inline]

    structure, contents = rendered(text)
    assert structure == rendered("plain")[0]
    assert contents.count(" ".join(text.split())) == 7


@pytest.mark.parametrize("card", [BEGIN, f"{END}\n{BEGIN}", "---\n- a\n---\n", "---\n{\n---\n"])
def test_a_card_that_cannot_be_updated_safely_is_refused(manifest, card):
    with pytest.raises(BundleError, match=r"README\.md"):
        update_card(card, manifest)


def test_the_hub_gets_the_task_and_languages_below_the_authors_own_lines(manifest):
    manifest["card"] = {"task": "translation", "languages": ["en"], "tags": ["toy"]}
    fields = front_matter(update_card("", manifest))
    assert (fields["pipeline_tag"], fields["language"], fields["tags"][-1]) == (
        "translation",
        ["en"],
        "toy",
    )
    own = "---\n# Norwegian\nlanguage: [no]\npipeline_tag: other\n"
    card = update_card(f"{own}---\n", manifest)
    assert (card.startswith(own), front_matter(card)["pipeline_tag"]) == (True, "other")
    assert front_matter(update_card("---\n{a: 1}\n---\n", manifest))["a"] == 1


def test_subjects_with_one_name_are_shown_at_their_worst_and_never_rounded_up(manifest):
    def row(subject, top1, kl, passed):
        figures = {"top1": {"value": top1}, "mean_kl": {"value": kl}, "positions": {"value": 600}}
        return {
            "subject": subject,
            "reference": "torch",
            "engine": "native",
            "figures": figures,
            "passed": passed,
        }

    manifest["card"] = {"subjects": {"*": "The next token"}}
    manifest["verification"]["comparisons"] = [
        row("a", 1, 0.25, False),
        row("b", 0.9997, 1e-5, True),
    ]
    assert (
        "| The next token | The same first choice 99.9% of the time; KL divergence 0.25 "
        "(the worst of 2 checks, 1,200 positions in all) | **failed** |"
    ) in update_card("", manifest)


def test_a_device_is_named_only_while_its_run_is_of_these_files(cli, bundle, fake_mac):
    assert cli("replay", bundle, "--record").code == 0
    manifest = load(bundle)
    chip = manifest["replays"][0]["chip"].replace("_", r"\_")
    assert f"| Tested on | {chip}" in update_card("", manifest)
    manifest["files"]["probes/steps.bin"]["sha256"] = "0" * 64
    assert "| Tested on | No run of these files on Apple" in update_card("", manifest)


@pytest.fixture
def portable_coremltools():
    """The patch is for good, so the other tests get their coremltools back by hand."""
    modules = [each for name, each in sys.modules.items() if name.startswith("coremltools.")]
    before = [dict(vars(module)) for module in modules]
    mlprogram.patch_coremltools()
    yield
    if sys.platform != "darwin":
        del sys.modules["coremltools.libcoremlpython"]
    for module, names in zip(modules, before, strict=True):
        vars(module).update(names)


def test_anyones_model_is_downloaded_and_called_as_its_card_shows(
    toy, hub, tmp_path, portable_coremltools
):
    _, _, names = follow_card(toy, hub, tmp_path, "staging")
    assert names["outputs"]["hidden"].shape == (1, 32)


@pytest.mark.parametrize(
    ("model", "fact"),
    [
        ("zenz", "| Context | "),
        ("llm", "| Context | "),
        ("moss-tts", "| Sample rate | 48,000 Hz |"),
    ],
)
def test_a_bundle_from_before_cards_had_facts_still_gets_them(tmp_path, model, fact):
    with tarfile.open(ROOT / "tests/released/0.3.0/bundles.tar.xz") as archive:
        (member,) = (each for each in archive if each.name.endswith(f"{model}/bundle.json"))
        archive.extract(member, tmp_path, filter="data")
    card = update_card("", load(tmp_path / model))
    assert (fact in card, "ct.models." in card) == (True, True)
