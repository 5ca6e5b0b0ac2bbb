"""The generated block of a model card."""

import pytest
import yaml
from bundle_edits import load
from markdown_it import MarkdownIt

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
    assert front_matter(card) == expected | {"base_model_relation": "quantized"}
    for words in (
        "Apache-2.0",
        "By nobody.",
        "upstream/toy at abc123",
        "1..8, 32",
        "cosine 0.99999",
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
    assert ("cosine" in card, "have not been compared" in card) == (False, True)


def test_only_the_block_changes_on_an_update(manifest):
    first = update_card("---\ntags: [ёлка]\n---\nBefore.\r\n", manifest) + "After.\n"
    first = first.replace("tags:", "# my comment\ntags:")
    second = update_card(first, {**manifest, "version": "2.0.0"})
    assert second == first.replace("bundle 1.0.0", "bundle 2.0.0") != first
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
        card = update_card(update_card("", manifest), manifest)
        tokens = MarkdownIt("commonmark").enable("table").parse(card[card.index(BEGIN) :])
        inline = [child for token in tokens for child in token.children or []]
        return [each.type for each in tokens + inline], [each.content for each in inline]

    structure, contents = rendered(text)
    assert structure == rendered("plain")[0]
    assert contents.count(" ".join(text.split())) == 2


@pytest.mark.parametrize("card", [BEGIN, f"{END}\n{BEGIN}", "---\n- a\n---\n", "---\n{\n---\n"])
def test_a_card_that_cannot_be_updated_safely_is_refused(manifest, card):
    with pytest.raises(BundleError, match=r"README\.md"):
        update_card(card, manifest)
