//! Counting the acknowledged writes that a restore of the server lost.
//!
//! The server keeps each stream's position whatever it prunes. A position below one that it has
//! acknowledged therefore proves a restore, and the positions between the two are what was lost.
//! Most positions are one acknowledged write each, so only the others are recorded: the later members
//! of a group, rejected writes, and positions that a copy of this device used.

use rusqlite::params;
use sync_core::{Position, SpaceId};
use sync_outbox::Delivered;

use super::Tx;
use crate::Result;

const LOST_WRITE_COUNT: &str = "lost_write_count";
/// The number of recent positions that are recorded. Each older position counts as one write.
const RECORDED_POSITIONS: u64 = 1_000_000;

/// A position that the server's stream has reached, unless it was restored.
///
/// After a restore the outbox's own counter stays too high until its next push, so a ceiling
/// limits it until then.
pub(crate) fn get_acknowledged_position(tx: &Tx, space: &SpaceId) -> Result<Position> {
    let sql = "SELECT ceiling FROM device_stream WHERE space = ?";
    let ceiling = tx.select(sql, [space.as_str()], |row| Ok(Position(row.get(0)?)))?.pop();
    let used = tx.outbox().get_used_position(space)?;
    Ok(ceiling.map_or(used, |ceiling| ceiling.min(used)))
}

/// Records that the server was restored. The next stream position that it reports will show what it lost.
pub(super) fn mark_position_unverified(tx: &Tx, space: &SpaceId) -> Result<()> {
    let sql = "INSERT INTO device_stream VALUES (?1, ?2, 0)
               ON CONFLICT DO UPDATE SET unverified = coalesce(unverified, ?2), ceiling = 0";
    tx.execute(sql, params![space.as_str(), get_acknowledged_position(tx, space)?.0]).map(drop)
}

/// Records that the server's stream was at `position` when it served a request that was made after any known restore.
/// With `is_in_outbox`, the outbox has learned that too.
pub(crate) fn verify_position(
    tx: &Tx,
    space: &SpaceId,
    position: Position,
    is_in_outbox: bool,
) -> Result<()> {
    let sql = "SELECT unverified FROM device_stream WHERE space = ?";
    let Some(unverified) =
        tx.select(sql, [space.as_str()], |row| Ok(row.get::<_, Option<u64>>(0)?))?.pop()
    else {
        return Ok(());
    };
    if let Some(last) = unverified {
        let sql = "DELETE FROM device_uncounted WHERE space = ? AND last > ? RETURNING first, last";
        let ranges = tx.select(sql, params![space.as_str(), position.0], |row| {
            Ok(<(u64, u64)>::try_from(row)?)
        })?;
        let count_lost =
            |first: u64, end: u64| end.min(last).saturating_sub(position.0.max(first - 1));
        let uncounted: u64 = ranges.into_iter().map(|(first, end)| count_lost(first, end)).sum();
        set_lost_write_count(
            tx,
            get_lost_write_count(tx)? + count_lost(1, last).saturating_sub(uncounted),
        )?;
        let sql = "UPDATE device_stream SET unverified = NULL, ceiling = ? WHERE space = ?";
        tx.execute(sql, params![position.0, space.as_str()])?;
    }
    if is_in_outbox {
        tx.execute("DELETE FROM device_stream WHERE space = ?", [space.as_str()])?;
    }
    Ok(())
}

/// Records which of the positions after `earlier` were not the first of a `delivered` write.
pub(crate) fn record_used_positions(
    tx: &Tx,
    space: &SpaceId,
    earlier: Position,
    delivered: &[Delivered],
) -> Result<()> {
    let used = tx.outbox().get_used_position(space)?;
    let counted = delivered.iter().filter_map(|write| Some(write.receipts.first()?.position));
    let mut first = earlier.next();
    for next in
        counted.filter(|position| (earlier.next()..=used).contains(position)).chain([used.next()])
    {
        if first < next {
            let row = params![space.as_str(), next.previous().0, first.0];
            tx.execute("REPLACE INTO device_uncounted VALUES (?, ?, ?)", row)?;
            let oldest = params![space.as_str(), used.0.saturating_sub(RECORDED_POSITIONS)];
            tx.execute("DELETE FROM device_uncounted WHERE space = ? AND last < ?", oldest)?;
        }
        first = first.max(next.next());
    }
    Ok(())
}

pub(crate) fn get_lost_write_count(tx: &Tx) -> Result<u64> {
    Ok(tx.get_setting(LOST_WRITE_COUNT)?.and_then(|text| text.parse().ok()).unwrap_or(0))
}

pub(crate) fn set_lost_write_count(tx: &Tx, count: u64) -> Result<()> {
    tx.set_setting(LOST_WRITE_COUNT, &count.to_string())
}
