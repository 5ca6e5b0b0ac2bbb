"""The model card's examples work as they are shown."""

from card_reader import follow_card


def test_a_visitor_proofreads_with_the_one_variant_that_the_card_names(toy, hub, tmp_path):
    card, copy, names = follow_card(toy, hub, tmp_path)
    assert names["result"].text.endswith(" ты пришёл так рано?")
    assert not list(copy.glob("*.mlpackage"))
    assert "| Context | 128 tokens |" in card
