"""A study's folder resumes from what is whole, and is refused if it has been edited."""

import errno
import shutil
from pathlib import Path

import filelock
import pytest
from helpers import approx

from jaxbreg.cli import study as command
from jaxbreg.cli.main import main
from jaxbreg.studies import plan

STORED = Path(__file__).parents[1] / "stored"
# Commit c5a6c81 wrote these two, and kept no checksums. A full disk stopped the second.
FINISHED, STOPPED = STORED / "study_format_1", STORED / "study_format_1_stopped"
WHOLE, PARTIAL = "replicates.csv", "replicates.partial"


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """After its header, the study has 6 blocks of 4 replicates, each replicate of 2 lines."""
    blocks, results = plan.Setting.blocks, {}

    def blocks_once(setting, indices, **options):
        """Every study that this file runs has one config, so equal blocks share their results."""
        key = setting.draws.key.tobytes(), indices
        if key not in results:
            results[key] = list(map(list, blocks(setting, indices)))
        return results[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan.Setting, "blocks", blocks_once)
        patch.setattr("jaxbreg.studies.study.WRITE_SECONDS", float("inf"))
        patch.setattr(plan, "MOST_BLOCK_OUTCOMES", 8)
        patch.setattr(command, "_plot_errors", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    shutil.copy(STOPPED / "config.toml", folder)
    assert resume(folder) == 0
    return folder


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "out")


@pytest.fixture
def fitted(monkeypatch):
    """The number of replicates that are run in each setting."""
    lengths, blocks = [], plan.Setting.blocks

    def counted(setting, indices, **options):
        lengths.append(len(indices))
        return blocks(setting, indices)

    monkeypatch.setattr(plan.Setting, "blocks", counted)
    return lengths


def resume(folder):
    return main(["study", str(folder / "config.toml"), "--out", str(folder)])


def lines(path):
    return path.read_bytes().splitlines(keepends=True)


def keep(path, count, tail=b""):
    path.write_bytes(b"".join(lines(path)[:count]) + tail)


def stop(folder, count, tail=b""):
    (folder / "summary.csv").unlink()
    keep((folder / WHOLE).rename(folder / PARTIAL), count, tail)


def edit_number(path, line, digit):
    """Change one decimal of an estimate, and nothing else."""
    texts = lines(path)
    cells = texts[line].split(b",")
    number = bytearray(cells[5])
    number[1 + digit] ^= 1
    texts[line] = b",".join([*cells[:5], number, *cells[6:]])
    path.write_bytes(b"".join(texts))


def assert_refused(folder, message, capsys):
    def contents():
        return {path: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}

    before = contents()
    assert resume(folder) == 2
    assert message in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize(
    ("count", "tail", "entries", "torn", "refitted"),
    [
        (0, b"estim", 1, b"", 24),
        (20, 9 * b"\0", 4, b"", 16),
        (25, b"", 4, b"8 3fa", 16),  # the lines are whole, and their checksum is not
        (24, b"separate_kl,,300,0,11,0.7", None, b"", 16),  # cut after it was written
        (49, b"", None, b"", 0),
        (20, b"separate_kl,,300,0,9,0.7", 0, b"", 15),  # with no checksums
    ],
)
def test_only_unfinished_blocks_are_fitted_again(
    count, tail, entries, torn, refitted, whole, folder, fitted
):
    stop(folder, count, tail)
    keep(folder / "checksums.txt", entries, torn)
    if entries == 0:
        (folder / "checksums.txt").unlink()
    assert [resume(folder), resume(folder)] == [0, 0]
    assert sum(fitted) == refitted
    for name in WHOLE, "summary.csv":
        assert lines(folder / name) == lines(whole / name)


