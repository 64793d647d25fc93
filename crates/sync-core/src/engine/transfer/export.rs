//! Writing a store as the lines of an export.

use std::io;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::{FORMAT, Line, Result};
use crate::codec::{self, CodecError};
use crate::store::{Access, LoadRequest, LogRange, Scan, Store, Transaction};
use crate::{Author, CommitHeader, Engine, Position, StreamId};

fn encode_base64(payload: std::result::Result<Vec<u8>, CodecError>) -> Result<String> {
    Ok(STANDARD.encode(payload?))
}

impl<S: Store> Engine<S> {
    /// Exports the settings and all spaces, calling `emit` with each line, without a line
    /// terminator.
    ///
    /// Each space is read in its own transaction, so it is consistent in itself, but different
    /// spaces may be from different points in time.
    pub async fn export(&self, mut emit: impl FnMut(&str) -> io::Result<()>) -> Result<()> {
        let mut hasher = blake3::Hasher::new();
        let mut write = |line: Line| -> Result<_> {
            let json = serde_json::to_string(&line).map_err(io::Error::from)?;
            emit(&json)?;
            hasher.update(json.as_bytes());
            Ok(())
        };
        write(Line::Export(FORMAT))?;
        for (name, value) in self.store.read_settings().await? {
            write(Line::Setting(name, value))?;
        }
        for space in self.store.spaces().await? {
            self.export_space(self.store.begin(&space, Access::Read).await?, &mut write).await?;
        }
        let end = Line::End(hasher.finalize().to_string());
        Ok(emit(&serde_json::to_string(&end).map_err(io::Error::from)?)?)
    }

    async fn export_space(
        &self,
        mut tx: S::Transaction,
        write: &mut impl FnMut(Line) -> Result<()>,
    ) -> Result<()> {
        let budget = self.budget();
        write(Line::Space(tx.space().clone(), encode_base64(codec::encode_head(tx.head()))?))?;
        for (stream, state) in tx.streams().await? {
            if state.pruned > Position::ZERO {
                let request =
                    LoadRequest { pruned_ids: vec![stream.clone()], ..LoadRequest::default() };
                for (StreamId { user, device }, ids) in tx.load(&request).await?.pruned_ids {
                    write(Line::PrunedIds(
                        user,
                        device,
                        encode_base64(codec::encode_pruned_ids(&ids))?,
                    ))?;
                }
            }
            let StreamId { user, device } = stream;
            write(Line::Stream(
                user,
                device,
                state.position,
                state.pruned,
                state.pruned_order,
                state.last_push,
            ))?;
        }

        let (mut scan, mut more) =
            (Scan { record_type: None, after: None, tombstones: true, budget }, true);
        while more {
            let chunk = tx.scan(&scan).await?;
            (scan.after, more) = (chunk.items.last().map(|record| record.key.clone()), chunk.more);
            for record in chunk.items {
                let payload = encode_base64(codec::encode_record(&record))?;
                write(Line::Record(record.key.record_type, record.key.id, payload))?;
            }
        }

        let (after, through) = (tx.head().horizon.sequence, tx.head().mark.sequence);
        let (mut range, mut more) = (LogRange { after, through, record_type: None, budget }, true);
        while more {
            let chunk = tx.log(&range).await?;
            more = chunk.more;
            for entry in chunk.items {
                let payload = encode_base64(codec::encode_commit(&entry))?;
                let CommitHeader { sequence, time, key, author } = entry.header;
                let Author { user, device, position, mutation } = author;
                write(Line::Commit(
                    sequence,
                    time,
                    key.record_type,
                    key.id,
                    user,
                    device,
                    position,
                    mutation,
                    payload,
                ))?;
                range.after = sequence;
            }
        }

        let (mut after, mut more) = (None, true);
        while more {
            let chunk = tx.closed_conflicts(after.as_ref(), budget).await?;
            (after, more) = (chunk.items.last().map(|it| (it.key.clone(), it.version)), chunk.more);
            for closed in chunk.items {
                let payload = encode_base64(codec::encode_closed(&closed))?;
                write(Line::Conflict(
                    closed.key.record_type,
                    closed.key.id,
                    closed.version,
                    payload,
                ))?;
            }
        }
        Ok(())
    }
}
