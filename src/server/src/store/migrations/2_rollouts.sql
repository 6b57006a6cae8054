-- Version 2.

-- What the cluster file wants of a machine, and what it has. All but the first are JSON.
CREATE TABLE standings (
    machine INTEGER PRIMARY KEY REFERENCES machines,
    wanted TEXT NOT NULL,
    -- What its node last said. NULL while it is taken to be as wanted.
    present TEXT,
    -- Likewise for what only an install sets.
    installed_with TEXT,
    -- How they differ, so that a list of machines need not compare them.
    gap TEXT NOT NULL
) STRICT;

-- The last two rollouts. The first step that is waiting or working has the turn.
CREATE TABLE steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    rollout INTEGER NOT NULL,
    machine INTEGER NOT NULL REFERENCES machines,
    -- In JSON, as it was when the rollout was checked.
    task TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('waiting', 'working', 'done', 'failed', 'dropped')),
    detail TEXT NOT NULL,
    -- When its turn came, or its node was last heard.
    at INTEGER NOT NULL
) STRICT;
CREATE INDEX open_steps ON steps (id) WHERE state IN ('waiting', 'working');
