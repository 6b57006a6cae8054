-- Version 1. Times are Unix seconds.

-- CAs, the cluster's secrets, and what commands need to know of the cluster file.
CREATE TABLE vault (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

-- A row stays after its machine leaves the cluster file, so that a mistaken edit loses nothing.
CREATE TABLE machines (
    id INTEGER PRIMARY KEY,
    -- The machine's position in the cluster file, or NULL if the file does not list it.
    position INTEGER,
    name TEXT NOT NULL,
    mac TEXT NOT NULL,
    domain TEXT NOT NULL,
    is_controller INTEGER NOT NULL,
    admission TEXT NOT NULL,
    -- The machine's installer cannot detect a finished install.
    always_erases INTEGER NOT NULL,
    settings TEXT NOT NULL,
    -- When the 24-hour enrolment window opened.
    opened_at INTEGER NOT NULL,
    retired_at INTEGER,
    is_installed INTEGER NOT NULL DEFAULT 0,
    -- Set by a reinstall, until that is carried out.
    install_id TEXT,
    booted_at INTEGER,
    heard_at INTEGER,
    -- What the node last said was wrong.
    problem TEXT
) STRICT;
CREATE INDEX machines_by_name ON machines (name);

CREATE TABLE keys (
    machine INTEGER NOT NULL REFERENCES machines,
    fingerprint TEXT NOT NULL,
    status TEXT NOT NULL CHECK (status IN ('admitted', 'pending', 'former')),
    address TEXT NOT NULL,
    -- When the key was admitted, or last asked to be. NULL for a former key that has not asked
    -- again.
    at INTEGER,
    reason TEXT NOT NULL,
    PRIMARY KEY (machine, fingerprint)
) STRICT;
CREATE INDEX keys_by_fingerprint ON keys (fingerprint);
CREATE UNIQUE INDEX one_key_for_a_machine ON keys (machine) WHERE status = 'admitted';
CREATE UNIQUE INDEX one_machine_for_a_key ON keys (fingerprint) WHERE status = 'admitted';

-- In this table and in events, machine 0 means no machine.
CREATE TABLE certificates (
    id INTEGER PRIMARY KEY,
    machine INTEGER NOT NULL,
    subject TEXT NOT NULL,
    names TEXT NOT NULL,
    serial TEXT NOT NULL,
    not_before INTEGER NOT NULL,
    not_after INTEGER NOT NULL,
    is_current INTEGER NOT NULL
) STRICT;
CREATE INDEX certificates_by_machine ON certificates (machine, not_after);
CREATE INDEX current_certificates ON certificates (machine, subject, not_after) WHERE is_current;

CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    machine INTEGER NOT NULL,
    kind TEXT NOT NULL,
    text TEXT NOT NULL,
    at INTEGER NOT NULL,
    times INTEGER NOT NULL
) STRICT;
CREATE INDEX events_by_machine ON events (machine, kind);

-- The latest installer's report. Nothing in it is authenticated.
CREATE TABLE installs (
    mac TEXT PRIMARY KEY,
    run TEXT NOT NULL,
    phase TEXT NOT NULL,
    detail TEXT NOT NULL,
    percent INTEGER,
    at INTEGER NOT NULL,
    line_count INTEGER NOT NULL
) STRICT;

-- These are separate from installs, whose rows change every second.
CREATE TABLE install_logs (mac TEXT PRIMARY KEY, log TEXT NOT NULL) STRICT;
CREATE TABLE hardware (mac TEXT PRIMARY KEY, json TEXT NOT NULL) STRICT;

CREATE TABLE unknown (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    mac TEXT NOT NULL UNIQUE,
    address TEXT NOT NULL,
    heard_at INTEGER NOT NULL
) STRICT;
CREATE INDEX unknown_by_address ON unknown (address);
