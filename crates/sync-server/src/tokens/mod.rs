//! Tokens signed with the server's own secret.

mod verification;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::http::HeaderMap;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use sync_core::{Failure, FieldMap, SpaceId, UserId, Value, ValueError};

use crate::{Identity, SignIn};
pub use verification::read_unverified;
pub(crate) use verification::{get_bearer_token, refuse, verify};

/// The minimum length of a secret. An HS256 key should be at least as long as the hash.
const SECRET_BYTES: usize = 32;

/// Why a token or a secret could not be made or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// The secret's file could not be read or made.
    #[error("cannot use the secret in {}: {error}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The cause.
        error: io::Error,
    },
    /// The secret is shorter than 32 bytes.
    #[error(
        "the secret must have at least {SECRET_BYTES} bytes; remove its file to have a new one made, which ends all tokens"
    )]
    WeakSecret,
    /// A custom claim has the name of one that [`Secret::issue`] sets itself.
    #[error("the claim {0:?} is set by the token itself")]
    ReservedClaim(&'static str),
    /// A claim cannot be encoded as JSON.
    #[error(transparent)]
    Claim(#[from] ValueError),
    /// The token is not a JWT with the required claims, or a JWT operation failed.
    #[error("this is not a token: {0}")]
    Malformed(#[from] jsonwebtoken::errors::Error),
}

/// What a token allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    /// The user.
    pub user: UserId,
    /// The spaces that the user may access.
    pub spaces: BTreeSet<SpaceId>,
    /// Whether all of the user's writes are rejected.
    pub read_only: bool,
    /// Custom claims, for rules to use.
    pub claims: FieldMap,
    /// How long the token is valid.
    pub ttl: Duration,
}

/// The key that signs and checks the server's own tokens: JWTs under HS256.
#[derive(Clone)]
pub struct Secret {
    signing: EncodingKey,
    checking: DecodingKey,
    validation: Validation,
}

impl Secret {
    /// Creates a secret from `bytes`, which must be at least 32 bytes long.
    pub fn new(bytes: &[u8]) -> Result<Self, TokenError> {
        if bytes.len() < SECRET_BYTES {
            return Err(TokenError::WeakSecret);
        }
        let mut validation = Validation::new(Algorithm::HS256);
        (validation.leeway, validation.validate_nbf) = (0, true);
        Ok(Self {
            signing: EncodingKey::from_secret(bytes)?,
            checking: DecodingKey::from_secret(bytes)?,
            validation,
        })
    }

    /// Reads the secret from `path`. If the file is missing, creates it with a random secret,
    /// readable only by its owner.
    pub fn load_or_create(path: impl AsRef<Path>) -> Result<Self, TokenError> {
        let path = path.as_ref();
        let text = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => create(path),
            read => read,
        };
        let text = text.map_err(|error| TokenError::File { path: path.into(), error })?;
        Self::new(text.trim_start_matches('\u{feff}').trim().as_bytes())
    }

    /// Signs a token.
    pub fn issue(&self, grant: &Grant) -> Result<String, TokenError> {
        let now = jsonwebtoken::get_current_timestamp();
        let own = [
            ("sub", grant.user.as_str().into()),
            ("iat", now.into()),
            ("exp", now.saturating_add(grant.ttl.as_secs()).into()),
            ("spaces", Value::encode(&grant.spaces)?),
            ("read_only", grant.read_only.into()),
        ];
        let mut claims: BTreeMap<_, _> =
            grant.claims.iter().map(|(name, it)| (name.as_str(), it)).collect();
        for (name, value) in &own {
            if claims.insert(name, value).is_some() {
                return Err(TokenError::ReservedClaim(name));
            }
        }
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &self.signing)?)
    }
}

/// Creates the secret file atomically. If two servers race, both use the file that was created
/// first.
fn create(path: &Path) -> io::Result<String> {
    let mut bytes = [0; SECRET_BYTES];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    let mut file =
        tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
    writeln!(file, "{}", String::from_iter(bytes.map(|byte| format!("{byte:02x}"))))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => std::fs::read_to_string(path),
    }
}

impl SignIn for Secret {
    async fn identify(&self, headers: &HeaderMap) -> Result<Identity, Failure> {
        verify(get_bearer_token(headers)?, &self.checking, &self.validation)
    }
}
