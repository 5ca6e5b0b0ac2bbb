"""The model card's examples work as they are shown."""

from card_reader import follow_card


def test_a_visitor_converts_with_the_one_variant_that_the_card_names(toy, hub, tmp_path, capsys):
    card, _, _ = follow_card(toy, hub, tmp_path)
    assert capsys.readouterr().out.splitlines().count("日本語") == 2
    assert "language:\n- ja\n" in card
