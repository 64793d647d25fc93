//! The server's TOML file. All of it is checked when it is read, so an error has its line.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::http::{HeaderValue, Uri};
use serde::Deserialize;
use sync_core::Limits;
use sync_server::{Capacity, Provider, ProviderError};

use super::types::Types;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "first_schema")]
    pub schema: u32,
    #[serde(default)]
    pub minimum_schema: u32,
    #[serde(default)]
    pub cors_origins: Vec<Origin>,
    #[serde(default)]
    pub log: LogFormat,
    pub auth: Option<Auth>,
    #[serde(default)]
    pub types: Types,
    #[serde(default)]
    pub allow_unrestricted_access: bool,
    pub retention: Option<Retention>,
    pub metrics: Option<Metrics>,
    #[serde(default)]
    pub limits: WrittenLimits,
}

fn first_schema() -> u32 {
    1
}

impl Config {
    /// With no file, the defaults.
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(toml::from_str("")?) };
        let read = || {
            let text = read_text(path)?;
            let mut config: Self = toml::from_str(&text).map_err(|error| {
                let line = text[..error.span().unwrap_or_default().start].split('\n').count();
                anyhow!("on line {line}, {}", error.message())
            })?;
            // A file that was truncated, or mounted wrongly, would otherwise turn off every rule.
            ensure!(
                !text.parse::<toml::Table>()?.is_empty(),
                "it has no settings; restore its content, or run without --config and SYNCD_CONFIG"
            );
            ensure!(
                config.minimum_schema <= config.schema,
                "`minimum_schema` is above `schema`; lower it, or raise that"
            );
            config.types.check_lookups()?;
            config.types.read_schemas(path.parent().unwrap_or(path))?;
            let (open, one) =
                (Capacity::from(config.limits).open_bytes, Limits::default().request_bytes);
            ensure!(open >= one, "`open_bytes` must be at least {one}, the size of one request");
            Ok(config)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').into())
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Origin(pub HeaderValue);

impl TryFrom<String> for Origin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bare = |uri: Uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?));
        let fits = text
            .parse()
            .ok()
            .and_then(bare)
            .is_some_and(|bare| bare == text && !text.contains('*'));
        let value = text.parse().ok().filter(|_| fits);
        value.map(Self).ok_or("an origin is like https://app.example.com, with no path and no *")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "WrittenAuth")]
pub struct Auth(pub Provider);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenAuth {
    jwks_url: String,
    issuer: String,
    audience: String,
    spaces: Option<Vec<String>>,
}

impl TryFrom<WrittenAuth> for Auth {
    type Error = ProviderError;

    fn try_from(it: WrittenAuth) -> Result<Self, ProviderError> {
        let provider = Provider::new(&it.jwks_url, &it.issuer, &it.audience)?;
        match it.spaces {
            Some(patterns) => provider.with_spaces(&patterns).map(Self),
            None => Ok(Self(provider)),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub Duration);

impl TryFrom<String> for Time {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let sane = Duration::from_millis(100)..=Duration::from_secs(100 * 366 * 86_400);
        let time = humantime::parse_duration(&text).ok().filter(|time| sane.contains(time));
        time.map(Self).ok_or("a time is like 30s or 90d, from 100ms to 100y")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    pub keep: Time,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub listen: SocketAddr,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenLimits {
    waiting_pulls: Option<std::num::NonZeroUsize>,
    open_bytes: Option<usize>,
    client_timeout: Option<Time>,
}

impl From<WrittenLimits> for Capacity {
    fn from(it: WrittenLimits) -> Self {
        let default = Self::default();
        Self {
            waiting_pulls: it.waiting_pulls.map_or(default.waiting_pulls, Into::into),
            open_bytes: it.open_bytes.unwrap_or(default.open_bytes),
            client_timeout: it.client_timeout.map_or(default.client_timeout, |time| time.0),
        }
    }
}
