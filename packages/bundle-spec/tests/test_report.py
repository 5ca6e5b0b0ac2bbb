"""The report page."""

from html.parser import HTMLParser

import numpy as np
import pytest
from lint_graphs import Graph, mb, plain_norm

import mlprogram
from bundle_spec.checks.report import write_report
from bundle_spec.console import print_findings
from mlprogram.report.plot import headroom_plot

MARKUP = '<img src=x> & "ё"'


class Page(HTMLParser):
    """A page's elements as (tag, attributes), and its runs of text as (text, class)."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.elements:
            self.texts.append((text, self.elements[-1][1].get("class")))

    def dots(self):
        return [attributes for tag, attributes in self.elements if tag == "circle"]

    def says(self, words):
        return any(words in text for text, _ in self.texts)


def read(path):
    return Page(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    path = Graph(plain_norm).save(tmp_path_factory.mktemp("report") / f"{MARKUP}.mlpackage")

    def trace_of(value):
        trace = mlprogram.Trace()
        mlprogram.load(path, trace=trace).predict({"x": np.full((1, 32), value)})
        return trace

    return trace_of


def comparison(**figures):
    return {
        "subject": MARKUP,
        "reference": "torch",
        "engine": "numpy-fp16",
        "figures": figures,
        "passed": False,
    }


def test_the_page_has_the_parity_table_the_faults_and_a_dot_for_each_op(tmp_path, traced):
    trace = traced(300.0)
    figures = comparison(
        cosine={"value": 0.9999, "minimum": 0.999},
        snr={"value": 12.5, "minimum": 40},
        kl={"value": None, "maximum": 0.1},
    )
    write_report(tmp_path / "new/report.html", title="toy", comparisons=[figures], trace=trace)
    page = read(tmp_path / "new/report.html")
    assert ("cosine 0.9999 (at least 0.999)", None) in page.texts
    assert {("snr 12.5", "bad"), ("kl not finite", "bad")} < set(page.texts)
    for words in ("0 of 1 comparisons", "block_0_norm_mul", "90000", trace.faults[0].cure):
        assert page.says(words)
    *sound, fault = page.dots()
    assert (len(sound) + 1, fault["class"]) == (len(trace.peaks), "fault")
    assert all(float(dot["cy"]) < float(fault["cy"]) for dot in sound)


def test_a_repeated_fault_is_explained_once_and_heads_the_page(tmp_path, capsys):
    def squares(x):
        return tuple(mb.square(x=x, name=f"square{n}") for n in range(57))

    trace, path = mlprogram.Trace(), Graph(squares).save(tmp_path / "m.mlpackage")
    mlprogram.load(path, trace=trace).predict({"x": np.full((1, 32), 300.0)})
    print_findings(trace.faults)
    printed, cure = capsys.readouterr().out, trace.faults[0].cure
    assert (len(trace.faults), printed.count(cure), len(printed.splitlines())) == (57, 1, 10)
    assert "and 52 more" in printed

    write_report(tmp_path / "r.html", title="toy", comparisons=[comparison()], trace=trace)
    texts = [text for text, _ in read(tmp_path / "r.html").texts]
    assert texts.index("fp16-overflow") < texts.index("57") < texts.index("Parity")
    assert sum(cure in text for text in texts) == 1
    assert "m.mlpackage:main:square56" in texts


def test_the_page_fetches_nothing_and_names_stay_text(tmp_path, traced):
    path = tmp_path / "report.html"
    write_report(path, title=MARKUP, comparisons=[comparison()], trace=traced(300.0))
    page = read(path)
    assert page.says(MARKUP)
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link", "iframe"}
    assert "url(" not in path.read_text(encoding="utf-8")


def test_a_clean_trace_is_told_from_an_empty_one_and_from_none(tmp_path, traced):
    path = tmp_path / "report.html"
    traced(1.0).write_html(path)
    assert read(path).says("No known fault")
    for trace, words in ((mlprogram.Trace(), "No fp16 op ran"), (None, "--engine numpy-fp16")):
        write_report(path, title="toy", comparisons=[], trace=trace)
        assert read(path).says(words)
        assert not read(path).says("No known fault")
    assert list(tmp_path.iterdir()) == [path]


def test_a_long_graph_keeps_its_worst_ops_in_a_plot_of_bounded_size():
    def peak(index):
        value = {12345: 6e4, 4321: 0.0}.get(index, 1.0)
        fields = {"package": "p", "function": "f", "type": "add", "layer": None, "limit": 65504}
        return mlprogram.Peak(op=f"op{index}", value=value, **fields)

    page = Page(headroom_plot([peak(index) for index in range(20000)], {"op777"}))
    assert len(page.dots()) < 1000
    assert page.says("op12345, add")
    assert page.says("op777, add")
