-- Version 2.

-- Each machine's desired and actual config. Every column but the first is JSON.
CREATE TABLE standings (
    machine INTEGER PRIMARY KEY REFERENCES machines,
    wanted TEXT NOT NULL,
    -- The node's latest report. NULL while the machine is assumed to match the cluster file.
    present TEXT,
    -- The settings that only an install applies. NULL while they are assumed to match.
    installed_with TEXT,
    -- The drift, stored so that listing the machines does not have to compute it.
    gap TEXT NOT NULL
) STRICT;

-- The last two rollouts. The current step is the first that is waiting or working.
CREATE TABLE steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    rollout INTEGER NOT NULL,
    machine INTEGER NOT NULL REFERENCES machines,
    -- The task in JSON, as it was when the rollout was checked.
    task TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('waiting', 'working', 'done', 'failed', 'dropped')),
    detail TEXT NOT NULL,
    -- When the step became the current one, or when its node last reported.
    at INTEGER NOT NULL
) STRICT;
CREATE INDEX open_steps ON steps (id) WHERE state IN ('waiting', 'working');
