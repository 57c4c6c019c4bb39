"""The catalogue's tables, and the steps from each older version of them."""

VERSION = 3
APPLICATION_ID = int.from_bytes(b"VLAD")

_BY_FILE = "CREATE INDEX photos_by_file ON photos (file, time)"
_BY_STATUS = "CREATE INDEX photos_by_status ON photos (modified, bytes, inode)"

SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE settings (key TEXT PRIMARY KEY, value);
CREATE TABLE photos (
    row INTEGER PRIMARY KEY AUTOINCREMENT, id UNIQUE NOT NULL, file BLOB, in_folder INTEGER NOT NULL,
    bytes INTEGER, modified INTEGER, digest BLOB, width INTEGER NOT NULL, height INTEGER NOT NULL, metadata TEXT,
    named INTEGER NOT NULL DEFAULT 1, changed INTEGER, inode INTEGER, time REAL, fps REAL, complete INTEGER
);
CREATE TABLE descriptors (row INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE patches (row INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, data BLOB NOT NULL);
{_BY_FILE};
{_BY_STATUS};
"""

STEPS_FROM = {
    1: (
        "ALTER TABLE photos ADD COLUMN named INTEGER NOT NULL DEFAULT 1",
        "ALTER TABLE photos ADD COLUMN changed INTEGER",
        "ALTER TABLE photos ADD COLUMN inode INTEGER",
        "UPDATE photos SET named = 0 WHERE id = file",
        _BY_STATUS,
    ),
    2: (
        "ALTER TABLE photos ADD COLUMN time REAL",
        "ALTER TABLE photos ADD COLUMN fps REAL",
        "ALTER TABLE photos ADD COLUMN complete INTEGER",
        "DROP INDEX IF EXISTS photos_by_file",
        _BY_FILE,
    ),
}

# The columns of an `Entry`. A reader takes an older catalogue as it is.
ENTRY_COLUMNS = {
    1: "id, id IS NOT file, file, in_folder, metadata, NULL",
    2: "id, named, file, in_folder, metadata, NULL",
    3: "id, named, file, in_folder, metadata, time",
}

# Whether a photo has anything that describing its file would not bring back.
IS_PRECIOUS = "(named OR coalesce(metadata, 'null') != 'null')"
