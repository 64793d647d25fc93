//! The read path: evaluates the access rules for the caller, and serves the next page of each view.
//!
//! One commit can wake many long polls, and a store transaction for each would be expensive. The
//! host can instead read one [`Tail`] per space and serve those pulls from memory. A tail may be
//! stale, so it never causes a view reset: any pull that it cannot serve with pages alone falls
//! back to the store.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Engine, EngineError, Result};
use crate::filter::Lookup;
use crate::permissions::{Found, Permissions};
use crate::store::{Access, Store, Transaction};
use crate::{
    Caller, LimitError, MAX_MARKS, MAX_QUERIED_RECORDS, Pull, PullReply, RestoreQuery, SpaceId,
    Tail, View, ViewReply, pages,
};

impl<S: Store> Engine<S> {
    /// Returns the next page of each view in `pull`, all read in one transaction. It does not wait
    /// for new commits: the host implements long polling.
    pub async fn pull(&self, caller: &Caller, pull: &Pull) -> Result<PullReply> {
        self.pull_from_store(None, caller, pull).await
    }

    /// Reads the [`Tail`] of `space`: its head, and recent commits for [`follow`](Self::follow) to
    /// serve from memory.
    ///
    /// `earlier` is the previous tail of the same space, which the new one extends. Without it, the
    /// tail contains no commits.
    pub async fn tail(&self, space: &SpaceId, earlier: Option<&Tail>) -> Result<Tail> {
        let mut tx = self.begin_reading(space).await?;
        Ok(Tail::read(&mut tx, earlier, self.budget()).await?)
    }

    /// Like [`pull`](Self::pull), but serves the request from `tail` if that contains all the data
    /// needed, and otherwise from the store. `tail` must belong to the space of `pull`.
    ///
    /// A response from `tail` omits commits made after the tail was read. This suits a long poll,
    /// which waits for the next tail if the response has nothing new.
    pub async fn follow(&self, tail: &Tail, caller: &Caller, pull: &Pull) -> Result<PullReply> {
        let (mut permissions, lookups) = self.validate_pull(caller, pull)?;
        let found: Option<_> = lookups.iter().map(|lookup| tail.found(lookup)).collect();
        if !pages::has_queries(pull)
            && let Some((found, mut reader)) = found.zip(tail.reader(&caller.stream, pull))
        {
            permissions.found = found;
            let (caller, missed) = (&permissions.reader(), &mut Vec::new());
            let reply =
                pages::serve(&mut reader, caller, pull, self.schema, self.page_budget, missed);
            // The tail may be older than the device's cursor, so a reset is only valid if it comes
            // from the store.
            if let Ok(reply) = reply.await
                && reply.views.iter().all(|view| matches!(view, ViewReply::Page(_)))
            {
                return Ok(reply);
            }
        }
        self.pull_from_store(Some(tail), caller, pull).await
    }

    async fn pull_from_store(
        &self,
        tail: Option<&Tail>,
        caller: &Caller,
        pull: &Pull,
    ) -> Result<PullReply> {
        let (mut permissions, lookups) = self.validate_pull(caller, pull)?;
        let mut tx = self.begin_reading(&pull.space).await?;
        // Diverged history is normally reported as a view reset. A pull without views needs an
        // error instead.
        if pull.views.is_empty() && !pages::has_marks(&mut tx, &pull.marks).await? {
            return Err(EngineError::HistoryDiverged);
        }
        permissions.found = self.look_up(&mut tx, caller, lookups).await?;
        tail.inspect(|tail| tail.keep(tx.head().mark, &permissions.found));
        let (caller, mut missed) = (&permissions.reader(), Vec::new());
        let mut reply =
            pages::serve(&mut tx, caller, pull, self.schema, self.page_budget, &mut missed).await?;
        pages::answer_queries(&mut tx, caller, pull, self.page_budget, &mut reply).await?;
        self.record_missed_indexes(
            &pull.space,
            tx.head(),
            missed.iter().chain(&self.listed_indexes),
        );
        Ok(reply)
    }

    fn validate_pull<'a>(
        &'a self,
        caller: &'a Caller,
        pull: &Pull,
    ) -> Result<(Permissions<'a>, Vec<Lookup>)> {
        self.validate_mutation(pull.schema, &pull.marks)?;
        LimitError::check("views in a pull", pull.views.len(), self.limits.views)?;
        LimitError::check(
            "own conflicts in a pull",
            pull.own_conflicts.len(),
            MAX_QUERIED_RECORDS,
        )?;
        if let Some(RestoreQuery { cursors, marks, records }) = &pull.restore {
            LimitError::check("cursors in a restore query", cursors.len(), self.limits.views)?;
            LimitError::check("marks in a restore query", marks.len(), MAX_MARKS)?;
            LimitError::check("records in a restore query", records.len(), MAX_QUERIED_RECORDS)?;
        }
        let permissions = Permissions::new(caller, &self.rules);
        let copies = pull.restore.iter().flat_map(|query| &query.records).map(|copy| &copy.record);
        let queried = pull.own_conflicts.iter().chain(copies).map(|key| Some(&key.record_type));
        let types: BTreeSet<_> = pull
            .views
            .iter()
            .map(|follow| follow.view.record_type.as_ref())
            .chain(queried)
            .collect();
        let lookups =
            permissions.lookups(|of| types.contains(&None) || types.contains(&Some(of)), false);
        Ok((permissions, lookups))
    }

    async fn begin_reading(&self, space: &SpaceId) -> Result<S::Transaction> {
        self.reads.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Ok(self.store.begin(space, Access::Read).await?)
    }
}

impl<S> Engine<S> {
    /// Returns the number of store transactions that this engine has begun for pulls and tails.
    pub fn reads(&self) -> u64 {
        self.reads.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Runs the `lookups` of the access rules, and queues the indexes that they missed. Lookups
    /// match all records, including those that `caller` may not read.
    pub(super) async fn look_up(
        &self,
        tx: &mut impl Transaction,
        caller: &Caller,
        lookups: Vec<Lookup>,
    ) -> Result<Vec<Arc<Found>>> {
        let (mut all, mut missed, limit) = (Vec::new(), Vec::new(), self.limits.looked_up);
        for lookup in lookups {
            let view = View::from(lookup.record_type.clone()).filter(lookup.filter.clone());
            let records =
                pages::matching(tx, caller, &view, limit, self.page_budget, &mut missed).await?;
            if records.len() > limit {
                return Err(EngineError::LookupTooLarge { record_type: lookup.record_type, limit });
            }
            let mut found = Found::new(lookup);
            records.iter().for_each(|record| found.note(&record.key(), Some(&record.fields)));
            all.push(found.into());
        }
        self.record_missed_indexes(tx.space(), tx.head(), missed.iter());
        Ok(all)
    }
}
