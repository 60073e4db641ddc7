"""The pages in headless Chromium."""

import os
from dataclasses import replace

import onnx
import pytest
from planted import built, healthy

import qopt

CHROMIUM = os.environ.get("QOPT_CHROMIUM")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="`make test-pages` runs these")

MARKUP = '</script><img src=x onerror="document.title=1">{{7*7}}&amp;<!--'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield (launched := driver.chromium.launch(executable_path=CHROMIUM, args=QUIET))
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report offline, and fails if the page asks for anything or complains."""
    file, problems, contexts = tmp_path / "page.html", [], []

    def opened(report, width=1280, **options):
        file.write_text(report.to_html(), "utf-8")
        contexts.append(
            browser.new_context(offline=True, viewport={"width": width, "height": 800}, **options)
        )
        page = contexts[-1].new_page()
        page.on(
            "request", lambda request: request.url == file.as_uri() or problems.append(request.url)
        )
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.goto(file.as_uri())
        return page

    yield opened
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="module")
def report():
    return healthy().scaled("branch", 40).analyze()


def listed(page):
    return page.locator("#table tbody tr:not([hidden]) td:first-child").all_text_contents()


def chosen(page):
    return page.inner_text("#detail h3")


def test_the_verdict_comes_first_and_a_findings_layer_is_drawn(show, report):
    page = show(report)
    assert page.locator("h2").all_inner_texts() == [
        "The score is not kept",
        "Where the answers differ most",
        "Findings",
        "Outputs",
        "Error along the network",
        "Layers",
    ]
    assert report.findings[0].message in page.inner_text("#findings")
    assert chosen(page) == "branch"
    tensor = report.tensors[2]
    assert page.locator(".scatter circle").count() == len(tensor.points)
    bars = page.locator(".histogram rect.mark")
    assert bars.count() == sum(map(bool, tensor.histogram.counts))
    values = bars.last.bounding_box()["x"] - bars.first.bounding_box()["x"]
    assert page.locator(".histogram .band").bounding_box()["width"] / values == pytest.approx(
        40, rel=0.1
    )


def test_the_table_sorts_by_number_both_ways_and_filters(show, report):
    page = show(report)
    order = sorted(
        range(len(report.tensors)), key=lambda index: report.tensors[index].local_sqnr_db
    )
    page.get_by_role("button", name="Own SQNR").click()
    assert listed(page) == [str(index + 1) for index in order]
    page.get_by_role("button", name="Own SQNR").click()
    assert listed(page)[-1] == "3"
    page.fill("#filter", "POOL")
    assert sorted(listed(page)) == ["5", "7"]


def test_a_layer_is_chosen_in_the_table_by_keys_in_the_chart_and_from_a_finding(show, report):
    page = show(report)
    page.locator("#table td", has_text="deep").click()
    assert chosen(page) == "deep"
    page.keyboard.press("ArrowDown")
    assert chosen(page) == "mean"
    page.click("#chart", position={"x": 60, "y": 100})
    assert chosen(page) == "x"
    page.get_by_role("button", name="Show the layer").first.click()
    assert chosen(page) == "branch"


@pytest.mark.parametrize("width", [390, 1280])
def test_a_thousand_layers_fit_the_window_and_the_chart_zooms(show, report, width):
    tensors = [replace(report.tensors[i % 9], name=f"/block.{i}" * 9) for i in range(1000)]
    page = show(replace(report, tensors=tensors), width)
    assert len(listed(page)) == 1000
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.locator("#chart").scroll_into_view_if_needed()
    box = page.locator("#chart").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 130, box["y"] + 100)
    page.mouse.up()
    assert 10 < page.locator("#chart circle.orange").count() < 120
    page.click("#unzoom")
    assert page.locator("#chart circle.orange").count() == 1000


@pytest.mark.parametrize("width", [390, 1280])
def test_the_pictures_show_and_the_curve_rises_to_the_fix(show, width):
    report = healthy().scaled("branch", 40).analyze(target="rvc4")
    page = show(report, width)
    assert report.fixes[0].commands[0] in page.inner_text("#verdict")
    widths = page.eval_on_selector_all("#gallery img", "all => all.map(img => img.naturalWidth)")
    assert len(widths) == 6
    assert min(widths) > 0
    before, after = (page.locator(f"#curve circle.{c}").first for c in ("orange", "blue"))
    assert after.bounding_box()["y"] < before.bounding_box()["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_class_names_stay_text_beside_the_pictures(show):
    case, names = healthy().scaled("branch", 40), [f"{MARKUP}{n}" for n in range(10)]
    page = show(qopt.evaluate(case.model, case.qdq, data=case.feeds, class_names=names))
    assert MARKUP in page.inner_text("#gallery")
    assert page.locator("img[onerror]").count() == 0


def renamed(model, old):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in copy.graph.node:
        for names in (node.input, node.output):
            names[:] = [MARKUP if name == old else name for name in names]
    return copy


def test_names_stay_text_on_every_page(show, tmp_path):
    good, bad = (
        replace(c, model=renamed(c.model, "branch"), qdq=renamed(c.qdq, "branch"))
        for c in (healthy(), healthy().scaled("branch", 40))
    )
    for name, case in (("a", good), ("b", bad)):
        qopt.simulate(case.qdq, case.feeds[:1], trace=tmp_path / name)
    pool = "(float[1,3,8,8] x) => (float[1,3,4,4] y) { p = MaxPool<kernel_shape = [5, 5]>(x)  y = Relu(p) }"
    model = renamed(built(pool), "p")
    reports = (
        bad.analyze(),
        qopt.traces(tmp_path / "a", tmp_path / "b"),
        qopt.check(model, "tidl"),
        qopt.rewrite(model, "tidl").report,
    )
    for given in reports:
        page = show(given)
        assert MARKUP in " ".join(page.locator(".name").all_text_contents())
        assert page.locator("img[onerror]").count() == 0
        assert page.title() == f"qopt {given.page}"


def test_the_findings_are_readable_without_scripts(show, report):
    page = show(report, java_script_enabled=False)
    assert report.findings[0].cure in page.inner_text("#findings")


def test_rewrite_draws_the_cpus_nodes_in_their_lane_before_and_none_after(show):
    text = """(float[1,3,8,8] x) => (float[1,3,4,4] y) <float[3,3,1,1] w>
    { c = Conv(x, w)  r = Relu(c)  p = MaxPool<kernel_shape = [5, 5]>(r)  y = Conv(p, w) }"""
    before, after = show(qopt.rewrite(built(text), "tidl").report).locator(".track").all()
    track, cpu = before.bounding_box(), before.locator(".cpu").bounding_box()
    assert (
        (cpu["x"] - track["x"]) / track["width"],
        cpu["width"] / track["width"],
    ) == pytest.approx((0.5, 0.25), abs=0.01)
    assert cpu["y"] > before.locator(".npu").first.bounding_box()["y"]
    assert (after.locator(".cpu").count(), after.locator(".npu").count()) == (0, 1)
