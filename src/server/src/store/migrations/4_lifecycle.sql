-- Version 4.

-- A machine's lifecycle state in JSON, which replaces the flags from which it was derived. From
-- this version on, opened_at repeats when the state's window opened, or is 0, so that deadlines can
-- be found by index.
ALTER TABLE machines ADD COLUMN lifecycle TEXT NOT NULL DEFAULT '';
UPDATE machines SET lifecycle = CASE
    WHEN retired_at IS NOT NULL THEN json_object('state', 'retired', 'at', retired_at)
    WHEN id IN (SELECT machine FROM keys WHERE status = 'admitted') THEN json_object('state', 'enrolled')
    WHEN is_imported THEN json_object('state', 'imported')
    WHEN is_installed THEN json_object('state', 'installed', 'window', iif(install_id IS NULL, nullif(opened_at, 0), NULL))
    ELSE json_object('state', 'listed', 'window', iif(install_id IS NULL, nullif(opened_at, 0), NULL), 'booted_at', booted_at)
END;
-- The key that a reinstall revoked is the machine's newest former key, unless the machine was ever
-- retired.
CREATE TEMP TABLE forgotten AS SELECT machine, fingerprint, max(rowid) FROM keys
    WHERE status = 'former' AND machine NOT IN (SELECT machine FROM events WHERE kind = 'command' AND text LIKE 'retire%')
    GROUP BY machine;
UPDATE machines SET lifecycle = json_object(
    'state', 'reinstalling', 'install_id', install_id, 'ordered_at', opened_at, 'booted_at', booted_at,
    'replaces_cluster', json('false'),
    'before', iif(id IN (SELECT machine FROM forgotten), json_object('state', 'enrolled'), json(lifecycle)),
    'forgotten_key', (SELECT fingerprint FROM forgotten WHERE machine = id)
) WHERE install_id IS NOT NULL AND lifecycle ->> 'state' NOT IN ('retired', 'enrolled');
DROP TABLE forgotten;
UPDATE machines SET opened_at = coalesce(lifecycle ->> 'window', lifecycle ->> 'ordered_at', 0);
CREATE INDEX open_windows ON machines (opened_at) WHERE opened_at != 0;

-- What is known about the machine's copy of etcd's data.
ALTER TABLE machines ADD COLUMN etcd TEXT NOT NULL DEFAULT 'absent';
UPDATE machines SET etcd = CASE (SELECT present ->> 'holds_etcd' FROM standings WHERE machine = id)
    WHEN 1 THEN 'held'
    WHEN 0 THEN 'absent'
    ELSE CASE WHEN is_imported THEN 'held'
        WHEN id IN (SELECT machine FROM keys WHERE status != 'pending') THEN 'unknown'
        ELSE 'absent' END
END WHERE is_controller;

-- The outcome of the node's first run with the admitted key.
ALTER TABLE machines ADD COLUMN first_run TEXT NOT NULL DEFAULT 'awaited';
UPDATE machines SET first_run = iif(problem LIKE 'glowplug node failed%', 'failed', 'succeeded')
    WHERE problem IS NOT NULL OR id IN (SELECT machine FROM standings WHERE present ->> 'boot_id' IS NOT NULL);

-- The digest of the endorsement key of a TPM: the one that the machine was approved with, and the
-- one that a key has proved.
ALTER TABLE machines ADD COLUMN tpm TEXT;
ALTER TABLE keys ADD COLUMN tpm TEXT;

-- The domain and role that a key was admitted with, or asks for. An edit of the cluster file does
-- not change them.
ALTER TABLE keys ADD COLUMN domain TEXT NOT NULL DEFAULT '';
ALTER TABLE keys ADD COLUMN is_controller INTEGER NOT NULL DEFAULT 0;
UPDATE keys SET (domain, is_controller) = (SELECT domain, is_controller FROM machines WHERE id = machine);
CREATE INDEX admitted_domains ON keys (domain) WHERE status = 'admitted';

-- The machine's identity and names, in JSON. The identity is NULL while the machine is assumed to
-- match the cluster file. If there is an identity, NULL names mean that they are unknown.
ALTER TABLE standings ADD COLUMN identity TEXT;
ALTER TABLE standings ADD COLUMN names TEXT;
-- The machine's config from before a reinstall's installer started, kept until that reinstall ends.
ALTER TABLE standings ADD COLUMN before_install TEXT;
UPDATE standings SET wanted = json_set(wanted, '$.identity', json((
    SELECT json_object('domain', domain, 'is_controller', json(iif(is_controller, 'true', 'false')), 'macs', json_array(mac))
    FROM machines WHERE id = machine
)));

-- Every boot of a worker looks for the controllers.
CREATE INDEX controllers ON machines (id) WHERE is_controller OR etcd != 'absent';
CREATE INDEX on_other_hardware ON standings (machine) WHERE identity -> 'macs' != wanted -> '$.identity.macs';
CREATE INDEX steps_by_machine ON steps (machine);
CREATE INDEX running_controllers ON standings (machine) WHERE identity ->> 'is_controller';

ALTER TABLE machines DROP COLUMN retired_at;
ALTER TABLE machines DROP COLUMN is_installed;
ALTER TABLE machines DROP COLUMN is_imported;
ALTER TABLE machines DROP COLUMN install_id;
ALTER TABLE machines DROP COLUMN booted_at;

-- The last cluster file that was loaded, and what it took from other files.
CREATE TABLE good_inputs (name TEXT PRIMARY KEY, contents BLOB NOT NULL) STRICT;

-- This number rises with every change to the cluster file, a controller or a rollout. A command can
-- therefore plan without the write lock, and then check that its plan still holds. Changes to
-- workers do not count, or a busy fleet would hold up every command.
CREATE TABLE revision (number INTEGER NOT NULL) STRICT;
INSERT INTO revision VALUES (0);
CREATE TRIGGER controller_changed AFTER UPDATE ON machines
    WHEN (new.is_controller OR new.etcd != 'absent') AND (old.lifecycle, old.etcd) IS NOT (new.lifecycle, new.etcd)
    BEGIN UPDATE revision SET number = number + 1; END;
CREATE TRIGGER controller_reported AFTER INSERT ON standings
    WHEN coalesce(new.identity, new.wanted -> 'identity') ->> 'is_controller'
    BEGIN UPDATE revision SET number = number + 1; END;
CREATE TRIGGER step_added AFTER INSERT ON steps
    BEGIN UPDATE revision SET number = number + 1; END;
CREATE TRIGGER file_read AFTER INSERT ON vault WHEN new.name IN ('inputs', 'cluster-problem')
    BEGIN UPDATE revision SET number = number + 1; END;
