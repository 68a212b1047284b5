"""docs/walkthrough.md shows the real calls and graph. A C++ test checks the dumps that follow."""

import re

from support import ROOT, script_output

PAGE = (ROOT / "docs/walkthrough.md").read_text()


def block(opening):
    return re.search(re.escape(opening) + r"\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_program_records_the_calls_and_the_graph_that_are_shown(tmp_path):
    source = f"""
        import quickmatch

        with quickmatch.explain() as report:
            exec({block("```python")!r})
        [totals] = report.graphs
        print(*(call.name for call in totals.graph.calls), sep="\\n")
    """
    output = script_output(source, QUICKMATCH_DUMP=str(tmp_path))
    assert output.splitlines()[1:] == block("<!-- calls -->\n```").splitlines()
    [graph] = tmp_path.glob("*.qm")
    assert graph.read_text() == block("<!-- graph -->\n```")
