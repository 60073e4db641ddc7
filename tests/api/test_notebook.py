"""What a notebook shows of a result."""

import html
import re
from dataclasses import replace

from handed_models import inputs, net

import qopt


def test_a_page_is_shown_whole_in_a_frame_of_its_own():
    result = qopt.rewrite(net(), "tidl")
    page = re.fullmatch(r'<iframe sandbox=[^<>]* srcdoc="([^"<]*)"></iframe>', result._repr_html_())
    assert html.unescape(page[1]) == result.report.to_html()


def test_another_report_is_a_table_in_which_names_stay_text():
    result = qopt.quantize(net(), inputs(), "rvc4", effort="plain", precision="int8")
    assert re.search(r">effort</th><td[^>]*>\s*plain", result._repr_html_())
    shown = replace(result.report, notes=["<script>", *["more"] * 24])._repr_html_()
    assert ("<script>" in shown, "&lt;script&gt;" in shown) == (False, True)
    assert "and 5 more" in shown
