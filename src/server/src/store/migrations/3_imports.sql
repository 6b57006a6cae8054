-- Version 3.

-- The machine still runs the system that it had when its cluster was imported.
ALTER TABLE machines ADD COLUMN is_imported INTEGER NOT NULL DEFAULT 0;
