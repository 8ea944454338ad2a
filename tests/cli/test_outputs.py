import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from gradtight.cli.main import main

TRACE = str(Path(__file__).parents[1] / "diff" / "format" / "fixtures" / "format-1.trace")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("open('ran', 'w')")
    Path("config.yaml").write_text("lr: 1")
    Path("link.yaml").symlink_to("config.yaml")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--html . train.py", "a file in a folder that exists"),
        ("--sarif no/a.sarif train.py", "a file in a folder that exists"),
        ("--json config.yaml/a.json train.py", "a file in a folder that exists"),
        (f"--json {'a' * 300} train.py", "cannot write"),
        ("--html train.py config.yaml", "train.py is a Python script"),
        ("--json link.yaml train.py config.yaml", "named in the program's command"),
        ("--json config.yaml train.py", "is not a report"),
        ("--html link.yaml train.py --config=config.yaml", "is not a report"),
        ("--json out --html ./out train.py", "also given to --json"),
    ],
)
def test_a_bad_path_is_refused_before_the_program_runs(capfd, arguments, words):
    before = contents()
    assert main(["audit", *arguments.split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line
    assert contents() == before


def test_a_failed_program_that_deletes_the_folder_still_gets_its_reports():
    Path("out").mkdir()
    command = [sys.executable, "-c", "import os; os.rmdir('out'); exit(7)"]
    assert main(["audit", "--html", "out/a.html", "--sarif", "out/a.sarif", "--", *command]) == 3
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.html", "a.sarif"]
    assert "exit status 7" in Path("out/a.html").read_text("utf-8")


def test_each_kind_of_report_replaces_its_older_self_but_not_what_the_program_wrote():
    reports = ["--json", "r.json", "--html", "r.html", "--sarif", "r.sarif", "--", sys.executable, "-c"]
    for status in (4, 5):
        assert main(["audit", *reports, f"exit({status})"]) == 3
        assert all(f"exit status {status}" in Path(name).read_text("utf-8") for name in reports[1:6:2])
        assert main(["diff", TRACE, TRACE, "--json", "d.json", "--html", "d.html"]) == 0
    assert main(["audit", *reports, "print('results', file=open('r.json', 'w')); exit(6)"]) == 2
    assert Path("r.json").read_text() == "results\n"
    assert "exit status 6" in Path("r.sarif").read_text("utf-8")


def test_standard_output_is_added_to_where_it_is_a_file():
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        command = [sys.executable, "-m", "gradtight", "diff", TRACE, TRACE, "--json", "/dev/stdout"]
        subprocess.run(command, stdout=log, check=True)
    text = Path("log").read_text()
    assert text.startswith("earlier\n")
    assert json.loads(text[text.index("{") :])["same"]


def test_a_link_is_written_through():
    Path("config.yaml").write_text("")
    assert main(["diff", TRACE, TRACE, "--json", "link.yaml", "--html", "diff.html"]) == 0
    assert json.loads(Path("config.yaml").read_text())["same"]
    assert "bit for bit" in Path("diff.html").read_text("utf-8")


def test_a_write_that_fails_keeps_the_old_report():
    main(["diff", TRACE, TRACE, "--html", "old.html"])
    before = contents()
    result = subprocess.run(
        [sys.executable, "-B", "-m", "gradtight", "diff", TRACE, TRACE, "--html", "old.html"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (2, "gradtight: cannot write old.html: File too large\n")
    assert contents() == before


def test_a_reader_that_has_left_changes_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gradtight", "diff", TRACE, TRACE, "--json", "diff.json"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert json.loads(Path("diff.json").read_text())["same"]


def test_sarif_that_another_tools_results_were_merged_into_stays(tmp_path):
    command = ["audit", "--sarif", str(path := tmp_path / "all.sarif"), "--", "true"]
    assert [main(command), main(command)] == [3, 3]
    log = json.loads(path.read_text())
    log["runs"].append({"tool": {"driver": {"name": "ruff"}}, "results": []})
    path.write_text(json.dumps(log))
    assert main(command) == 2
    assert json.loads(path.read_text()) == log
