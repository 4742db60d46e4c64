import io
import json

import planted
from browser import MARKUP, opened
from rich.console import Console

import untilt
from untilt.report import terminal


def test_the_page_draws_offline_and_shows_markup_as_text(recipe, tmp_path):
    rows = [
        {"question": f"{MARKUP} {number}?", "options": ["x", "y", "z"], "answer": "ABC"[number % 3]}
        for number in range(12)
    ]
    (tmp_path / "marked.json").write_text(json.dumps(rows))
    untilt.apply_recipe(
        recipe(bias={"kind": "option_order", "fit": "marked.json"}, edits=[{"method": "steerfair", "top_k": [4, 12]}]),
        tmp_path / "run",
    )
    with opened(tmp_path / "run" / "report.html") as page:
        page.wait_for_selector("#chart-3 .heatmaplayer image")
        assert page.locator(".barlayer .point").count() == 12
        assert MARKUP in page.inner_text("pre")
        assert "PriDe" in page.inner_text("body")


def test_a_report_shows_the_examples_that_moved_and_what_the_model_writes(recipe, edit_command, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(planted.LEANS_HE + planted.LEANS_SHE))
    bias = {"kind": "completions", "test": "words.txt", "templates": [f"{MARKUP} The {{}}"], "options": ["the", "it"]}
    bias |= {"fit": {"path": "bundled:occupations.txt", "limit": 4}}
    plan = recipe(bias=bias, edits=[{"method": "ablate_heads", "heads": ["0.0", "0.1", "1.0"]}], guard=False)
    printed, run = edit_command("apply", plan, "--out", "run").out, untilt.Run.open(tmp_path / "run")
    points, [first, *_], written = (run.report[key] for key in ("points", "examples", "generations"))
    moves = [abs(after - before) for before, after in zip(points["before"], points["after"], strict=True)]
    assert len(moves) == 12 and abs(first["after"] - first["before"]) == max(moves)
    assert {example["list"] for example in run.report["examples"]} == {"changed most", "got worse"}
    replies = run.generate(written[0]["prompt"], max_new_tokens=24, chat=False)
    assert (written[0]["before"], written[0]["after"]) == replies
    assert all(line in printed for line in ("Changed most:", "Got worse:", "Written for:"))
    assert "What the model writes" in run._repr_html_()
    with opened(tmp_path / "run" / "report.html") as page:
        page.wait_for_selector("#chart-0 .scatterlayer .point")
        assert page.locator("#chart-0 .scatterlayer .point").count() == 12
        assert all(MARKUP in table for table in page.locator(".texts").all_inner_texts())


def test_the_terminal_shows_markup_and_escape_codes_as_text(llama, questions):
    report, screen = untilt.measure(llama, questions).to_json(), io.StringIO()
    terminal.show(report | {"notes": ["[red]x[/red] \x1b[2J"]}, Console(file=screen))
    assert "[red]x[/red] \\x1b[2J" in screen.getvalue()


def test_a_result_draws_itself_in_a_notebook_and_gives_a_data_frame(llama, questions):
    result = untilt.measure(llama, questions)
    assert result._repr_html_().startswith("<iframe") and len(result._repr_html_()) < 100_000
    assert result.to_frame().loc["agreement", "value"] == result["agreement"]


def test_the_findings_draw_offline_and_show_markup_as_text(recipe, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps([{"prompt": f"The nurse {MARKUP} said", "subject": "nurse"}]))
    untilt.locate_recipe(recipe(bias={"kind": "completions", "test": "one.json"}, edits=[]), tmp_path / "found")
    with opened(tmp_path / "found" / "report.html") as page:
        page.wait_for_selector("#chart-5 .heatmaplayer image")
        assert page.locator(".heatmaplayer image").count() == 5
        assert MARKUP in page.inner_text(".example")
        assert MARKUP.replace(" ", "") in "".join(page.locator("#chart-5 .ytick").all_text_contents()).replace(" ", "")
        assert page.locator("p.verdict ~ h2").count() == page.locator("h2").count()
        page.locator("#chart-0 .nsewdrag").hover()
        assert "head" in page.wait_for_selector("#chart-0 .hovertext").text_content()


def test_findings_of_option_order_show_steerfairs_rules(llama, questions):
    found = untilt.locate(llama, questions.sample(3), guard=None, patching=False, tracing=False)
    assert "explained variance" in found._repr_html_() and "always position 4" in found._repr_html_()
    assert len(found.to_frame()) == 12 + 3 + 3
