-- Version 6. Lets several steps of a rollout run at once, and adds what a rollout can now deliver.

-- The last two rollouts.
CREATE TABLE new_steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    rollout INTEGER NOT NULL,
    machine INTEGER NOT NULL REFERENCES machines,
    state TEXT NOT NULL
        CHECK (state IN ('waiting', 'working', 'done', 'failed', 'dropped', 'postponed')),
    detail TEXT NOT NULL,
    -- When the step became due, or when its node last reported.
    at INTEGER NOT NULL,
    -- The steps of a wave become due once every earlier wave is done, `parallel` at a time.
    wave INTEGER NOT NULL,
    parallel INTEGER NOT NULL,
    is_due INTEGER NOT NULL,
    -- The time after which the step must not start.
    not_after INTEGER,
    -- The task in JSON, as it was when the rollout was checked.
    task TEXT NOT NULL
) STRICT;
INSERT INTO new_steps SELECT id, rollout, machine, state, detail, at, id, 1,
    id IS (SELECT min(id) FROM steps WHERE state IN ('waiting', 'working')), NULL, task FROM steps;
DROP TABLE steps;
ALTER TABLE new_steps RENAME TO steps;
CREATE INDEX open_steps ON steps (wave, is_due) WHERE state IN ('waiting', 'working');
CREATE INDEX open_steps_of_machine ON steps (machine) WHERE state IN ('waiting', 'working');
CREATE TRIGGER step_added AFTER INSERT ON steps
    BEGIN UPDATE revision SET number = number + 1; END;

-- The lasting part of each Ignition config that a machine has or is to get, by its digest.
CREATE TABLE ignition_configs (digest TEXT PRIMARY KEY, config TEXT NOT NULL) STRICT;

-- The secrets that an operator has stored for machines.
CREATE TABLE stored_secrets (
    name TEXT PRIMARY KEY,
    version TEXT NOT NULL,
    set_at INTEGER NOT NULL,
    contents BLOB NOT NULL
) STRICT;
