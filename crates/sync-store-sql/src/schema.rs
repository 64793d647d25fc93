//! The table definitions. Only values that are queried have their own columns; the rest is in
//! `payload`. The primary key of every per-space table begins with `space`.

/// The step at index N takes a database from version N to N + 1, by adding these tables. A step is
/// needed whenever an older release must not run on the database any more.
pub(crate) const MIGRATIONS: &[&[&Table]] = &[
    &[&SCHEMA, &SPACE, &STREAM, &RECORD, &COMMIT, &CONFLICT, &FIELD],
    // From this version on, payloads may also have the tags 3 and 4.
    &[&PRUNED_ID, &SETTING],
];

pub(crate) const VERSION: u32 = MIGRATIONS.len() as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Text that compares and sorts by its bytes.
    Identity,
    Integer,
    Payload,
}

pub struct Column {
    pub name: &'static str,
    pub kind: Kind,
    pub nullable: bool,
    /// Whether 0 is a safe default, so that a migration can add the column if it is missing.
    pub zero_will_do: bool,
}

pub struct Index {
    pub name: &'static str,
    pub columns: &'static [&'static str],
    /// Rows in which this column is null are never looked up.
    pub unless_null: &'static str,
}

pub struct Table {
    pub name: &'static str,
    pub columns: &'static [Column],
    /// The number of leading columns that form the primary key.
    pub key: usize,
    /// Whether the rows are small enough to store in the primary key's B-tree (`WITHOUT ROWID` on
    /// SQLite).
    pub narrow: bool,
    /// The secondary indexes, all of which are unique.
    pub indexes: &'static [Index],
}

impl Table {
    pub fn names(&self) -> Vec<&'static str> {
        self.columns.iter().map(|column| column.name).collect()
    }

    pub fn key_names(&self) -> Vec<&'static str> {
        self.names()[..self.key].to_vec()
    }
}

const fn identity(name: &'static str) -> Column {
    Column { name, kind: Kind::Identity, nullable: false, zero_will_do: false }
}

const fn integer(name: &'static str) -> Column {
    Column { name, kind: Kind::Integer, nullable: false, zero_will_do: false }
}

const fn nullable(column: Column) -> Column {
    Column { nullable: true, ..column }
}

const fn or_zero(name: &'static str) -> Column {
    Column { zero_will_do: true, ..integer(name) }
}

const SPACE_ID: Column = identity("space");
const RECORD_TYPE: Column = identity("record_type");
const RECORD_ID: Column = identity("record_id");
const PAYLOAD: Column =
    Column { name: "payload", kind: Kind::Payload, nullable: false, zero_will_do: false };

pub(crate) const SCHEMA: Table = Table {
    name: "sync_schema",
    columns: &[integer("version")],
    key: 1,
    narrow: true,
    indexes: &[],
};

pub(crate) const SPACE: Table =
    Table { name: "sync_space", columns: &[SPACE_ID, PAYLOAD], key: 1, narrow: true, indexes: &[] };

pub(crate) const STREAM: Table = Table {
    name: "sync_stream",
    columns: &[
        SPACE_ID,
        identity("user_id"),
        identity("device_id"),
        integer("last_position"),
        integer("pruned_position"),
        integer("pruned_order"),
        or_zero("last_push"),
    ],
    key: 3,
    narrow: true,
    indexes: &[],
};

pub(crate) const RECORD: Table = Table {
    name: "sync_record",
    columns: &[SPACE_ID, RECORD_TYPE, RECORD_ID, or_zero("deleted"), PAYLOAD],
    key: 3,
    narrow: false,
    indexes: &[],
};

pub(crate) const RECEIPTS: Index = Index {
    name: "sync_commit_receipt",
    columns: &["space", "user_id", "device_id", "mutation_id"],
    unless_null: "device_id",
};

pub(crate) const HISTORY: Index = Index {
    name: "sync_commit_history",
    columns: &["space", "record_type", "record_id", "version"],
    unless_null: "version",
};

pub(crate) const COMMIT: Table = Table {
    name: "sync_commit",
    columns: &[
        SPACE_ID,
        integer("sequence"),
        or_zero("decided_at"),
        RECORD_TYPE,
        RECORD_ID,
        nullable(integer("version")),
        identity("user_id"),
        nullable(identity("device_id")),
        integer("stream_position"),
        identity("mutation_id"),
        PAYLOAD,
    ],
    key: 2,
    narrow: false,
    indexes: &[RECEIPTS, HISTORY],
};

pub(crate) const CONFLICT: Table = Table {
    name: "sync_conflict",
    columns: &[SPACE_ID, RECORD_TYPE, RECORD_ID, integer("version"), PAYLOAD],
    key: 4,
    narrow: false,
    indexes: &[],
};

/// The index of field values. Its primary key ends with the record key, so a page of an indexed
/// view needs no sort.
pub(crate) const FIELD: Table = Table {
    name: "sync_field",
    columns: &[SPACE_ID, integer("value_hash"), RECORD_TYPE, RECORD_ID],
    key: 4,
    narrow: true,
    indexes: &[],
};

pub(crate) const PRUNED_ID: Table = Table {
    name: "sync_pruned_id",
    columns: &[SPACE_ID, identity("user_id"), identity("device_id"), PAYLOAD],
    key: 3,
    narrow: false,
    indexes: &[],
};

pub(crate) const SETTING: Table = Table {
    name: "sync_setting",
    columns: &[identity("name"), PAYLOAD],
    key: 1,
    narrow: true,
    indexes: &[],
};
