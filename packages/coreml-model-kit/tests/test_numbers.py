import random
import re

import pytest

from coreml_model_kit.runtime.text.number_words import cardinal, says_the_same
from coreml_model_kit.runtime.text.numbers import Speller, spell_numbers


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        # As WeTextProcessing 1.2.0 reads them.
        ("Pay by 3/4/2026", "Pay by the fourth of march twenty twenty six"),
        ("£1,000", "one thousand pounds"),
        ("$5 million", "five million dollars"),
        ("-5", "negative five"),
        ("5-10", "five to ten"),
        ("1 1/2", "one and a half"),
        ("13:05 pm", "thirteen o five PM"),
        ("12:00", "twelve o'clock"),
        ("5 km/h", "five kilometers per hour"),
        ("20°C", "twenty degrees Celsius"),
        ("#1", "number one"),
        ("+5", "plus five"),
        ('It was "5" (or 6), ok?', 'It was "five" (or six), ok?'),
        ("我有1,234元", "我有一千二百三十四元"),
        ("2026年3月4日", "二零二六年三月四日"),
        ("-2度", "负二度"),
        ("比分3:2", "比分三比二"),
        ("1234个", "一千二百三十四个"),
        # Where it, or wetext, says something else than is written.
        ("1,234", "one thousand two hundred and thirty four"),
        ("the 1990s", "the nineteen nineties"),
        ("5 may be", "five may be"),
        ("2 m", "two m"),
        ("$5m", "five million dollars"),
        ("$750k", "seven hundred and fifty thousand dollars"),
        ("£20 thousand", "twenty thousand pounds"),
        ("$5B", "five billion dollars"),
        ("$3.50", "three dollars and fifty cents"),
        ("$1.01", "one dollar and one cent"),
        ("£0.99", "ninety nine pence"),
        ("€3.00/month", "three euros per month"),
        ("Wait 0.5~1.5 seconds.", "Wait zero point five to one point five seconds."),
        ("0.5–1.5", "zero point five to one point five"),
        ("10-20%", "ten to twenty percent"),
        ("$20-30k", "twenty to thirty thousand dollars"),
        ("1990-1995", "nineteen ninety to nineteen ninety five"),
        ("~5 or about ~6", "about five or about six"),
        ("555-1234", "five five five, one two three four"),
        ("v1.2.3", "v one point two point three"),
        ("1234 people", "one thousand two hundred thirty four people"),
        ("In 1999 sales rose", "In nineteen ninety nine sales rose"),
        ("这所学校已有110年历史。", "这所学校已有一百一十年历史。"),
        ("1000年历史", "一千年历史"),
        ("到了2026年", "到了二零二六年"),
        ("拨打110", "拨打幺幺零"),
        ("3～5天", "三到五天"),
        ("-$5", "negative five dollars"),
        ("1 000 000 or 1.000.000", "one million or one million"),
        ("1½", "one and a half"),
        ("价格$1,234.50", "价格一千二百三十四点五零美元"),
        ("第2名", "第二名"),
        ("共1000000000000", "共一万亿"),
        ("型号GPU-A100", "型号GPU A一百"),
        ("共１２个", "共十二个"),
    ],
)
def test_numbers_are_spelled(text, spoken):
    assert Speller(text)(text) == spoken


def test_amounts_are_those_of_num2words():
    num2words = pytest.importorskip("num2words").num2words

    def words(text):
        return [word for word in re.findall(r"\w+", text) if word != "and"]

    rng = random.Random(0)
    sparse = ("".join(rng.choices("000112359", k=rng.randint(1, 15))) for _ in range(400))
    for number in (*range(130), *range(990, 1130), *map(int, sparse)):
        expected = words(num2words(number))
        assert words(cardinal(str(number), "en")) == expected
        assert words(spell_numbers(f"{number:,}", "en")) == expected
        assert words(spell_numbers(f"${number:,}", "en").strip("$"))[: len(expected)] == expected


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (10, "十"),
        (110, "一百一十"),
        (1005, "一千零五"),
        (100010, "十万零一十"),
        (10**8 + 1, "一亿零一"),
    ],
)
def test_chinese_amounts(number, words):
    assert cardinal(str(number), "zh") == words


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [
        ("1,234", "one thousand two hundred thirty four", "thousand two hundred thirty four"),
        ("1000", "one thousand", "one hundred"),
        ("-5", "minus five", "five"),
        ("3.5", "three point five", "three five"),
        ("1.05", "one point oh five", "one point five"),
        ("5-10", "five to ten", "ten to five"),
        ("3/4/2026", "march fourth twenty twenty six", "may fourth twenty twenty six"),
        ("1/2", "二分之一", "一分之二"),
        ("5kg", "五千克", "五十千克"),
    ],
)
def test_a_reading_counts_only_with_the_written_numbers(written, right, wrong):
    language = "en" if right.isascii() else "zh"
    assert says_the_same(written, right, language)
    assert not says_the_same(written, wrong, language)


@pytest.mark.parametrize("reading", ["forty", "4 two", ""])
def test_a_wrong_reading_by_the_library_is_not_used(monkeypatch, reading):
    monkeypatch.setattr("wetext.normalize", lambda *_, **__: reading)
    word = "x" * (len(reading) + 2)  # a new phrase, since readings are cached
    assert spell_numbers(f"-42.5% {word}", "en") == f"negative forty two point five percent {word}"


@pytest.mark.parametrize("language", ["en", "zh"])
def test_any_mix_of_digits_and_signs_is_spelled(language):
    rng = random.Random(0)
    pieces = [*"0123456789", "000", "12", *' ,.:/-+$%#"\\*x', " May ", "th", "个", "第", "9" * 90]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 9)))
        assert not re.search(r"\d", spell_numbers(text, language)), text


def test_each_sentence_goes_by_its_script(caplog):
    text = "It is 5. 我有5个。"
    assert Speller(text)(text) == "It is five. 我有五个。"
    assert Speller("42")("42") == "forty two"
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "Мне 5 лет. Ему 6.",
        "りんごが5個。合計6個。",
        "12. Juni war schön.",
        "Der Zug kommt um 5.",
        "El tren llega a las 5.",
        "It is ٣.",
        "It is x⁴.",
    ],
)
def test_digits_that_cannot_be_spelled_stay_with_one_notice(text, caplog):
    assert Speller(text)(text) == text
    assert caplog.text.count("Cannot spell out") == 1
