"""Each format, read back by a program that reads it. Users' text must come out as it went in."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from report_inputs import HOSTILE, hostile_runs, result, save
from rich.console import Console

import rapf
from rapf.report.formats import csv_text, escape_latex
from rapf.report.table import in_terminal
from rapf.terminal import plain

SHOWN = [plain(name).plain for name in HOSTILE]  # control codes are spelled out


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def test_csv_cells_are_never_formulas():
    formulas = ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "\r=1", "\uff1d1"]
    harmless = ["a=b", 'say "hi",\nthere;=1', "猫", ""]
    text = csv_text([formulas, harmless, [-1.5, 3, None, Path("=x"), "caf\udce9"]])
    assert list(csv.reader(io.StringIO(text, newline=""))) == [
        [f"'{formula}" for formula in formulas],
        harmless,
        ["-1.5", "3", "", "'=x", "caf\\udce9"],
    ]


def test_csv_report_guards_names(cli):
    save(*hostile_runs())
    cli("report", "--out", "R.CSV")
    with Path("R.CSV").open(newline="", encoding="utf-8") as file:
        assert {row["dataset"] for row in csv.DictReader(file)} == {"'=../" + " ".join(HOSTILE)}


def test_the_terminal_shows_names_as_text(cli):
    save(*hostile_runs())
    out = cli("report").out
    assert all(name in out for name in SHOWN)
    assert "\x1b" not in out


def test_a_narrow_terminal_breaks_no_word_or_number():
    save(*(result(n, held_out=n, seed=n % 2, params={"fusion_bias": n // 2 / 8}) for n in range(60, 64)))
    printed = in_terminal(rapf.load_results().tables(), Console(width=80))
    assert {"fusion_bias=3.75", "60.50", "±0.71", "Forgetting"} <= set(printed.split())


def test_markdown_renders_names_as_text(cli):
    save(*hostile_runs())
    cli("report", "--out", "r.md")
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path("r.md").read_text("utf-8"))
    layout = {"h1", "h2", "h3", "p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", html)) == layout
    assert set(SHOWN) <= set(map(unescape, re.findall(r"<td>(.*?)</td>", html)))


def compile_latex(name):
    """Return the text of the PDF, with no white space, and the log."""
    command = [program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", f"{name}.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stdout[-2000:]
    text = subprocess.run([program("pdftotext"), "-raw", f"{name}.pdf", "-"], capture_output=True, check=True).stdout
    return "".join(text.decode().split()), done.stdout


def test_latex_compiles_and_prints_names_as_text(cli):
    save(*hostile_runs())
    cli("report", "--out", "r.tex")
    source = Path("r.tex").read_text("ascii")
    assert r"\textbf{50.00}" in source
    assert r"proof\textsuperscript{{\textdagger}" in source
    printed, _ = compile_latex("r")
    for name in SHOWN[0], SHOWN[1], "[U+732B]\\x1b[31m\\n\\input{z}", "=SUM(A1)--":
        assert name.replace(" ", "") in printed


def test_latex_compiles_with_every_character(cli):
    characters = "".join(map(chr, [*range(0x500), *range(0x1E00, 0x2200), 0x1F600, 0xDC80]))
    runs = [replace(result(method=f"m{n}"), caveat=characters[n : n + 60]) for n in range(0, len(characters), 60)]
    save(*runs)
    cli("report", "--out", "r.tex")
    assert "[U+1F600]" in compile_latex("r")[0]
    assert escape_latex("e\N{COMBINING ACUTE ACCENT}") == escape_latex("é") == r"{\'e}"


def test_a_long_and_wide_latex_table_fits_its_pages(cli):
    for n in range(90):
        params = dict.fromkeys(("alpha", "fusion_bias", "replay_classes", "hinge_draws", "lr"), n + 0.12345)
        save(*(result(held_out=n, params=params, seed=seed, trained_weights=262144) for seed in (0, 1)))
    cli("report", "--out", "r.tex")
    printed, log = compile_latex("r")
    assert all(f"alpha={n + 0.12345}" in printed for n in range(90))
    assert "Overfull" not in log
    assert "too large" not in log


def test_the_page_works_in_chromium_with_no_network(cli):
    browser_path = program("chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    save(*hostile_runs(), result())
    assert cli("report", "--out", "r.html").code == 0
    address, requests, faults = Path("r.html").absolute().as_uri(), [], []
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=browser_path, args=[*quiet.split(), "--disable-sync"])
        page = browser.new_context(offline=True, bypass_csp=True).new_page()  # so that a request would be seen
        page.route("**/*", lambda route: route.continue_() if route.request.url == address else route.abort())
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        first, second = page.locator("article").all()
        widths = first.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
        cells, commands = first.locator("td").all_text_contents(), second.locator("pre").all_text_contents()
        lacking, scripts = first.locator("pre").count(), page.locator("script").count()
        page.locator("nav a").last.click()
        arrived = page.evaluate("document.querySelector(':target h2').textContent")
        page.set_viewport_size({"width": 400, "height": 800})
        overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
        browser.close()

    assert (requests, faults, scripts, lacking) == ([address], [], 0, 0)
    assert [width > 200 for width in widths] == [True] * 7
    assert set(SHOWN) <= set(cells)
    assert arrived.startswith("pets, B0 Inc2")
    assert overflow <= 0
    assert [command.startswith("rapf sweep --cache cache/pets.h5 ") for command in commands] == [True] * 4
