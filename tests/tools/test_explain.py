"""quickmatch.explain(), and the device in torch.profiler."""

import html.parser
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quickmatch
from support import hidden


def on_device(*shape):
    return torch.ones(*shape).to("xla")


def test_flushes_are_attributed_to_their_lines_and_causes():
    x = on_device(5)
    with quickmatch.explain() as report:
        for _ in range(3):
            (x + 1).sum().item()
        (x * 2).nonzero()
        (x * 3).nonzero()
        y = x - 1
        quickmatch.sync()
        thread = threading.Thread(target=lambda: globals().update(elsewhere=y + 1))
        thread.start()
        thread.join()
        globals().pop("elsewhere").cpu()
    cuts = {cut.site.source: (cut.cause, cut.count) for cut in report.cuts}
    assert cuts["(x + 1).sum().item()"] == ("a value was read on the host", 3)
    assert cuts["(x * 3).nonzero()"] == ("aten::nonzero needs its arguments' values at once", 1)
    assert cuts["quickmatch.sync()"] == ("a sync", 1)
    assert "another thread" in cuts['globals().pop("elsewhere").cpu()'][0]
    assert {cut.site.user.file for cut in report.cuts} == {__file__}


kept = []


def keep_some(x, step):
    y = x.cos() * 1.5
    kept[:] = [y] * step
    return y.sum()


def write_a_row(x, step):
    x[step] = 2.5
    return x


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x, step: x[: 2 + step].erf(), "aten::erf takes f32[3,17], and took f32[2,17]"),
        (lambda x, step: x.tan().to([torch.half, torch.double][step]), "takes f64[7,17]"),
        (lambda x, step: x.sin() ** (2 + step), "a scalar of aten::pow"),
        (lambda x, step: x.log1p().softmax(step), "another dimension"),
        (lambda x, step: [x.expm1, x.ceil][step](), "aten::ceil stands where aten::expm1"),
        (
            lambda x, step: x.floor().neg() if step else x.floor(),
            "1 operation more, from aten::neg",
        ),
        (keep_some, "result of aten::mul.Tensor is still referenced"),
        (write_a_row, "starts at byte 68 of a written tensor, and did at 0"),
    ],
)
def test_a_recompilation_says_what_differed(program, expected):
    x = on_device(7, 17)
    with quickmatch.explain() as report:
        for step in range(2):
            result = program(x, step)
            quickmatch.sync()
            del result
    first, second = report.compilations
    assert first.difference is None
    assert expected in second.difference.text
    assert second.difference.site.user.file == __file__


def test_fallbacks_and_kernels_have_their_lines_forward_and_backward():
    layer, x = nn.Linear(64, 64).to("xla"), on_device(32, 64)
    with quickmatch.explain() as report:
        for _ in range(2):
            hidden = F.gelu(layer(x))
            torch.fft.rfft(hidden).abs().sum().backward()
            quickmatch.sync()
    calls = {call.operation: call for call in report.library_calls}
    assert (calls["aten::_fft_r2c"].count, calls["aten::_fft_r2c"].reason) == (
        2,
        "it has no lowering",
    )
    assert "rfft" in calls["aten::_fft_r2c"].site.source
    products = [kernel for kernel in report.kernels if "mm" in kernel.operations]
    assert {kernel.site.source for kernel in products} == {"hidden = F.gelu(layer(x))"}
    assert {kernel.site.is_backward for kernel in products} == {False, True}
    assert any("addmm + gelu" in kernel.operations for kernel in products)
    assert 0 < sum(k.seconds for k in report.kernels) <= sum(cut.seconds for cut in report.cuts)
    assert "aten::_fft_r2c" in str(report) and "test_explain.py:" in str(report)


def test_a_compiled_function_keeps_its_lines():
    @torch.compile(backend="quickmatch")
    def function(x):
        product = x @ x.T
        torch._dynamo.graph_break()
        return product.cumsum(0)

    x = on_device(40, 40)
    function(x).cpu()
    with quickmatch.explain() as report:
        function(x).cpu()
    lines = {kernel.site.source for kernel in report.kernels}
    assert lines == {"product = x @ x.T", "return product.cumsum(0)"}


