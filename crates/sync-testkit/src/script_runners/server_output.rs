//! Formats the server's responses and state as transcript lines.

use sync_core::{
    Author, Commit, FieldName, Operation, Page, Receipt, RecordState, StoredCandidate, UserId,
    Value, ViewReply, WriteResult,
};

use crate::script::{format_operation, join};

pub(super) fn answer(answer: &WriteResult) -> Vec<String> {
    vec![match answer {
        WriteResult::Decided(receipts) => return receipts.iter().map(receipt).collect(),
        WriteResult::IdentityReused => "identity_reused".into(),
        WriteResult::ReceiptPruned { position: stream, .. } => {
            format!("receipt_pruned, the stream is at {stream}")
        }
        WriteResult::Gap { position: stream } => format!("gap, the stream is at {stream}"),
        WriteResult::PullRequired(contested) => {
            let values = contested.values.iter().map(|(field, value)| format!("{field}={value}"));
            let absent = contested.absent.iter().map(|field| format!("-{field}"));
            let policies =
                contested.policies.iter().map(|(field, policy)| format!(", {field} {policy}"));
            let fields = join(values.chain(absent), " ");
            format!(
                "pull_required, v{} has {fields}{}",
                contested.version,
                String::from_iter(policies)
            )
        }
        WriteResult::NotTried => "not_tried".into(),
    }]
}

pub(super) fn receipt(receipt: &Receipt) -> String {
    let Receipt { sequence, position, status, version, .. } = receipt;
    let outcome = match &receipt.refusal {
        Some(refusal) => {
            let codes = refusal.problems.iter().map(|problem| problem.code.clone());
            let mut words: Vec<_> =
                [status.to_string(), refusal.reason.to_string()].into_iter().chain(codes).collect();
            words.dedup();
            format!("{} ({refusal})", words.join(" "))
        }
        None => format!("{status} v{version}"),
    };
    let name = receipt.name.iter().map(|name| format!("named {name}"));
    let decisions = receipt.decisions.iter().map(|(field, decision)| format!("{field} {decision}"));
    format!(
        "#{sequence} @{position} {}",
        join([outcome].into_iter().chain(name).chain(decisions), ", ")
    )
}

pub(super) fn author(author: &Author) -> String {
    match &author.device {
        Some(device) => {
            format!("{}/{device} @{} {}", author.user, author.position, author.mutation)
        }
        None => format!("{} as the host", author.user),
    }
}

pub(super) fn fields(state: &RecordState) -> String {
    match &state.fields {
        Some(fields) => format!("v{} {fields}", state.version),
        None if state.version.0 == 0 => "nothing".into(),
        None => format!("v{} deleted", state.version),
    }
}

fn choice<'a>(
    id: impl std::fmt::Display,
    (field, value, increment): (&FieldName, &Option<Value>, Option<i64>),
    user: &UserId,
    held: impl Iterator<Item = (&'a FieldName, &'a Operation)>,
) -> String {
    let held = join(held.map(|(field, operation)| format_operation(field, operation)), " ");
    let proposal = format_operation(
        field,
        &increment.map_or(Operation::replace_with(value.clone()), Operation::Increment),
    );
    format!(
        "  [{id}] {proposal} by {user}{}{held}",
        if held.is_empty() { "" } else { ", holding " }
    )
}

pub(super) fn candidate(it: &StoredCandidate) -> String {
    choice(it.id, (&it.field, &it.value, it.increment), &it.author.user, it.held_back())
}

pub(super) fn commit(commit: &Commit) -> String {
    let Commit { key, before, after, receipt, .. } = commit;
    let opened = commit.opened().map(|it| format!(" +[{}]", it.id));
    let candidates =
        String::from_iter(opened.chain(commit.closed().map(|it| format!(" -[{}]", it.id))));
    let change = if before == after {
        "unchanged".into()
    } else {
        format!("{} -> {}", fields(before), fields(after))
    };
    format!(
        "#{} {} {key} by {}: {change}{candidates}",
        receipt.sequence, receipt.status, commit.author.user
    )
}

pub(super) fn view(reply: &ViewReply) -> Vec<String> {
    let Page { more, synced, position, records, removed, deleted, .. } = match reply {
        ViewReply::Page(page) => page,
        ViewReply::ResetRequired(reason) => return vec![format!("reset_required: {reason}")],
    };
    let synced = synced.map_or("bootstrapping".into(), |sequence| format!("synced to #{sequence}"));
    let mut lines = vec![format!(
        "page: {synced}, own writes to @{position}{}",
        if *more { ", more" } else { "" }
    )];
    for record in records {
        let handle = record
            .handle
            .as_ref()
            .map(|handle| format!(", created as {handle}"))
            .unwrap_or_default();
        lines.push(format!(
            "{}/{:?} v{} {}{handle}",
            record.record_type, record.id, record.version, record.fields
        ));
        for conflict in &record.conflicts {
            let tell = |it: &sync_core::Candidate| {
                choice(
                    it.id,
                    (&conflict.field, &it.value, it.increment),
                    &it.user,
                    it.held_back.iter(),
                )
            };
            lines.extend(conflict.candidates.iter().map(tell));
        }
    }
    for (word, gone) in [("removed", removed), ("deleted", deleted)] {
        lines.extend(
            gone.iter().map(|it| format!("{}/{:?} v{} {word}", it.record_type, it.id, it.version)),
        );
    }
    lines
}
