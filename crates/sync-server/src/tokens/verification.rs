//! Verifying a request's JWT, whether this server or an identity provider signed it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use axum::http::{HeaderMap, header};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{DecodingKey, Validation};
use serde::Deserialize;
use sync_core::{Failure, FailureCode, Scope, SpaceId, UserId, Value};

use super::TokenError;
use crate::Identity;

#[derive(Deserialize)]
struct Claims {
    sub: UserId,
    exp: u64,
    #[serde(default)]
    spaces: BTreeSet<SpaceId>,
    #[serde(default)]
    read_only: bool,
}

pub(crate) fn refuse(why: &str) -> Failure {
    Failure::new(FailureCode::SignInNeeded, why)
}

pub(crate) fn get_bearer_token(headers: &HeaderMap) -> Result<&str, Failure> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(refuse("the request has no `Authorization: Bearer` token")),
    }
}

pub(crate) fn verify(
    token: &str,
    key: &DecodingKey,
    validation: &Validation,
) -> Result<Identity, Failure> {
    let malformed = || refuse("the token is malformed, or is meant for somebody else");
    let all: serde_json::Map<_, _> = match jsonwebtoken::decode(token, key, validation)
        .map_err(|error| error.into_kind())
    {
        Ok(token) => token.claims,
        Err(ErrorKind::ExpiredSignature) => return Err(refuse("the token has expired")),
        Err(ErrorKind::ImmatureSignature) => return Err(refuse("the token is not valid yet")),
        Err(ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm) => {
            return Err(refuse("the token was not signed by this server or its identity provider"));
        }
        Err(_) => return Err(malformed()),
    };
    let Claims { sub, exp, spaces, read_only } =
        Claims::deserialize(&all).map_err(|_| malformed())?;
    let claims = all.iter().filter_map(|(name, it)| name.parse().ok().zip(Value::encode(it).ok()));
    let mut identity = Identity::new(sub, spaces);
    identity.claims.extend(claims);
    identity.expires = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(exp));
    identity.write = if read_only { Scope::nothing() } else { Scope::Everything };
    Ok(identity)
}

/// Returns a token's user and spaces without verifying it. Never use the result for authorization.
pub fn read_unverified(token: &str) -> Result<(UserId, BTreeSet<SpaceId>), TokenError> {
    let Claims { sub, spaces, .. } = jsonwebtoken::dangerous::insecure_decode_claims(token)?;
    Ok((sub, spaces))
}
