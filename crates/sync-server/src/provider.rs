//! Verifying an identity provider's tokens against its JSON Web Key Set (JWKS).
//!
//! Providers rotate their keys and can be unreachable. The keys are therefore cached: a token with
//! a cached key never waits for a fetch, and a token with an unknown key triggers a rate-limited
//! one. A failed fetch keeps the cached keys.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header, Validation};
use parking_lot::Mutex;
use reqwest::{Client, Url};
use serde::Deserialize;
use sync_core::store::Source;
use sync_core::{Failure, FailureCode, FieldMap, SpaceId, Value};

use crate::tokens::{get_bearer_token, refuse, verify};
use crate::{Identity, SignIn};

/// The age at which cached keys are refreshed, so that a revoked key stops working.
const FRESH_FOR: Duration = Duration::from_secs(300);
/// The minimum interval between fetches triggered by tokens with unknown keys.
const PAUSE: Duration = Duration::from_secs(2);
const MAX_KEY_SET_BYTES: usize = 1 << 20;

/// Why a [`Provider`] cannot be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProviderError {
    /// The JWKS URL is invalid, or is neither HTTPS nor HTTP on localhost. Anyone who could modify
    /// the keys in transit could sign in as any user.
    #[error("the address of the keys must begin with https://, or be on this machine")]
    Address,
    /// A space pattern is empty, or is not plain text with at most one `{claim}`.
    #[error("the space {0:?} must be plain text with at most one {{claim}}")]
    Pattern(String),
    /// The HTTP client could not be built.
    #[error(transparent)]
    Client(#[from] reqwest::Error),
}

/// Signs in the users of an identity provider, by its JSON Web Key Set.
pub struct Provider {
    keys: Arc<Keys>,
    issuer: String,
    audience: String,
    /// The space patterns, each as a prefix, a claim name and a suffix. `None` uses the `spaces`
    /// claim.
    spaces: Option<Vec<[String; 3]>>,
}

struct Keys {
    client: Client,
    url: Url,
    /// The most recently fetched keys. They stay in use while the provider is unreachable.
    known: Mutex<Vec<Jwk>>,
    /// When the last fetch ended, and whether it succeeded. The lock is held during a fetch.
    fetched: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

impl Provider {
    /// Creates a provider that accepts only tokens from `issuer` for `audience`. Keys are fetched
    /// from `jwks_url` on first use.
    pub fn new(jwks_url: &str, issuer: &str, audience: &str) -> Result<Self, ProviderError> {
        let local = |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let safe = |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && local(url));
        let url = Url::parse(jwks_url).ok().filter(safe).ok_or(ProviderError::Address)?;
        let client =
            Client::builder().https_only(url.scheme() == "https").timeout(Duration::from_secs(5));
        let client = if local(&url) { client.no_proxy() } else { client }.build()?;
        let keys = Keys { client, url, known: Mutex::default(), fetched: None.into() }.into();
        Ok(Self { keys, issuer: issuer.into(), audience: audience.into(), spaces: None })
    }

    /// Derives a user's spaces from patterns such as `org:{org_id}`, instead of from the `spaces`
    /// claim. A list claim yields a space for each element, and a missing claim yields none.
    pub fn with_spaces(self, patterns: &[impl AsRef<str>]) -> Result<Self, ProviderError> {
        let parse = |pattern: &str| {
            let parts = Vec::from_iter(pattern.split(['{', '}']));
            match parts[..] {
                [plain] if !plain.is_empty() => Ok([plain, "", ""].map(Into::into)),
                [before, claim, after]
                    if !claim.is_empty() && pattern == format!("{before}{{{claim}}}{after}") =>
                {
                    Ok([before, claim, after].map(Into::into))
                }
                _ => Err(ProviderError::Pattern(pattern.into())),
            }
        };
        let spaces = patterns.iter().map(|it| parse(it.as_ref())).collect::<Result<_, _>>()?;
        Ok(Self { spaces: Some(spaces), ..self })
    }

    /// Whether the request's bearer token declares an asymmetric algorithm, as a provider's tokens
    /// do. The token is not verified.
    pub fn may_have_signed(headers: &HeaderMap) -> bool {
        get_bearer_token(headers).is_ok_and(|token| header(token).is_some())
    }
}

fn header(token: &str) -> Option<Header> {
    jsonwebtoken::decode_header(token).ok().filter(|it| it.alg.family() != AlgorithmFamily::Hmac)
}

