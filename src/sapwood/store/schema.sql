-- Records are loaded from the `record` and `task` columns, `response` and `nodes`.
-- The other columns repeat what queries need, in narrow rows that are quick to scan.

CREATE TABLE nodes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used twice, and always above the parent's
    parent INTEGER,
    author TEXT NOT NULL,
    version INTEGER,
    tokens BLOB NOT NULL,                  -- little-endian int32
    logprobs BLOB NOT NULL                 -- little-endian float32
);

CREATE TABLE groups (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id INTEGER NOT NULL,
    eval_step INTEGER NOT NULL,            -- -1 in training
    step INTEGER NOT NULL,                 -- when it was drawn or evaluated
    last_step INTEGER NOT NULL,            -- or last trained on, if that is later
    state TEXT NOT NULL,
    reason TEXT,
    source TEXT NOT NULL,
    row INTEGER NOT NULL,
    prompt INTEGER NOT NULL,               -- a node
    record TEXT NOT NULL,
    UNIQUE (eval_step, id)
);
CREATE INDEX groups_by_step ON groups (last_step);
CREATE INDEX groups_by_task ON groups (row, source, last_step);
CREATE INDEX open_groups ON groups (eval_step, id) WHERE state IN ('running', 'paused', 'returned');

CREATE TABLE tasks (
    key INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE,
    prompt TEXT NOT NULL,
    task TEXT NOT NULL
);

-- Every node on every path of a group. A node lives while some group holds it.
CREATE TABLE holds (
    key INTEGER REFERENCES groups ON DELETE CASCADE,
    node INTEGER,
    PRIMARY KEY (key, node)
) WITHOUT ROWID;
CREATE INDEX holds_by_node ON holds (node);

CREATE TABLE items (
    key INTEGER REFERENCES groups ON DELETE CASCADE,
    position INTEGER,
    observation INTEGER NOT NULL,
    left_out TEXT,
    failures INTEGER NOT NULL,
    reward REAL,
    advantage REAL,
    finish_reason TEXT,
    tokens INTEGER NOT NULL,               -- the policy's
    turns INTEGER NOT NULL,
    PRIMARY KEY (key, position)
) WITHOUT ROWID;

CREATE TABLE scores (
    key INTEGER REFERENCES groups ON DELETE CASCADE,
    position INTEGER,
    judge TEXT,
    score REAL,
    PRIMARY KEY (key, position, judge)
) WITHOUT ROWID;

CREATE TABLE replies (
    key INTEGER NOT NULL REFERENCES groups ON DELETE CASCADE,
    position INTEGER NOT NULL,
    response TEXT NOT NULL,
    transcript TEXT NOT NULL,              -- an agent's turns, calls and their results, for search
    record TEXT NOT NULL,
    UNIQUE (key, position)
);

-- What became of an unfinished group's items since its rows above were written, oldest first.
CREATE TABLE journal (
    key INTEGER NOT NULL REFERENCES groups ON DELETE CASCADE,
    position INTEGER NOT NULL,
    messages INTEGER NOT NULL,             -- how many of the item's earlier ones come before those in `record`
    turns INTEGER NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX journal_by_group ON journal (key);

CREATE TABLE events (
    key INTEGER NOT NULL REFERENCES groups ON DELETE CASCADE,
    time REAL NOT NULL,
    observation INTEGER,                   -- null for the group itself
    state TEXT NOT NULL,
    reason TEXT
);
CREATE INDEX events_by_group ON events (key);

CREATE TABLE steps (step INTEGER PRIMARY KEY);
CREATE TABLE batches (
    step INTEGER REFERENCES steps ON DELETE CASCADE,
    position INTEGER,
    key INTEGER NOT NULL,
    PRIMARY KEY (step, position)
) WITHOUT ROWID;
CREATE INDEX batches_by_group ON batches (key);

-- These outlive pruning.
CREATE TABLE progress (next_draw INTEGER NOT NULL, last_batch INTEGER NOT NULL);
INSERT INTO progress VALUES (0, 0);
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- Which groups have a word. Replies to one prompt share most of theirs, so this is far smaller than an index of replies.
-- A word is a run of ASCII letters and digits: in a script without spaces, anything wider would hide numbers and names.
CREATE VIRTUAL TABLE words USING fts5 (text, content = '', detail = none, columnsize = 0, tokenize = ascii);
CREATE VIEW group_text AS
SELECT key, prompt || coalesce(
    (SELECT group_concat(' ' || response || ' ' || transcript, '') FROM replies WHERE replies.key = tasks.key), ''
) AS text FROM tasks;
