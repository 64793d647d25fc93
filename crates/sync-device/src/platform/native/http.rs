//! The protocol over HTTP.

use std::future::Future;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sync_core::store::Source;
use sync_core::{Envelope, Failure, FailureCode, Timestamp};

use super::Transport;
use crate::sync::{Reply, Request, TransportError};
use crate::{Error, Result};

/// A smaller request fits in one packet as it is.
const COMPRESS_FROM_BYTES: usize = 1200;
/// The maximum response size. Far larger than a page: only a group of very large records approaches it.
const MAX_ANSWER_BYTES: usize = 1 << 30;

/// Provides tokens. It is called once, and again whenever the server rejects the last token.
///
/// It is implemented for `String`, which always returns itself, and for async closures that fetch a token.
pub trait TokenSource: Send + Sync + 'static {
    /// Returns the newest available token.
    fn token(&self) -> impl Future<Output = Result<String, Source>> + Send;
}

impl TokenSource for String {
    async fn token(&self) -> Result<String, Source> {
        Ok(self.clone())
    }
}

impl<F, Fetch> TokenSource for F
where
    F: Fn() -> Fetch + Send + Sync + 'static,
    Fetch: Future<Output = Result<String, Source>> + Send,
{
    fn token(&self) -> impl Future<Output = Result<String, Source>> + Send {
        self()
    }
}

/// The default transport: JSON over HTTP or HTTPS, compressed both ways.
pub struct Http<T> {
    client: Client,
    url: Url,
    tokens: T,
    token: Mutex<Option<String>>,
}

/// Formats `error` with all its causes, because the innermost is usually the most useful.
fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

impl<T: TokenSource> Http<T> {
    /// A transport to the server at `url`, which is what comes before `/v1`.
    pub fn new(url: &str, tokens: T) -> Result<Self> {
        let bad = || {
            Error::Transport(
                format!("{url:?} is not an address like https://sync.example.com or http://127.0.0.1:4680").into(),
            )
        };
        let url = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(bad)?;
        // Captive portals respond with a redirect, and following it would leak the token to them.
        let mut client = Client::builder().redirect(reqwest::redirect::Policy::none());
        if url.scheme() == "http" {
            // Reading the system's certificates takes longer than a small sync does.
            client = client.tls_certs_only([]);
        }
        let client = client.build().map_err(|error| Error::Transport(explain(error).into()))?;
        Ok(Self { client, url, tokens, token: Mutex::default() })
    }

    async fn call<R: DeserializeOwned>(
        &self,
        name: &str,
        body: &impl Serialize,
    ) -> Result<(R, Timestamp), TransportError> {
        let cached = self.token.lock().clone();
        let token = match cached {
            Some(token) => token,
            None => self.fetch_token().await?,
        };
        let answer = self.post(name, body, &token).await;
        if matches!(&answer, Err(TransportError::Failed { failure, .. }) if failure.code.needs_sign_in())
        {
            let renewed = self.fetch_token().await?;
            if renewed != token {
                return self.post(name, body, &renewed).await;
            }
        }
        answer
    }

    /// If fetching the token fails for any reason, including a network error, the request is not sent.
    async fn fetch_token(&self) -> Result<String, TransportError> {
        let failed = |error| {
            Failure::new(FailureCode::SignInNeeded, format!("no token could be had: {error}"))
        };
        let token = self.tokens.token().await.map_err(failed)?;
        Ok(self.token.lock().insert(token).clone())
    }

    async fn post<R: DeserializeOwned>(
        &self,
        name: &str,
        body: &impl Serialize,
        token: &str,
    ) -> Result<(R, Timestamp), TransportError> {
        let not_sent = |error: std::io::Error| TransportError::NotSent(error.to_string());
        let id = uuid::Uuid::new_v4().simple().to_string();
        let mut url = self.url.clone();
        url.path_segments_mut()
            .expect("an HTTP address has a path")
            .pop_if_empty()
            .extend(["v1", name]);
        url.query_pairs_mut().append_pair("request", &id);

        let mut request = self
            .client
            .post(url)
            .bearer_auth(token.trim())
            .header(CONTENT_TYPE, "application/json");
        let mut json = serde_json::to_vec(body).map_err(|error| not_sent(error.into()))?;
        if json.len() >= COMPRESS_FROM_BYTES {
            json = zstd::bulk::compress(&json, 1).map_err(not_sent)?;
            request = request.header(CONTENT_ENCODING, "zstd");
        }
        let mut response = request.body(json).send().await.map_err(|error| {
            match error.is_connect() || error.is_builder() {
                true => TransportError::NotSent(explain(error)),
                false => TransportError::no_answer(explain(error)),
            }
        })?;

        let status = response.status();
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let retry_after = retry_after.map(Duration::from_secs);
        let mut body = Vec::new();
        while let Some(chunk) =
            response.chunk().await.map_err(|error| TransportError::no_answer(explain(error)))?
        {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(TransportError::no_answer(format!(
                    "the response has more than {MAX_ANSWER_BYTES} bytes"
                )));
            }
        }
        // Only the server's response to this request echoes the request id.
        let envelope = std::str::from_utf8(&body)
            .ok()
            .and_then(|json| serde_json::from_str::<Envelope<R>>(json).ok());
        match envelope.filter(|envelope| envelope.request.as_ref() == Some(&id)) {
            Some(Envelope { result: Some(result), time, .. }) => Ok((result, time)),
            Some(Envelope { error: Some(failure), .. }) => {
                Err(TransportError::Failed { failure, retry_after })
            }
            _ if status == StatusCode::PAYLOAD_TOO_LARGE => Err(Failure::new(
                FailureCode::TooLarge,
                "a proxy rejected the request as too large",
            )
            .into()),
            _ => {
                let cause = format!(
                    "a response with status {status} arrived, but not from the sync server"
                );
                Err(TransportError::NoAnswer { cause, retry_after })
            }
        }
    }
}

impl<T: TokenSource> Transport for Http<T> {
    async fn send(&self, request: Request) -> Result<Reply, TransportError> {
        match request {
            Request::Push(push) => {
                self.call("push", &push).await.map(|(reply, time)| Reply::Push(reply, time))
            }
            Request::Pull(pull) => {
                self.call("pull", &pull).await.map(|(reply, time)| Reply::Pull(reply, time))
            }
        }
    }
}