fn spaces_of([before, claim, after]: &[String; 3], claims: &FieldMap) -> BTreeSet<SpaceId> {
    if claim.is_empty() {
        return SpaceId::new(before).into_iter().collect();
    }
    let values =
        claims.get(claim.as_str()).map(|it| it.decode().unwrap_or_else(|_| vec![it.clone()]));
    let text =
        |it: &Value| it.as_text().map(Into::into).or(it.as_integer().map(|it| it.to_string()));
    let texts = values.iter().flatten().filter_map(text).filter(|it: &String| !it.is_empty());
    texts.filter_map(|text| SpaceId::new(format!("{before}{text}{after}")).ok()).collect()
}

impl Keys {
    fn find(&self, Header { kid, alg, .. }: &Header) -> Option<DecodingKey> {
        let fits = |Jwk { common, .. }: &&Jwk| {
            (kid.is_none() || common.key_id == *kid)
                && common
                    .key_algorithm
                    .is_none_or(|it| Algorithm::try_from(it).is_ok_and(|it| it == *alg))
                && common.public_key_use.as_ref().is_none_or(|it| *it == PublicKeyUse::Signature)
        };
        let known = self.known.lock();
        known
            .iter()
            .filter(fits)
            .flat_map(DecodingKey::from_jwk)
            .find(|it| it.family() == alg.family())
    }

    async fn download(&self) -> Result<Vec<Jwk>, Source> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<serde_json::Value>,
        }
        let (mut response, mut body) =
            (self.client.get(self.url.clone()).send().await?.error_for_status()?, Vec::new());
        while body.len() <= MAX_KEY_SET_BYTES
            && let Some(chunk) = response.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        // Skip keys that cannot be parsed, so that one unsupported key does not invalidate the set.
        Ok(serde_json::from_slice::<Set>(&body)?
            .keys
            .into_iter()
            .flat_map(serde_json::from_value)
            .collect())
    }

    /// Fetches the keys unless the last attempt is more recent than `age`. Returns whether the
    /// latest attempt succeeded.
    async fn refresh(self: Arc<Self>, age: Duration) -> bool {
        let mut fetched = self.fetched.lock().await;
        if let Some((_, worked)) = fetched.filter(|(at, _)| at.elapsed() < age) {
            return worked;
        }
        let keys = self.download().await;
        let keys = keys
            .inspect_err(|error| tracing::warn!(?error, "the provider's keys were not fetched"));
        let worked = keys.map(|keys| *self.known.lock() = keys).is_ok();
        *fetched = Some((Instant::now(), worked));
        worked
    }

    async fn key(self: &Arc<Self>, header: &Header) -> Result<DecodingKey, Failure> {
        if let Some(key) = self.find(header) {
            if self
                .fetched
                .try_lock()
                .is_ok_and(|it| it.is_some_and(|(at, _)| at.elapsed() >= FRESH_FOR))
            {
                tokio::spawn(self.clone().refresh(FRESH_FOR));
            }
            return Ok(key);
        }
        // Fetch in a separate task, so that a client cannot cancel it by disconnecting and bypass
        // the rate limit.
        let reached = tokio::spawn(self.clone().refresh(PAUSE)).await.unwrap_or(false);
        self.find(header).ok_or_else(|| match reached {
            true => refuse("the token was not signed by a key of the identity provider"),
            false => Failure::new(FailureCode::Busy, "the identity provider is out of reach"),
        })
    }
}

impl SignIn for Provider {
    async fn identify(&self, headers: &HeaderMap) -> Result<Identity, Failure> {
        let token = get_bearer_token(headers)?;
        let header = header(token)
            .ok_or_else(|| refuse("the token is not one of the identity provider's"))?;
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&self.issuer]);
        validation.set_audience(&[&self.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        // The provider's clock may be slightly ahead, so `nbf` has leeway. The second setting
        // cancels the leeway for `exp`.
        (validation.validate_nbf, validation.reject_tokens_expiring_in_less_than) =
            (true, validation.leeway);
        let mut identity = verify(token, &self.keys.key(&header).await?, &validation)?;
        if let Some(patterns) = &self.spaces {
            identity.spaces =
                patterns.iter().flat_map(|it| spaces_of(it, &identity.claims)).collect();
        }
        Ok(identity)
    }
}
