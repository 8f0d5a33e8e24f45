-- name: payouts
-- One row from a season's first payout on: the cutoff that was paid, and where rewards go.
CREATE TABLE duly.season_payouts (
    season text PRIMARY KEY,
    cutoff bigint NOT NULL,
    destination text NOT NULL
)

-- name: payout turn
-- One row, which orders the payouts of different seasons, since they share wallets and arrears.
CREATE TABLE duly.season_payout_turn (id bigint PRIMARY KEY)

-- name: entitlements
-- `taken` is the part of `amount` that went to what another season had put off.
CREATE TABLE duly.season_entitlements (
    season text NOT NULL,
    account text NOT NULL,
    reward text NOT NULL,
    cutoff bigint NOT NULL,
    amount bigint NOT NULL,
    taken bigint NOT NULL,
    at bigint NOT NULL,
    PRIMARY KEY (season, account, reward)
)

-- name: adjustments
CREATE TABLE duly.season_adjustments (
    season text NOT NULL,
    account text NOT NULL,
    reward text NOT NULL,
    cutoff bigint NOT NULL,
    id text NOT NULL,
    from_cutoff_id text NOT NULL,
    cutoff_id text NOT NULL,
    amount bigint NOT NULL,
    policy text,
    paid bigint NOT NULL,
    taken bigint NOT NULL,
    recovered bigint NOT NULL,
    owed bigint NOT NULL,
    put_off bigint NOT NULL,
    written_off bigint NOT NULL,
    reason text NOT NULL,
    actor text NOT NULL,
    approved_by text,
    at bigint NOT NULL,
    PRIMARY KEY (season, account, reward, cutoff),
    CHECK (amount = paid + taken - recovered - owed - put_off - written_off)
)

-- name: adjustments by account
CREATE INDEX season_adjustments_by_account ON duly.season_adjustments (account)

-- name: proposals
-- Adjustments above `approval_above`. Only those of the newest cutoff can be approved.
CREATE TABLE duly.season_proposals (
    id text PRIMARY KEY,
    season text NOT NULL,
    cutoff bigint NOT NULL,
    account text NOT NULL,
    reward text NOT NULL,
    amount bigint NOT NULL,
    actor text NOT NULL
)

-- name: arrears
-- What `next_season` has put off and no reward has made good yet.
CREATE TABLE duly.season_arrears (
    account text NOT NULL,
    reward text NOT NULL,
    season text NOT NULL,
    amount bigint NOT NULL CHECK (amount >= 0),
    PRIMARY KEY (account, reward, season)
)

-- name: transfers
-- What an outside provider is asked to move. `moved` is what it did move, once that is settled.
CREATE TABLE duly.season_transfers (
    id text PRIMARY KEY,
    kind text NOT NULL,
    season text NOT NULL,
    account text NOT NULL,
    reward text NOT NULL,
    amount bigint NOT NULL,
    state text NOT NULL,
    moved bigint,
    note text,
    first_sent_at bigint,
    sends bigint NOT NULL DEFAULT 0
)

-- name: transfers by account
CREATE INDEX season_transfers_by_account ON duly.season_transfers (season, account)

-- name: wallets
-- `postings` counts the wallet's rows in the ledger, and so numbers the next.
CREATE TABLE duly.wallets (
    account text NOT NULL,
    reward text NOT NULL,
    balance bigint NOT NULL,
    postings bigint NOT NULL,
    PRIMARY KEY (account, reward)
)

-- name: ledger
-- A row is both entries of one movement: `amount` leaves the book `debit` and enters `credit`.
CREATE TABLE duly.wallet_ledger (
    account text NOT NULL,
    reward text NOT NULL,
    number bigint NOT NULL,
    debit text NOT NULL,
    credit text NOT NULL,
    amount bigint NOT NULL CHECK (amount > 0),
    kind text NOT NULL,
    season text,
    cutoff bigint,
    at bigint NOT NULL,
    PRIMARY KEY (account, reward, number)
)

-- name: spends
CREATE TABLE duly.wallet_spends (
    account text NOT NULL,
    key text NOT NULL,
    reward text NOT NULL,
    amount bigint NOT NULL,
    balance bigint NOT NULL,
    PRIMARY KEY (account, key)
)
