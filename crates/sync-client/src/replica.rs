//! Applying pages to the replica, and managing its views.
//!
//! Views can overlap and are pulled independently, so a page may contain an older version of a
//! record than another view has delivered. The replica stores each record once, with a hold for
//! each view that contains it, and never replaces content with an older version. A page and its
//! cursor are stored in one transaction. Resetting a view starts a new generation, which
//! invalidates its in-flight pages and expires its old holds; a sweep over the space then releases
//! those holds.

use std::collections::BTreeMap;

use sync_core::{Follow, MAX_MARKS, Mark, Page, RecordKey, SpaceId, View, ViewName};

use crate::{
    Content, ReplicaError, ReplicaRecord, ReplicaState, Result, SpaceState, Update, ViewMembership,
    ViewState,
};

/// How many records a pass over a whole space reads at a time.
const SWEEP_STEP: usize = 256;

/// The request for a view's next page. Pass it to [`Replica::apply`] with the resulting page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The view's name.
    pub name: ViewName,
    /// The view and its cursor.
    pub follow: Follow,
    generation: u64,
}

impl Request {
    /// The request for the page after `page`, which can be fetched while `page` is being stored.
    #[must_use]
    pub fn after(&self, page: &Page) -> Self {
        let follow = Follow { view: self.follow.view.clone(), cursor: Some(page.cursor.clone()) };
        Self { follow, ..self.clone() }
    }
}

impl ViewState {
    /// Returns the request for the view's next page.
    pub fn request(&self) -> Request {
        let follow = Follow { view: self.view.clone(), cursor: self.cursor.clone() };
        Request { name: self.name.clone(), follow, generation: self.generation }
    }
}

/// The effects of a replica call. Notify observers only after the transaction commits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// The records that were written, in no particular order.
    pub changed: Vec<RecordKey>,
    /// Whether a bootstrap page had a record at a lower version than the replica had seen. Unless
    /// the replica has data newer than that page, the server has lost history.
    pub went_back: bool,
    /// Set only with [deferred sweeps](Replica::with_deferred_sweeps): holds may have expired, and
    /// the caller must find and release them.
    pub needs_sweep: bool,
}

/// A device's local copy of the server's records. Each method that writes is one transaction.
#[derive(Debug, Default)]
pub struct Replica<S> {
    state: S,
    defers_sweeps: bool,
}

impl<S: ReplicaState> Replica<S> {
    /// Creates a replica over `state`. It caches nothing, so it is cheap to create one for each
    /// transaction.
    pub fn new(state: S) -> Self {
        Self { state, defers_sweeps: false }
    }

    /// Defers sweeps, for a caller that cannot scan a whole space in one transaction. Removing or
    /// resetting a view, or finishing the bootstrap after a refresh, then only sets
    /// [`Applied::needs_sweep`]. The view's old records remain until the caller has paged through
    /// [`find_expired`](Self::find_expired) and called [`release_expired`](Self::release_expired).
    /// The caller must also resume an unfinished sweep after a restart.
    #[must_use]
    pub fn with_deferred_sweeps(self) -> Self {
        Self { defers_sweeps: true, ..self }
    }