@pytest.mark.parametrize(("line", "block"), [(1, "2 to 9"), (24, "18 to 25"), (48, "42 to 49")])
@pytest.mark.parametrize("name", [WHOLE, PARTIAL])
def test_an_edited_number_is_refused(name, line, block, folder, capsys):
    if name == PARTIAL:
        stop(folder, None)
    edit_number(folder / name, line, digit=12)
    assert_refused(folder, f"lines {block} do not match", capsys)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("run.json", lambda t: t.replace('"format": 1', '"format": 2'), "needs a newer jaxbreg"),
        ("run.json", lambda t: t[1:], "not the record of a study"),
        ("config.toml", lambda t: t.replace("mean = 1", "mean = 2"), "another study"),
        ("checksums.txt", lambda t: t[:-10], "covers 41 of its 49 lines"),
        (WHOLE, lambda t: t.replace(",", ";"), "has been edited"),
        (WHOLE, lambda t: t.replace("converged", "ridge", 1), "has been edited"),
        (WHOLE, lambda t: t + t.splitlines()[-1], "has been edited"),
        (WHOLE, lambda t: "".join(t.splitlines(True)[:-2]), "has been edited"),
    ],
)
def test_a_folder_in_doubt_is_left_alone(name, edit, message, folder, capsys):
    (folder / name).write_text(edit((folder / name).read_text()))
    assert_refused(folder, message, capsys)


def test_edited_replicates_that_are_moved_away_are_made_again(whole, folder):
    (folder / WHOLE).unlink()
    assert resume(folder) == 0
    assert lines(folder / WHOLE) == lines(whole / WHOLE)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_windows_line_endings_are_no_edit(has_checksums, whole, folder):
    if not has_checksums:
        (folder / "checksums.txt").unlink()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert resume(folder) == 0
    assert lines(folder / "summary.csv") == lines(whole / "summary.csv")


@pytest.mark.parametrize("missing", [[], ["summary.csv"]])
def test_a_folder_of_format_one_opens_and_gains_checksums(missing, tmp_path, capsys):
    shutil.copytree(FINISHED, tmp_path, dirs_exist_ok=True, ignore=lambda *_: missing)
    assert resume(tmp_path) == 0
    assert ("taken as they stand" in capsys.readouterr().err) == bool(missing)
    for name in "summary.csv", WHOLE:
        assert (tmp_path / name).read_text() == (FINISHED / name).read_text()
    edit_number(tmp_path / WHOLE, 1, digit=12)
    assert_refused(tmp_path, "has been edited", capsys)


def test_the_summary_of_a_folder_of_format_one_shows_an_edit(tmp_path, capsys):
    shutil.copytree(FINISHED, tmp_path, dirs_exist_ok=True)
    edit_number(tmp_path / WHOLE, 3, digit=4)
    assert_refused(tmp_path, "does not give the summary.csv", capsys)


def test_a_stopped_folder_of_format_one_resumes(whole, tmp_path, fitted):
    shutil.copytree(STOPPED, tmp_path, dirs_exist_ok=True)
    assert resume(tmp_path) == 0
    assert sum(fitted) == 24 - 9
    assert lines(tmp_path / WHOLE)[:19] == lines(STOPPED / PARTIAL)[:19]
    resumed, fresh = (
        [float(line.split(b",")[5] or "nan") for line in lines(out / WHOLE)[1:]]
        for out in (tmp_path, whole)
    )
    assert resumed == approx(fresh, abs=1e-6, nan_ok=True)


def test_only_the_same_config_may_use_a_folder(folder, tmp_path, capsys):
    config, text = tmp_path / "study.toml", (folder / "config.toml").read_text()
    before = lines(folder / "summary.csv")
    for start, status in ("\ufeff# The same, with a byte-order mark.\r\n", 0), ("seed = 1\n", 2):
        config.write_text(start + text, encoding="utf-8")
        assert main(["study", str(config), "--out", str(folder)]) == status
    assert "Choose a new --out" in capsys.readouterr().err
    assert lines(folder / "summary.csv") == before


def test_a_locked_folder_is_refused(folder, capsys):
    with filelock.FileLock(folder / ".lock"):
        assert_refused(folder, "Another study is running", capsys)
    assert resume(folder) == 0


def test_a_file_system_without_locks_still_serves(folder, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    assert resume(folder) == 0
    assert "without a lock" in capsys.readouterr().err
