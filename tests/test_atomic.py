import pytest

from gradtight.atomic import replacing


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "report.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_link_and_the_permissions_stay(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "report.json").symlink_to(target)
    with replacing(link) as partial:
        partial.write_text(partial.suffix)
    assert link.is_symlink() and target.read_text() == ".json" and target.stat().st_mode & 0o777 == 0o640
