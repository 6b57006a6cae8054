-- Version 8. Adds the rotation of keys, and scheduled backups.

-- The keys that are not in use: the new ones of a rotation that has not switched yet, and old ones.
-- `secrets` has those that are in use.
CREATE TABLE spare_keys (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    role TEXT NOT NULL CHECK (role IN ('next', 'previous', 'former')),
    -- The contents of the key's files by their names, in JSON.
    files TEXT NOT NULL,
    PRIMARY KEY (kind, id)
) STRICT;

-- At most one row: the last rotation, in JSON.
CREATE TABLE rotation (only INTEGER PRIMARY KEY CHECK (only = 1), record TEXT NOT NULL) STRICT;

-- At most one row: the cluster file's `backups` and how the last of them went, in JSON.
CREATE TABLE backup_schedule (only INTEGER PRIMARY KEY CHECK (only = 1), record TEXT NOT NULL) STRICT;

-- The paths of the last good cluster file and of all that it names, in JSON.
ALTER TABLE last_load ADD COLUMN good_paths TEXT;