    /// Scans up to `limit` records after `after`. Returns the keys of those with an expired hold,
    /// and the key to continue after, which is `None` at the end of the space.
    pub fn find_expired(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> Result<(Vec<RecordKey>, Option<RecordKey>)> {
        let (views, mut records) =
            (self.views(space)?, self.state.scan_outlines(space, after, limit)?);
        let last = records.last().filter(|_| records.len() == limit).map(|(key, _)| key.clone());
        records.retain(|(_, known)| known.holds.iter().any(|hold| is_expired(hold, &views)));
        Ok((records.into_iter().map(|(key, _)| key).collect(), last))
    }

    /// Releases these records' expired holds, and drops the content of those that have none left.
    pub fn release_expired(&mut self, space: &SpaceId, keys: Vec<RecordKey>) -> Result<Applied> {
        self.change(space, |changing| {
            let mut records = changing.state.records(space, &keys)?;
            for known in &mut records {
                known.release(|hold| is_expired(hold, &changing.now.views));
            }
            changing.write(&Vec::from_iter(keys.into_iter().zip(records)))
        })
    }

    /// Returns the underlying storage.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// Returns the views of `space`, sorted by name.
    pub fn views(&self, space: &SpaceId) -> Result<Vec<ViewState>> {
        Ok(self.state.space(space)?.views)
    }

    /// Returns the replica's state for a record, or the default if the record is unknown.
    pub fn known(&self, space: &SpaceId, key: &RecordKey) -> Result<ReplicaRecord> {
        Ok(self.state.records(space, std::slice::from_ref(key))?.pop().unwrap_or_default())
    }

    /// Stores a response's `mark`, replacing the marks in `shown`, which its request sent.
    ///
    /// Other marks are kept, even older ones, up to `MAX_MARKS` in total. They came from a
    /// concurrent request, and the server may have been restored between the two.
    pub fn note(&mut self, space: &SpaceId, shown: &[Mark], mark: Mark) -> Result<()> {
        self.change(space, |changing| {
            let marks = &mut changing.now.marks;
            marks.retain(|known| !shown.contains(known) && *known != mark);
            marks.drain(..marks.len().saturating_sub(MAX_MARKS - 1));
            marks.push(mark);
            Ok(())
        })
        .map(drop)
    }

    /// Drops a space's views and all that is known of its records.
    pub fn erase(&mut self, space: &SpaceId) -> Result<()> {
        self.change(space, |changing| {
            // Keep the counter, so that an in-flight page cannot match the generation of a later
            // view.
            changing.now = SpaceState {
                counter: changing.now.counter,
                history: changing.now.history,
                ..SpaceState::default()
            };
            changing.state.erase(space)
        })
        .map(drop)
    }

    /// Adds a view, or redefines the view called `name`. A redefined view keeps its old records
    /// until its new bootstrap finishes.
    pub fn subscribe(&mut self, space: &SpaceId, name: &ViewName, view: View) -> Result<()> {
        self.change(space, |changing| {
            match changing.now.views.binary_search_by(|existing| existing.name.cmp(name)) {
                Ok(index) if changing.now.views[index].view == view => {}
                Ok(index) => {
                    changing.now.views[index].view = view;
                    changing.restart(index, true);
                }
                Err(index) => {
                    let (name, number) = (name.clone(), changing.count());
                    let (cursor, synced, stale) = (None, None, false);
                    let added =
                        ViewState { name, view, number, generation: number, cursor, synced, stale };
                    changing.now.views.insert(index, added);
                }
            }
            Ok(())
        })
        .map(drop)
    }

    /// Removes a view, and the content of the records that no other view contains.
    pub fn unsubscribe(&mut self, space: &SpaceId, name: &ViewName) -> Result<Applied> {
        self.change(space, |changing| {
            let index = changing.index(name)?;
            changing.now.views.remove(index);
            changing.sweep_expired()
        })
    }

    /// Clears a view's cursor and holds, so that it bootstraps again. Each record's highest and
    /// deleted versions are kept, so that an older page of another view cannot restore outdated
    /// content.
    pub fn reset_view(&mut self, space: &SpaceId, name: &ViewName) -> Result<Applied> {
        self.change(space, |changing| {
            let index = changing.index(name)?;
            changing.restart(index, false);
            changing.sweep_expired()
        })
    }

    /// Like [`reset_view`](Self::reset_view), but keeps the view's records until the new bootstrap
    /// finishes.
    pub fn refresh_view(&mut self, space: &SpaceId, name: &ViewName) -> Result<()> {
        self.change(space, |changing| {
            changing.index(name).map(|index| changing.restart(index, true))
        })
        .map(drop)
    }

    /// Resets `space` after the server's history has diverged, for example through a restore. All
    /// views bootstrap again and all versions are cleared. Meanwhile, records remain at version
    /// zero.
    pub fn forget_history(&mut self, space: &SpaceId) -> Result<Applied> {
        self.change(space, |changing| {
            changing.now.marks.clear();
            changing.now.history += 1;
            (0..changing.now.views.len()).for_each(|index| changing.restart(index, true));
            changing.sweep(ReplicaRecord::forget_history)
        })
    }

    /// Stores `page`, the server's response to `request`, together with its cursor.
    ///
    /// Applying the view's most recent page again changes nothing.
    pub fn apply(&mut self, space: &SpaceId, request: &Request, page: Page) -> Result<Applied> {
        self.change(space, |changing| changing.apply(request, page))
    }

    fn change(
        &mut self,
        space: &SpaceId,
        work: impl FnOnce(&mut Changing<S>) -> Result<()>,
    ) -> Result<Applied> {
        let defers_sweeps = self.defers_sweeps;
        self.state.atomically(|state| {
            let before = state.space(space)?;
            let now = before.clone();
            let mut changing =
                Changing { state, space, now, defers_sweeps, applied: Applied::default() };
            work(&mut changing)?;
            if changing.now != before {
                changing.write(&[])?;
            }
            Ok(changing.applied)
        })
    }
}

/// Whether the hold's view was removed, or was reset and no longer keeps its earlier records.
fn is_expired(hold: &ViewMembership, views: &[ViewState]) -> bool {
    let view = views.iter().find(|view| view.number == hold.view);
    view.is_none_or(|view| view.generation != hold.generation && !view.stale)
}

/// The working state of one space during a transaction.
struct Changing<'a, S> {
    state: &'a mut S,
    space: &'a SpaceId,
    now: SpaceState,
    defers_sweeps: bool,
    applied: Applied,
}

