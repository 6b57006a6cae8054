-- Version 5. Splits the key-value table `vault` into a table for each kind of value.

-- The CAs' certificates and keys, and the secrets that controllers share. Each has the name of the
-- file that holds it on a controller or in a secrets folder.
CREATE TABLE secrets (name TEXT PRIMARY KEY, contents TEXT NOT NULL) STRICT;
INSERT INTO secrets SELECT name, value FROM vault
    WHERE (name GLOB '*.pem' OR name GLOB '*.key') AND name NOT GLOB 'upstream-*';

-- The CA certificates that cfssl has presented, for the CAs whose keys cfssl holds.
CREATE TABLE upstream_cas (name TEXT PRIMARY KEY, bundle TEXT NOT NULL) STRICT;
INSERT INTO upstream_cas SELECT iif(name = 'upstream-ca.pem', 'ca', 'etcd-ca'), value FROM vault
    WHERE name IN ('upstream-ca.pem', 'upstream-etcd-ca.pem');

-- Exactly one row. `ClusterFacts` describes the columns.
CREATE TABLE cluster_facts (
    name TEXT,
    api_url TEXT,
    cfssl_settings TEXT,
    assumed_by_import TEXT,
    etcd_shares_ca INTEGER NOT NULL,
    has_sent_secrets INTEGER NOT NULL,
    had_etcd INTEGER NOT NULL,
    is_newly_restored INTEGER NOT NULL,
    is_newly_adopted INTEGER NOT NULL
) STRICT;
INSERT INTO cluster_facts VALUES (
    (SELECT value FROM vault WHERE name = 'cluster-name'),
    (SELECT value FROM vault WHERE name = 'api-url'),
    (SELECT value FROM vault WHERE name = 'upstreams'),
    (SELECT iif(value = '', '[]', '[' || replace(json_quote(value), ', ', '","') || ']')
        FROM vault WHERE name = 'imported'),
    'etcd-shares-ca' IN (SELECT name FROM vault),
    'secrets-sent' IN (SELECT name FROM vault),
    'had-etcd' IN (SELECT name FROM vault),
    'restored' IN (SELECT name FROM vault),
    'adopted' IN (SELECT name FROM vault)
);

-- Exactly one row, about the last attempt to load the cluster file. Both columns are JSON.
CREATE TABLE last_load (file_stamps TEXT, server TEXT) STRICT;
INSERT INTO last_load VALUES (
    (SELECT value FROM vault WHERE name = 'inputs'),
    (SELECT value FROM vault WHERE name = 'last-server')
);

-- The versions that apply where the cluster file names none, in JSON.
CREATE TABLE versions (name TEXT PRIMARY KEY, baseline TEXT NOT NULL) STRICT;
INSERT INTO versions SELECT iif(name = 'versions', 'recorded', 'offered'), value FROM vault
    WHERE name IN ('versions', 'offered-versions');

-- What is currently wrong with the server itself.
CREATE TABLE problems (
    kind TEXT PRIMARY KEY CHECK (kind IN ('cluster', 'boot', 'assets')),
    message TEXT NOT NULL
) STRICT;
INSERT INTO problems SELECT replace(name, '-problem', ''), value FROM vault
    WHERE name IN ('cluster-problem', 'boot-problem', 'assets-problem');

-- `vault` held each of the next two lists as one text, with a line for each item.
CREATE TEMP VIEW vault_lines AS SELECT vault.name, line.value
    FROM vault, json_each('[' || replace(json_quote(vault.value), '\n', '","') || ']') AS line
    WHERE vault.name IN ('server-names', 'on-arm64') AND line.value != '';

-- Every `server_address` that the cluster file has had.
CREATE TABLE server_addresses (address TEXT PRIMARY KEY) STRICT;
INSERT INTO server_addresses SELECT value FROM vault_lines WHERE name = 'server-names';

-- The machines that booted as arm64 while the cluster file named no architecture for them.
CREATE TABLE arm64_machines (mac TEXT PRIMARY KEY) STRICT;
INSERT INTO arm64_machines SELECT value FROM vault_lines WHERE name = 'on-arm64';

DROP VIEW vault_lines;
DROP TABLE vault;

-- These two replace the trigger `file_read`, which was dropped with `vault`.
CREATE TRIGGER file_read AFTER UPDATE OF file_stamps ON last_load
    BEGIN UPDATE revision SET number = number + 1; END;
CREATE TRIGGER file_refused AFTER INSERT ON problems WHEN new.kind = 'cluster'
    BEGIN UPDATE revision SET number = number + 1; END;

-- What each node last reported about its health, in JSON. A node that runs an older glowplug has no
-- row.
CREATE TABLE health_reports (machine INTEGER PRIMARY KEY, report TEXT NOT NULL) STRICT;

-- Whether the machine polls regularly. While it does, its own heard_at is not kept up to date.
ALTER TABLE machines ADD COLUMN is_polling INTEGER NOT NULL DEFAULT 0;

-- Exactly one row. The server was running at alive_at, and every machine that is_polling has polled
-- at or after polled_at.
CREATE TABLE heartbeat (alive_at INTEGER NOT NULL, polled_at INTEGER NOT NULL) STRICT;
INSERT INTO heartbeat SELECT coalesce(max(heard_at), 0), 0 FROM machines;

-- The latest periods in which no server ran.
CREATE TABLE downtimes (began_at INTEGER NOT NULL, ended_at INTEGER NOT NULL) STRICT;

-- Operators' requests for a node's journal or doctor, and their answers, in JSON. A row lasts only
-- until the command has read the answer.
CREATE TABLE diagnostics (
    id TEXT PRIMARY KEY,
    machine INTEGER NOT NULL,
    asked_at INTEGER NOT NULL,
    is_delivered INTEGER NOT NULL DEFAULT 0,
    request TEXT NOT NULL,
    answer TEXT
) STRICT;
