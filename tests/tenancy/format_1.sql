-- A dump of a format 1 data file. Every later version must open it, so it never changes.
PRAGMA application_id = 1181895790;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE keys (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL REFERENCES tenants (id),
        secret_hash TEXT NOT NULL UNIQUE,
        name TEXT,
        created_at INTEGER NOT NULL,
        expires_at INTEGER,
        revoked_at INTEGER
    );
INSERT INTO "keys" VALUES('key_default','default','0a9f34c448a4bb29e6f296695654e31d047d2e886791dfd83c120f848b518065',NULL,1798156800,NULL,NULL);
INSERT INTO "keys" VALUES('key_live','acme','d9864c9df61d74b6d8de71d53ac1d88b31d675bd8cf50873c7fffa1c3f684f62','ci',1798156800,1898156800,NULL);
INSERT INTO "keys" VALUES('key_revoked','acme','de92dfaafe33b0b488d22aec5d30bab3f163ec9ead5db1f1ee590ea9e1c400ce',NULL,1798156800,NULL,1798185645);
CREATE TABLE ledger (
        position INTEGER PRIMARY KEY,
        request_id TEXT NOT NULL UNIQUE,
        tenant TEXT NOT NULL,
        key_id TEXT NOT NULL,
        model TEXT NOT NULL,
        outcome TEXT NOT NULL,
        prompt_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        completion_tokens INTEGER NOT NULL,
        started_at REAL NOT NULL,
        finished_at REAL NOT NULL
    );
INSERT INTO "ledger" VALUES(1,'r0','acme','key_live','model','completed',10,4,3,1798156800.5,1798156801.5);
INSERT INTO "ledger" VALUES(2,'r1','acme','key_live','model','cancelled',10,4,3,1798156800.5,1798156801.5);
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "settings" VALUES('admin_key_hash','16175223c8ddce5ace0493c948569c211b03c4c6bb3d3e484434999448cffe01');
INSERT INTO "settings" VALUES('default_key_issued','key_default');
CREATE TABLE tenants (id TEXT PRIMARY KEY, created_at INTEGER NOT NULL);
INSERT INTO "tenants" VALUES('default',1798156800);
INSERT INTO "tenants" VALUES('acme',1798156800);
CREATE INDEX ledger_by_tenant ON ledger (tenant, finished_at);
COMMIT;