impl<S: ReplicaState> Changing<'_, S> {
    fn count(&mut self) -> u64 {
        self.now.counter += 1;
        self.now.counter
    }

    fn index(&self, name: &ViewName) -> Result<usize> {
        let index = self.now.views.iter().position(|view| view.name == *name);
        index.ok_or_else(|| ReplicaError::UnknownView(name.clone()))
    }

    fn restart(&mut self, index: usize, stale: bool) {
        let generation = self.count();
        let view = &mut self.now.views[index];
        (view.generation, view.cursor, view.synced, view.stale) = (generation, None, None, stale);
    }

    fn apply(&mut self, request: &Request, page: Page) -> Result<()> {
        let index = self.index(&request.name)?;
        let view = &mut self.now.views[index];
        if page.view != view.view.fingerprint() {
            return Err(ReplicaError::WrongView(view.name.clone()));
        }
        let in_order = request.follow.cursor == view.cursor;
        let repeated = view.cursor.as_ref() == Some(&page.cursor);
        if request.generation != view.generation || !(in_order || repeated) {
            return Err(ReplicaError::OutOfOrder(view.name.clone()));
        }
        if repeated {
            return Ok(());
        }
        let bootstrapping = view.synced.is_none();
        (view.cursor, view.synced) = (Some(page.cursor), page.synced);
        let hold = ViewMembership { view: view.number, generation: view.generation };
        let sweeps = page.synced.is_some() && std::mem::take(&mut view.stale);

        let inside = page.records.into_iter().map(|it| {
            let key = it.key();
            (
                key,
                News::Inside(Content {
                    version: it.version,
                    fields: it.fields,
                    conflicts: it.conflicts,
                }),
            )
        });
        let removed = page.removed.iter().map(|it| (it.key(), News::Removed(it.version)));
        let deleted = page.deleted.iter().map(|it| (it.key(), News::Deleted(it.version)));
        let news: BTreeMap<_, _> = inside.chain(removed).chain(deleted).collect();
        let known = self.state.outlines(self.space, &Vec::from_iter(news.keys().cloned()))?;
        let records = news.into_iter().zip(known).map(|((key, news), mut known)| {
            // Only outlines were loaded, because most content is replaced. Load the full record if
            // its content may be kept.
            if !matches!(&news, News::Inside(content) if known.is_superseded_by(content)) {
                let whole = self.state.records(self.space, std::slice::from_ref(&key))?;
                known = whole.into_iter().next().unwrap_or_default();
            }
            match news {
                News::Inside(content) => {
                    self.applied.went_back |= bootstrapping && content.version < known.highest;
                    known.inside(hold, content, page.position);
                }
                News::Removed(version) => known.removed(hold.view, version, page.position),
                News::Deleted(version) => known.deleted(hold.view, version, page.position),
            }
            Ok((key, known))
        });
        let records = records.collect::<Result<Vec<_>>>()?;
        self.write(&records)?;
        if sweeps { self.sweep_expired() } else { Ok(()) }
    }

    fn sweep_expired(&mut self) -> Result<()> {
        if self.defers_sweeps {
            self.applied.needs_sweep = true;
            return Ok(());
        }
        let views = self.now.views.clone();
        self.sweep(|known| known.release(|hold| is_expired(hold, &views)))
    }

    /// Applies `change` to every record of the space, and writes those that changed.
    fn sweep(&mut self, change: impl Fn(&mut ReplicaRecord)) -> Result<()> {
        let mut after = None;
        loop {
            let mut records = self.state.scan(self.space, after.as_ref(), SWEEP_STEP)?;
            let Some((last, _)) = records.last() else { return Ok(()) };
            after = Some(last.clone());
            records.retain_mut(|(_, known)| {
                let before = known.clone();
                change(known);
                *known != before
            });
            self.write(&records)?;
        }
    }

    fn write(&mut self, records: &[(RecordKey, ReplicaRecord)]) -> Result<()> {
        self.applied.changed.extend(records.iter().map(|(key, _)| key.clone()));
        self.state.write(self.space, Update { space: &self.now, records })
    }
}

enum News {
    Inside(Content),
    Removed(sync_core::Version),
    Deleted(sync_core::Version),
}
