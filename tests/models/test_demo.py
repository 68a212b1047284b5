"""The program behind `make demo`."""

import re

import pytest

from examples import train_transformer


@pytest.fixture
def demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["train_transformer.py", *map(str, arguments)])
        train_transformer.main()
        return capsys.readouterr().out

    return run


def test_it_learns_a_named_file_as_eager_does(demo, tmp_path):
    file = tmp_path / "naïve text.txt"
    file.write_text("Les naïves \x1b[31m hirondelles reviennent au printemps.\n" * 20, "utf-8")
    output = demo(file, "--steps", 20)
    ours, eager = (
        [float(loss) for loss in re.search(rf"^{name} +(\S+) +(\S+)", output, re.M).groups()]
        for name in ("Quickmatch", "eager")
    )
    assert ours == pytest.approx(eager, abs=0.02)
    assert ours[1] < ours[0] / 2
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("contents", "complaint"), [(b"short", "has 5 characters"), (b"\xff" * 99, "as UTF-8 text")]
)
def test_it_says_what_is_wrong_with_a_file(demo, tmp_path, capsys, contents, complaint):
    (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit):
        demo(tmp_path / "text")
    assert complaint in capsys.readouterr().err
