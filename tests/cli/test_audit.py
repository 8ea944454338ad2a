import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from gradtight.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "leaking_gan.py"
STALE = """
import torch
first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(second.parameters())
loss = second(first(torch.ones(1, 2))).sum()
loss.backward(retain_graph=True)
optimizer.step()
loss.backward()
"""


def audit(folder, *arguments):
    status = main(["audit", "--json", str(folder / "report.json"), *map(str, arguments)])
    return status, json.loads((folder / "report.json").read_text())


def test_the_example_leaks_and_its_fix_works(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(EXAMPLE.parent)
    status, report = audit(tmp_path, EXAMPLE.name)
    (finding,) = report["findings"]
    assert (status, report["format"], report["steps"], report["unchecked"]) == (1, 1, 24, [])
    assert (finding["rule"], finding["optimizer"], finding["count"]) == ("leak", "opt_d", 11)
    assert "disc.0.weight" in finding["parameters"]
    assert [(place["file"], place["role"], place["source"]) for place in finding["locations"][:2]] == [
        (EXAMPLE.name, "backward", "loss_g.backward()"),
        (EXAMPLE.name, "step", "opt_d.step()"),
    ]
    assert "error[leak]: opt_d steps on gradient from loss_g" in capfd.readouterr().err

    _, call, _, _, line, *_ = finding["fix"].replace(",", "").split()
    lines = EXAMPLE.read_text().splitlines()
    lines.insert(int(line) - 1, f"    {call}")
    (tmp_path / "fixed.py").write_text("\n".join(lines))
    status, report = audit(tmp_path, "--steps", 10, tmp_path / "fixed.py")
    assert (status, report["steps"]) == (0, 10)
    assert [list(loss["feeds"]) for loss in report["losses"]] == [["opt_d"], ["opt_g"]]


def test_a_crash_on_a_stale_graph_is_explained(tmp_path):
    status, report = audit(tmp_path, "--", sys.executable, "-c", STALE)
    (finding,) = report["findings"]
    assert (status, finding["rule"]) == (1, "stale-graph")
    assert [place["line"] for place in finding["locations"]] == [7, 8, 5]
    assert "modified by an inplace operation" in report["failure"]


def test_no_verdict_without_a_step_or_after_a_failure(tmp_path):
    for code, failure in (("pass", None), ("raise SystemExit(5)", "exit status 5")):
        status, report = audit(tmp_path, "--", sys.executable, "-c", code)
        assert (status, report["steps"], report["failure"]) == (3, 0, failure)


def test_steps_gives_no_verdict_before_a_networks_first_step(tmp_path, capfd):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "net, late, teacher = (torch.nn.Linear(2, 2) for _ in range(3))\n"
        "teacher.requires_grad_(False)\n"
        "opt, spare, opt_late, opt_teacher = (torch.optim.SGD(n.parameters()) for n in (net, net, late, teacher))\n"
        "late.requires_grad_(False)\n"
        "for x in torch.randn(8, 4, 2):\n"
        "    opt.zero_grad()\n"
        "    (net(x) - teacher(x)).square().mean().backward()\n"
        "    opt.step()\n"
    )
    status, report = audit(tmp_path, "--steps", 5, tmp_path / "train.py")
    assert (status, report["verdict"]) == (3, "none")
    assert "before the first step of opt_late: raise it" in report["withheld"][0]
    assert capfd.readouterr().err.splitlines()[-1].endswith(report["withheld"][0])


def test_an_errors_message_stays_out_of_the_report(tmp_path):
    (tmp_path / "train.py").write_text("import sys, torch\nraise ValueError(sys.argv)")
    status, report = audit(tmp_path, tmp_path / "train.py", "--password", "swordfish")
    assert (status, report["failure"]) == (3, "ValueError at train.py:2")
    assert "swordfish" not in json.dumps(report)


RELEASED = Path(__file__).parents[1] / "audit" / "format-1" / "leaking_gan.json"
# After the example's leak, a second fault starts late, and the program then never ends by itself.
LATE = """
net = torch.nn.Linear(2, 2)
late = torch.optim.SGD(net.parameters(), lr=1e-4)
for step in range(10**9):
    if step < 300:
        late.zero_grad()
    net(torch.randn(4, 2)).square().mean().backward()
    late.step()
"""


def test_fail_fast_passes_a_released_baselines_finding_and_ends_at_a_new_one(tmp_path, capfd):
    (tmp_path / "train.py").write_text("\n\n" + EXAMPLE.read_text() + LATE)
    status, report = audit(tmp_path, "--baseline", RELEASED, "--fail-fast", tmp_path / "train.py")
    assert {f["rule"]: f["known"] for f in report["findings"]} == {"leak": True, "stale-grad": False}
    assert (status, report["failure"]) == (1, None)
    assert 324 < report["steps"] < 340
    text = capfd.readouterr().err
    assert (text.count("known[leak]"), text.count("error["), "--steps" in text) == (1, 1, False)


def test_the_baseline_is_not_written_over(tmp_path, capfd):
    (tmp_path / "old.json").write_bytes(RELEASED.read_bytes())
    assert (
        main(["audit", "--baseline", str(tmp_path / "old.json"), "--json", f"{tmp_path}/./old.json", str(EXAMPLE)]) == 2
    )
    assert "is the baseline" in capfd.readouterr().err
    assert (tmp_path / "old.json").read_bytes() == RELEASED.read_bytes()


def test_a_killed_job_has_shown_and_kept_what_was_sure(tmp_path):
    # The third network is in its warm-up, which only the end can tell from a missing step.
    warm_up = "import torch\nnet = torch.nn.Linear(2, 2)\nlate = torch.optim.SGD(net.parameters())\n"
    warm_up += "for x in torch.randn(40, 2):\n    net(x).sum().backward()\n"
    (tmp_path / "train.py").write_text(warm_up + EXAMPLE.read_text() + "\ninput()\n")
    command = [sys.executable, "-m", "gradtight", "audit", "--json", "report.json", "train.py"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as job:
        try:
            first = next(line for line in job.stderr if "[" in line)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert first.startswith("error[leak]: opt_d")
    report = json.loads((tmp_path / "report.json").read_text())
    assert {f["rule"]: f["severity"] for f in report["findings"]} == {"leak": "error", "never-stepped": "note"}
    assert (report["verdict"], "still running" in report["failure"]) == ("faulty", True)


def test_eager_sees_inside_a_compiled_region(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "net = torch.compile(torch.nn.Linear(2, 2), fullgraph=True)\n"
        "opt = torch.optim.SGD(net._orig_mod.parameters())\n"
        "@torch.compile(fullgraph=True)\n"
        "def loss(x):\n"
        "    return net(x).square().mean() + net(x).abs().mean().detach()\n"
        "for x in torch.randn(8, 4, 2):\n"
        "    opt.zero_grad()\n"
        "    loss(x).backward()\n"
        "    opt.step()\n"
    )
    status, report = audit(tmp_path, "--eager", tmp_path / "train.py")
    assert (status, [f["rule"] for f in report["findings"]], report["unchecked"]) == (1, ["dead-term"], [])
