import re

from build_farm.report.progress import Display, shown_progress


def test_a_later_round_of_a_build_replaces_the_total(capsys):
    with shown_progress() as progress:
        for total in (1, 2):
            progress.planned(5, total)
            progress.finished(None, None, 0)
    assert re.findall(r"\[(.*)\] done", capsys.readouterr().err) == ["1/1", "2/2"]


def test_a_transfer_counts_bytes(capsys):
    with Display("copying", in_bytes=True) as progress:
        progress.planned(2048)
        progress.moved(2048)
    assert capsys.readouterr().err.startswith("[2.0 KiB of 2.0 KiB] done in ")