def test_a_long_block_keeps_its_totals_and_not_every_graph():
    x = on_device(200)
    with quickmatch.mode("strict"), quickmatch.explain() as report:
        for size in range(100, 200):
            x[:size].tanh().cpu()
    assert (len(report.graphs), sum(kernel.count for kernel in report.kernels)) == (64, 100)


def test_a_failure_is_reported_and_ends_the_watching():
    table = on_device(3)
    with pytest.raises(IndexError), quickmatch.explain() as report:
        table[hidden(torch.tensor([5]).to("xla"))].cpu()
    runs = sum(cut.count for cut in report.cuts)
    (table + 1).cpu()
    assert "failed" in report.cuts[0].cause
    assert sum(cut.count for cut in report.cuts) == runs


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    name = tmp_path / '"><img src=x onerror=alert(1)>\x1b[2J{{7*7}}.py'
    name.write_text("(x @ x).relu().sum().item()  # </script><script>alert(2)</script>\n")
    with quickmatch.explain() as report:
        exec(compile(name.read_text(), name, "exec"), {"x": on_device(48, 48)})
    report.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert "img" not in page.tags and page.tags.count("script") == 1
    assert name.name in page.text and "<script>alert(2)</script>" in page.text
    assert not [key for key, _ in page.attributes if key == "src" or key.startswith("on")]
    assert all(value.startswith("#") for key, value in page.attributes if key == "href")
    assert "svg" in page.tags and ("class", "timeline") in page.attributes
    assert "\x1b" not in str(report)


def test_an_empty_report_prints_and_saves(tmp_path):
    with quickmatch.explain() as report:
        pass
    report.save(tmp_path / "empty.html")
    assert "Nothing ran." in str(report) and "Nothing ran." in (tmp_path / "empty.html").read_text()


def test_kernels_appear_in_torch_profiler():
    x = on_device(64, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.fft.rfft((x @ x).tanh()).cpu()
    events = {event.name: event for event in profile.events()}
    assert events["quickmatch::kernel[mm+tanh]"].cpu_parent.name == "quickmatch::graph"
    assert events["quickmatch::kernel[_fft_r2c]"].cpu_time_total > 0


def test_all_of_the_time_is_charged_to_its_line_and_its_activity():
    x = on_device(40, 40)
    with quickmatch.explain() as report:
        time.sleep(0.05)
        y = x.expm1() @ x
        z = y.erfinv()
        z.cpu()
        time.sleep(0.02)
    lines = {site.source: times for site, times in report.lines.items()}
    kinds = {line: {kind for kind in times if times[kind] > 0} for line, times in lines.items()}
    assert lines["y = x.expm1() @ x"]["Python"] >= 0.05
    assert kinds["y = x.expm1() @ x"] == {"Python", "recording", "kernels", "explain"}
    assert "fallbacks" in kinds["z = y.erfinv()"]
    assert {"planning", "copies"} <= kinds["z.cpu()"]
    assert report.times["Python"] >= 0.07
    assert sum(report.times.values()) == pytest.approx(report.seconds, rel=0.05)


def test_nested_reports_each_count_their_own_time():
    x = on_device(3)
    with quickmatch.explain() as outer:
        time.sleep(0.03)
        with quickmatch.explain() as inner:
            time.sleep(0.03)
            (x + 1).cpu()
    for report in (inner, outer):
        assert sum(report.times.values()) == pytest.approx(report.seconds, rel=0.05)
    assert outer.times["Python"] >= inner.times["Python"] + 0.03


def test_each_finding_has_its_remedy():
    x = on_device(9, 3)
    with quickmatch.explain() as report:
        for rows in (4, 5):
            x[:rows].erfinv().sum().item()
        (x + 1).nonzero()
    remedies = {each.finding: each.remedy for each in report.advice}
    for finding, remedy in {
        "1 recompilation: aten::erfinv takes f32[5,3], and took f32[4,3]": "Pad to a few",
        "a graph break: a value was read on the host": "after the step's sync",
        "aten::erfinv fell back: it has no lowering": "eager's speed",
    }.items():
        assert remedy in remedies[finding]
    assert "What to do" in str(report)
