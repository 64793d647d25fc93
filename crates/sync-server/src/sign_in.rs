//! Authentication. Every push and pull must resolve to an `Identity`.

use std::collections::BTreeSet;
use std::future::Future;
use std::time::{Duration, SystemTime};

use axum::http::HeaderMap;
use sync_core::{
    Caller, DeviceId, Failure, FailureCode, FieldMap, Scope, SpaceId, StreamId, UserId,
};

/// Authenticates requests. [`Secret`](crate::Secret) is one implementation.
pub trait SignIn: Send + Sync + 'static {
    /// Returns the user who made the request, or fails with [`FailureCode::SignInNeeded`].
    fn identify(
        &self,
        headers: &HeaderMap,
    ) -> impl Future<Output = Result<Identity, Failure>> + Send;
}

/// A signed-in user.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The user's id.
    pub user: UserId,
    /// The spaces that the user may access.
    pub spaces: BTreeSet<SpaceId>,
    /// The records that the user may read in those spaces. The engine's rules restrict this
    /// further.
    pub read: Scope,
    /// The readable records that the user may also write.
    pub write: Scope,
    /// The claims that the engine's rules can refer to.
    pub claims: FieldMap,
    /// When the credentials expire. A long poll ends by this time.
    pub expires: Option<SystemTime>,
}

impl Identity {
    /// A user who may read and write `spaces`.
    pub fn new(user: UserId, spaces: impl IntoIterator<Item = SpaceId>) -> Self {
        let claims = "sub".parse().ok().zip(Some(user.as_str().into())).into_iter().collect();
        let (read, write) = (Scope::Everything, Scope::Everything);
        Self { user, spaces: spaces.into_iter().collect(), read, write, claims, expires: None }
    }

    pub(crate) fn remaining(&self) -> Duration {
        self.expires
            .map_or(Duration::MAX, |at| at.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Authorizes access to `space`, and builds the engine's `Caller`. `owner` is the user that the
    /// device claims to belong to: a mismatch is rejected, and a match grants nothing.
    pub(crate) fn caller(
        self,
        space: &SpaceId,
        device: &DeviceId,
        owner: Option<&UserId>,
    ) -> Result<Caller, Failure> {
        if let Some(owner) = owner.filter(|owner| **owner != self.user) {
            let message =
                format!("the token is for {:?}, and this device is for {owner:?}", self.user);
            return Err(Failure::new(FailureCode::WrongUser, message));
        }
        if !self.spaces.contains(space) {
            let message = format!("the token does not grant the space {space:?}");
            return Err(Failure::new(FailureCode::SpaceNotGranted, message));
        }
        let stream = StreamId { user: self.user, device: device.clone() };
        Ok(Caller { stream, read: self.read, write: self.write, claims: self.claims })
    }
}
