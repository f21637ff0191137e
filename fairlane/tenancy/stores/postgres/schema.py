"""The tables, which go in the first schema of the connection's search_path. docs/ledger.md describes them."""

FORMAT = 1

CREATE = f"""
CREATE TABLE fairlane_ledger (
    cursor_ms bigint NOT NULL,
    cursor_number bigint NOT NULL,
    started_at timestamptz NOT NULL,
    finished_at timestamptz NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    request_id text COLLATE "C" NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    key_id text NOT NULL,
    model text NOT NULL,
    tier text NOT NULL,
    prices text NOT NULL,
    outcome text NOT NULL,
    end_user text,
    prepaid boolean NOT NULL,
    cost numeric,
    details jsonb NOT NULL,
    PRIMARY KEY (cursor_ms, cursor_number)
);
CREATE INDEX fairlane_ledger_by_tenant ON fairlane_ledger (tenant, cursor_ms, cursor_number);
CREATE INDEX fairlane_ledger_by_request ON fairlane_ledger (request_id);
CREATE INDEX fairlane_ledger_by_time ON fairlane_ledger USING brin (finished_at);

-- Rows that a refund has replaced. One goes back if Redis loses the refund.
CREATE TABLE fairlane_ledger_refunded (LIKE fairlane_ledger, refund_number bigint NOT NULL);

-- Rows that Redis has lost, until it has counted them again.
CREATE TABLE fairlane_ledger_set_aside (LIKE fairlane_ledger);
CREATE INDEX fairlane_ledger_set_aside_in_order ON fairlane_ledger_set_aside (cursor_ms, cursor_number);

-- One row, which every writer locks. The ledger has each record up to its cursor.
CREATE TABLE fairlane_ledger_state (
    format integer PRIMARY KEY DEFAULT {FORMAT},
    ledger_id text,
    cursor_ms bigint NOT NULL DEFAULT 0,
    cursor_number bigint NOT NULL DEFAULT 0,
    rows_deleted boolean NOT NULL DEFAULT false
);

CREATE OR REPLACE FUNCTION fairlane_ledger_note_deletion() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE fairlane_ledger_state SET rows_deleted = true WHERE NOT rows_deleted AND cursor_number > 0;
    RETURN NULL;
END $$;
CREATE TRIGGER deleted AFTER DELETE ON fairlane_ledger FOR EACH ROW EXECUTE FUNCTION fairlane_ledger_note_deletion();
CREATE TRIGGER truncated AFTER TRUNCATE ON fairlane_ledger EXECUTE FUNCTION fairlane_ledger_note_deletion();
"""
