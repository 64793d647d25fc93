//! Parsing the lines of an export, and verifying their hash.

use std::io;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::{FORMAT, Line, Result, TransferError};
use crate::codec;
use crate::store::{ChangeSet, Head, StreamState};
use crate::{Author, CommitHeader, RecordKey, SpaceId, StreamId};

/// Parses an export into change sets of bounded size, each for a single space.
pub(super) struct Reader<L> {
    lines: L,
    line_number: u64,
    hasher: blake3::Hasher,
    /// The head of the space being read.
    head: Option<Head>,
    /// A line that was read ahead and begins the next change set.
    lookahead: Option<Line>,
    /// The settings that have been read.
    pub settings: Vec<(String, String)>,
}

impl<L: Iterator<Item = io::Result<String>>> Reader<L> {
    pub fn new(lines: L) -> Self {
        Self {
            lines,
            line_number: 0,
            hasher: blake3::Hasher::new(),
            head: None,
            lookahead: None,
            settings: Vec::new(),
        }
    }

    fn create_error(&self, cause: impl ToString) -> TransferError {
        TransferError::Malformed { line: self.line_number, cause: cause.to_string() }
    }

    /// Returns the next non-blank line, without a byte order mark or surrounding whitespace.
    fn read_text(&mut self) -> Result<Option<String>> {
        for line in &mut self.lines {
            self.line_number += 1;
            let line = line.map_err(|error| TransferError::Malformed {
                line: self.line_number,
                cause: error.to_string(),
            })?;
            let line = line.trim_start_matches('\u{feff}').trim();
            if !line.is_empty() {
                return Ok(Some(line.into()));
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> Result<Line> {
        if let Some(line) = self.lookahead.take() {
            return Ok(line);
        }
        let (first, json) =
            (self.hasher.count() == 0, self.read_text()?.ok_or(TransferError::Truncated)?);
        let line = serde_json::from_str(&json).map_err(|error| {
            if error.is_eof() { TransferError::Truncated } else { self.create_error(error) }
        })?;
        match (&line, first) {
            (Line::Export(format), true) if *format > FORMAT => {
                return Err(TransferError::NewerFormat(*format));
            }
            (Line::Export(_), false) => {
                return Err(self.create_error("a second export begins here"));
            }
            (Line::Export(_), true) => {}
            (_, true) => return Err(self.create_error("the first line must state the format")),
            (Line::End(hash), _) if *hash != self.hasher.finalize().to_string() => {
                return Err(
                    self.create_error("the lines before it were changed, or some are missing")
                );
            }
            (Line::End(_), _) if self.read_text()?.is_some() => {
                return Err(self.create_error("it comes after the end"));
            }
            _ => {}
        }
        self.hasher.update(json.as_bytes());
        Ok(line)
    }

    /// Parses about `bytes` bytes of lines into a change set, or returns `None` at the end of the
    /// export. The space's id is included only with its first change set.
    pub fn read_change_set(
        &mut self,
        bytes: usize,
    ) -> Result<Option<(Option<SpaceId>, ChangeSet)>> {
        let (mut space, mut changes, start) = (None, ChangeSet::default(), self.hasher.count());
        let mut empty = true;
        while empty || self.hasher.count() - start < bytes as u64 {
            match self.read_line()? {
                Line::Export(_) => continue,
                Line::Setting(name, value) => {
                    self.settings.push((name, value));
                    continue;
                }
                Line::End(_) if empty => return Ok(None),
                line @ (Line::End(_) | Line::Space(..)) if !empty => {
                    self.lookahead = Some(line);
                    break;
                }
                line => self
                    .add_line(line, &mut space, &mut changes)
                    .map_err(|cause| self.create_error(cause))?,
            }
            empty = false;
        }
        changes.head =
            self.head.clone().ok_or_else(|| self.create_error("it belongs to no space"))?;
        Ok(Some((space, changes)))
    }

    fn add_line(
        &mut self,
        line: Line,
        space: &mut Option<SpaceId>,
        changes: &mut ChangeSet,
    ) -> std::result::Result<(), crate::store::Source> {
        let bytes = |text: String| STANDARD.decode(text);
        match line {
            Line::Export(_) | Line::Setting(..) | Line::End(_) => {}
            Line::PrunedIds(user, device, payload) => {
                let ids = codec::decode_pruned_ids(&bytes(payload)?)?;
                changes.pruned_ids.push((StreamId { user, device }, ids));
            }
            Line::Space(id, head) => {
                (*space, self.head) = (Some(id), Some(codec::decode_head(&bytes(head)?)?))
            }
            Line::Stream(user, device, position, pruned, pruned_order, last_push) => {
                changes.streams.push((
                    StreamId { user, device },
                    StreamState { position, pruned, pruned_order, last_push },
                ));
            }
            Line::Record(record_type, id, payload) => {
                changes
                    .records
                    .push(codec::decode_record(RecordKey { record_type, id }, &bytes(payload)?)?);
            }
            Line::Commit(
                sequence,
                time,
                record_type,
                id,
                user,
                device,
                position,
                mutation,
                payload,
            ) => {
                let (key, author) =
                    (RecordKey { record_type, id }, Author { user, device, position, mutation });
                changes.log.push(codec::decode_commit(
                    CommitHeader { sequence, time, key, author },
                    &bytes(payload)?,
                )?);
            }
            Line::Conflict(record_type, id, version, payload) => {
                changes.closed.push(codec::decode_closed(
                    RecordKey { record_type, id },
                    version,
                    &bytes(payload)?,
                )?);
            }
        }
        Ok(())
    }
}
