//! Exit codes, and hints that tell the user what to do next.

use std::fmt;
use std::io::ErrorKind;
use std::process::ExitCode;

use sync_core::store::StoreError;
use sync_core::{ChangeError, Printable, TransferError};
use sync_device::{Error, OutboxError, ReplicaError};

/// A failure with an exit code of its own.
#[derive(Debug)]
pub enum Exit {
    /// The token is unusable, for this reason.
    SignIn(String),
    /// This many writes became undelivered in a sync that otherwise went well.
    Undelivered(u64),
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SignIn(why) => f.write_str(why),
            Self::Undelivered(1) => f.write_str("synced, but 1 write was not delivered"),
            Self::Undelivered(count) => write!(f, "synced, but {count} writes were not delivered"),
        }
    }
}

impl std::error::Error for Exit {}

const NEW_TOKEN: &str =
    "Get one with `syncd token --user USER --space SPACE`, and the server's --data.";
const WRITABLE: &str =
    "Check that the directory exists, that you may write there, and that the disk has room.";

fn of_a_device(error: &Error) -> (u8, &'static str) {
    let advice = match error {
        Error::Unreachable(_) => {
            return (
                3,
                "Nothing is lost. Sync again when the server is up, or correct its address, and http or https, with `login --server URL`.",
            );
        }
        Error::SignIn(_) => {
            return (
                4,
                "Nothing is lost. Get a token with `syncd token` and the server's --data, and give it with `login --token TOKEN`.",
            );
        }
        Error::WrongUser { .. } => {
            return (
                4,
                "Use a token of its owner's, or make another file with `init`. A guest signs up with `login --link-account`.",
            );
        }
        Error::UpgradeRequired(_) => "Nothing is lost. These writes go once the app is upgraded.",
        Error::Missing(_) => "Check the name, or make it with `syncd device FILE init`.",
        Error::NotADevice(_) => "It is left as it is. Choose another name.",
        Error::NewerSchema { .. } => "Use a newer syncd.",
        Error::NoCandidate(_) => "See the open ones with `conflicts`.",
        Error::Sql(_) => {
            "Each type on this device is a table, and each of its fields a column. `list` shows them."
        }
        Error::Change(ChangeError::TwoOperations(_)) => {
            "Set, unset or increment it, but only one of those."
        }
        Error::NoSearchIndex(_) => "Use `create-index TYPE FIELD... --full-text`.",
        Error::Increment(..) => "See its value with `get`, or set it with `update`.",
        Error::Outbox(OutboxError::NotUndelivered(_) | OutboxError::NotLost(_)) => {
            "See the writes and their numbers with `undelivered`."
        }
        Error::Replica(ReplicaError::UnknownView(_)) => "`status` lists the views.",
        Error::Open { .. }
        | Error::Storage(_)
        | Error::Replica(_)
        | Error::Outbox(OutboxError::Storage(_)) => WRITABLE,
        _ => "",
    };
    (1, advice)
}

fn is_about_a_path(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    matches!(
        kind,
        Some(ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::IsADirectory)
    )
}

fn code_and_advice(error: &anyhow::Error) -> (u8, &'static str) {
    if let Some(error) = error.downcast_ref() {
        return of_a_device(error);
    }
    let advice = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Exit::SignIn(_)), _) => return (4, NEW_TOKEN),
        (Some(Exit::Undelivered(_)), _) => {
            return (5, "They are kept. See `undelivered`, and then `requeue` or `dismiss` each.");
        }
        (_, Some(TransferError::Malformed { .. })) => {
            "It takes what `syncd export` wrote. For a backup see `backup --help`; for records, `device FILE import`."
        }
        (_, Some(TransferError::Truncated)) => "Export it again.",
        (_, Some(TransferError::SpaceExists(_))) => {
            "Import into an empty --data directory or --db."
        }
        _ if is_about_a_path(error) => {
            "Check the name, its directory, and your permissions on both."
        }
        _ if error.is::<StoreError>() => "Check --db or --data, and your permissions there.",
        _ => "",
    };
    (1, advice)
}

pub fn report(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    // The reader of the output, such as `head`, has closed the pipe.
    if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let (code, advice) = code_and_advice(&error);
    eprintln!("error: {}", Printable(&format!("{error:#}")));
    if !advice.is_empty() {
        eprintln!("{advice}");
    }
    ExitCode::from(code)
}
