import sys

import pytest

from minicpm_runtime.gateway.database import Database, StorageError

NOTES = "CREATE TABLE notes (text TEXT)"


def write(database, text):
    with database.transaction() as db:
        db.execute("INSERT INTO notes (text) VALUES (?)", [text])


def read(database):
    with database.transaction() as db:
        return [text for (text,) in db.execute("SELECT text FROM notes")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "notes.sqlite"


def test_a_commit_is_on_disk_and_a_failed_block_is_rolled_back(path):
    database = Database(path, [NOTES])
    write(database, "kept")
    with pytest.raises(KeyError), database.transaction() as db:
        db.execute("INSERT INTO notes VALUES ('dropped')")
        raise KeyError
    assert read(Database(path, [NOTES])) == ["kept"]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_the_file_and_its_journal_are_owner_only(path):
    path.touch(mode=0o644)
    with Database(path, [NOTES]).transaction() as db:
        db.execute("INSERT INTO notes VALUES ('x')")
        assert [file.stat().st_mode & 0o777 for file in path.parent.glob("notes.*")] == [0o600, 0o600]


def test_a_deleted_row_is_in_no_file(path):
    database = Database(path, [NOTES])
    for text in ("before", "tiger", "tiger" * 5000, "after"):
        write(database, text)
    with database.transaction() as db:
        db.execute("DELETE FROM notes WHERE text LIKE 'tiger%'")
    assert not any(b"tiger" in file.read_bytes() for file in path.parent.glob("notes.*"))
    assert path.stat().st_size < 20_000


def test_an_older_file_is_migrated_and_a_newer_one_refused(path):
    write(Database(path, [NOTES]), "old")
    assert read(Database(path, [NOTES, "ALTER TABLE notes ADD COLUMN owner"])) == ["old"]
    with pytest.raises(StorageError, match="later release"):
        read(Database(path, [NOTES]))


def test_a_damaged_file_names_the_remedy_which_works(path):
    path.write_bytes(b"not a database" * 100)
    database = Database(path, [NOTES])
    with pytest.raises(StorageError, match=r"damaged.*minicpm-runtime erase"):
        read(database)
    database.erase()
    assert read(database) == []


def test_a_full_disk_is_a_clear_error_and_loses_nothing(path):
    database = Database(path, [NOTES])
    write(database, "kept")
    with pytest.raises(StorageError, match=r"full.*has space"), database.transaction() as db:
        db.execute("PRAGMA max_page_count = 4")
        db.execute("INSERT INTO notes VALUES (zeroblob(100000))")
    assert read(database) == ["kept"]


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be deleted")
def test_a_file_deleted_while_open_is_made_again(path):
    database = Database(path, [NOTES])
    write(database, "old")
    path.unlink()
    write(database, "new")
    assert read(Database(path, [NOTES])) == ["new"]
