//! The actions and faults of a run. Each is counted, to detect those that never occur.

use std::collections::BTreeMap;
use std::fmt::Display;

use strum::VariantArray;

use super::Run;

/// An action that a user performs on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "snake_case", prefix = "write: ")]
pub enum UserAction {
    Create,
    Update,
    Upsert,
    Delete,
    DeleteOverwriting,
    Unset,
    Increment,
    SetAndIncrement,
    FieldByField,
    AskToMerge,
    UnderAPolicy,
    MoveToAProject,
    Group,
    Assertion,
    Form,
    Resolve,
    ResolveToAValue,
    ServerNamed,
    ServerNamedGroup,
    ReferToAHandle,
}

/// A fault injected into a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "snake_case", prefix = "fault: ")]
pub enum RequestFault {
    RequestNotSent,
    RequestLost,
    RequestRepeated,
    RequestTooLarge,
    AnswerLost,
    StoreFails,
}

/// A fault injected into a device or the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "snake_case", prefix = "fault: ")]
pub enum SystemFault {
    ClockJumpAndSleep,
    LongDelay,
    ViewChanged,
    TokenChanged,
    DeviceRestarted,
    DeviceDoomed,
    DeviceRestored,
    DeviceCloned,
    Pruned,
    EpochRotated,
    RulesChanged,
    MembershipChanged,
    HostWrites,
    ServerRestored,
}

const OTHERS: [&str; 39] = [
    "fault: view_stalls",
    "fault: overtaken",
    "fault: answer_too_late",
    "fault: killed_within_a_transaction",
    "fault: commit_of_unknown_outcome",
    "answer: decided",
    "answer: gap",
    "answer: identity_reused",
    "answer: not_tried",
    "answer: pull_required",
    "answer: receipt_pruned",
    "answer: history_diverged",
    "answer: sign_in_needed",
    "answer: busy",
    "page: bootstrap",
    "page: delta",
    "page: after_waiting",
    "reset: epoch_changed",
    "reset: history_diverged",
    "reset: history_pruned",
    "reset: view_changed",
    "commit: applied",
    "commit: conflict",
    "commit: noop",
    "commit: partial",
    "commit: rejected",
    "commit: validation_failed",
    "commit: withdrawal",
    "undelivered: conflict",
    "undelivered: displaced",
    "undelivered: forbidden",
    "undelivered: group_failed",
    "undelivered: parent_abandoned",
    "undelivered: receipt_pruned",
    "undelivered: record_deleted",
    "undelivered: server_restored",
    "undelivered: stale_resolution",
    "person: dismisses",
    "person: requeues",
];

pub fn none_yet() -> BTreeMap<String, u64> {
    fn names(all: &[impl Display]) -> impl Iterator<Item = String> {
        all.iter().map(ToString::to_string)
    }
    let faults = names(RequestFault::VARIANTS).chain(names(SystemFault::VARIANTS));
    names(UserAction::VARIANTS).chain(faults).chain(names(&OTHERS)).map(|name| (name, 0)).collect()
}

impl Run {
    pub(super) fn count(&mut self, what: impl Display) {
        *self.counts.entry(what.to_string()).or_default() += 1;
    }

    pub(super) fn tell(&mut self, line: impl Display) {
        self.history.push(line.to_string());
    }

    pub(super) fn note(&mut self, what: impl Display, detail: impl Display) {
        self.tell(format_args!("{what} {detail}"));
        self.count(what);
    }
}
