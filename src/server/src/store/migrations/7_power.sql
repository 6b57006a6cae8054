-- Version 7. Adds BMCs, and the jobs of `reinstall --now` and `remove`.

ALTER TABLE cluster_facts ADD COLUMN endpoint TEXT;

-- The BMC of each listed machine that has one.
CREATE TABLE bmcs (
    machine INTEGER PRIMARY KEY REFERENCES machines,
    -- The cluster file's `bmc`, in JSON.
    settings TEXT NOT NULL,
    -- The system that an operator has confirmed as this machine, since it reports no MAC address.
    confirmed_system TEXT UNIQUE,
    -- What the last contact found, and when that was first found.
    power TEXT,
    problem TEXT,
    since INTEGER
) STRICT;

-- What is known of each BMC's host and port. Several machines may share one.
CREATE TABLE bmc_hosts (
    origin TEXT PRIMARY KEY,
    sha256 TEXT NOT NULL,
    -- The name of the secret whose login the BMC has refused.
    refused_secret TEXT
) STRICT;

-- A machine that was last heard before this time has been switched off.
CREATE TABLE shutdowns (machine INTEGER PRIMARY KEY REFERENCES machines, at INTEGER NOT NULL) STRICT;
CREATE TRIGGER shutdown_ordered AFTER INSERT ON shutdowns
    BEGIN UPDATE revision SET number = number + 1; END;

-- The ISO that a machine's BMC was given.
CREATE TABLE media (
    machine INTEGER PRIMARY KEY REFERENCES machines,
    -- The secret part of the ISO's URL, until the ISO is ejected.
    id TEXT UNIQUE,
    -- The token in the ISO, until it is used or void.
    token TEXT,
    inserted_at INTEGER NOT NULL
) STRICT;

-- The last job of each machine.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    machine INTEGER NOT NULL UNIQUE REFERENCES machines,
    -- What the operator asked for, in JSON.
    job_order TEXT NOT NULL,
    stage TEXT NOT NULL,
    detail TEXT NOT NULL,
    -- When the stage began.
    at INTEGER NOT NULL
) STRICT;
CREATE INDEX open_jobs ON jobs (id) WHERE stage NOT IN ('done', 'failed', 'cancelled');
CREATE TRIGGER job_added AFTER INSERT ON jobs
    BEGIN UPDATE revision SET number = number + 1; END;
