import sys

import gpumuster as gm
from gpumuster.cli import rank_output
from gpumuster.cli.terminal import Terminal


def output_for(log_dir=None):
    streams = {"out": Terminal(sys.stdout), "err": Terminal(sys.stderr)}
    return rank_output.RankOutput(gm.Gang(roles={"a": gm.Role(ranks=11)}), streams, log_dir)


def test_lines_of_different_ranks_never_mix(capsys):
    output = output_for()
    for rank, data in [(0, b"one "), (10, b"two\r"), (10, b"\n10%\r20%\r"), (0, b"line\n\n"), (10, b"")]:
        output.write(("a", rank), "out", data)
    assert capsys.readouterr().out == "[a 10] two\n[a 10] 10%\n[a 0]  one line\n[a 0]  \n[a 10] 20%\n"


def test_a_line_without_an_end_is_shown_after_a_while(capsys, monkeypatch):
    output = output_for()
    monkeypatch.setattr(rank_output, "_PATIENCE", 600)
    output.write(("a", 0), "err", b"loading...")
    output.show_stale_lines()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(rank_output, "_PATIENCE", -1)
    output.show_stale_lines()
    assert capsys.readouterr().err == "[a 0]  loading...\n"


def test_a_log_that_cannot_be_written_does_not_end_the_job(capsys, tmp_path):
    output_for(tmp_path / "gone").write(("a", 0), "out", b"still here\n")
    shown = capsys.readouterr()
    assert shown.out == "[a 0]  still here\n" and "no more logs" in shown.err
