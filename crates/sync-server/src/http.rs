//! The HTTP routes: request parsing, response envelopes and status codes.

use std::time::Duration;

use axum::Router;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sync_core::store::Store;
use sync_core::{Envelope, Failure, FailureCode};
use tower_http::CompressionLevel;
use tower_http::compression::CompressionLayer;
use tower_http::compression::predicate::SizeAbove;
use tower_http::decompression::RequestDecompressionLayer;

use crate::{Identity, Reservation, Server, SignIn, openapi};

/// The size above which responses are compressed. A smaller one already fits in one packet.
const COMPRESS_FROM_BYTES: u64 = 1200;

const JSON: [(HeaderName, &str); 2] =
    [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];
const READY_WITHIN: Duration = Duration::from_secs(2);

pub(crate) fn router<S: Store, A: SignIn>(server: Server<S, A>) -> Router {
    let compression = CompressionLayer::new().quality(CompressionLevel::Precise(1));
    Router::new()
        .route("/v1/push", post(push).fallback(not_found))
        .route("/v1/pull", post(pull).fallback(not_found))
        .route("/v1/openapi.json", get(async || (JSON, openapi::document().to_string())))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/v{version}/push", any(not_found))
        .route("/v{version}/pull", any(not_found))
        .layer(RequestDecompressionLayer::new())
        .layer(compression.compress_when(SizeAbove::new(COMPRESS_FROM_BYTES)))
        .with_state(server)
}

async fn push<S: Store, A: SignIn>(
    State(server): State<Server<S, A>>,
    request: Request,
) -> Response {
    let id = request_id(&request);
    let reply = async {
        let (identity, push, held) = read(&server, request).await?;
        server.push(identity, push, held).await
    };
    answer(&server, "push", id, reply.await)
}

async fn pull<S: Store, A: SignIn>(
    State(server): State<Server<S, A>>,
    request: Request,
) -> Response {
    let id = request_id(&request);
    let reply = async {
        let (identity, pull, held) = read(&server, request).await?;
        server.pull(identity, pull, held).await
    };
    answer(&server, "pull", id, reply.await)
}

async fn ready<S: Store, A: SignIn>(State(server): State<Server<S, A>>) -> impl IntoResponse {
    let any_space = Vec::from_iter("ready".parse());
    match tokio::time::timeout(READY_WITHIN, server.engine().store().heads(&any_space)).await {
        Ok(Ok(_)) if !*server.0.closing.borrow() => (StatusCode::OK, "ready\n"),
        Ok(Ok(_)) => (StatusCode::SERVICE_UNAVAILABLE, "the server is stopping\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the database is out of reach\n"),
    }
}

async fn not_found<S: Store, A: SignIn>(
    State(server): State<Server<S, A>>,
    request: Request,
) -> Response {
    let message = "this server speaks version 1 of the protocol: POST /v1/push and POST /v1/pull";
    answer::<S, A, ()>(
        &server,
        "other",
        request_id(&request),
        Err(Failure::new(FailureCode::NotFound, message)),
    )
}

fn request_id(request: &Request) -> Option<String> {
    #[derive(Deserialize)]
    struct Parameters {
        request: String,
    }
    Query::<Parameters>::try_from_uri(request.uri()).ok().map(|query| query.0.request)
}

/// Authenticates the request, then reads and parses its body. In that order, an unauthenticated
/// client cannot make the server read a large body.
async fn read<S: Store, A: SignIn, T: DeserializeOwned>(
    server: &Server<S, A>,
    request: Request,
) -> Result<(Identity, T, Reservation), Failure> {
    let identity = server.0.sign_in.identify(request.headers()).await?;
    let limit = server.engine().limits().request_bytes;
    let (body, held) = server.0.load.read(&identity.user, request.into_body(), limit).await?;
    let parsed = serde_json::from_slice(&body);
    Ok((identity, parsed.map_err(|error| Failure::new(FailureCode::BadRequest, error))?, held))
}

fn answer<S: Store, A: SignIn, T: Serialize>(
    server: &Server<S, A>,
    call: &str,
    request: Option<String>,
    reply: Result<T, Failure>,
) -> Response {
    let result = reply.as_ref().map_or_else(|failure| failure.code.to_string(), |_| "ok".into());
    server.0.metrics.requests.get_or_create(&[("call", call.into()), ("result", result)]).inc();
    let status = match reply.as_ref().map_err(|failure| failure.code) {
        Ok(_) => StatusCode::OK,
        Err(FailureCode::BadRequest) => StatusCode::BAD_REQUEST,
        Err(FailureCode::SignInNeeded) => StatusCode::UNAUTHORIZED,
        Err(FailureCode::WrongUser | FailureCode::SpaceNotGranted) => StatusCode::FORBIDDEN,
        Err(FailureCode::UpgradeRequired) => StatusCode::UPGRADE_REQUIRED,
        Err(FailureCode::NotFound) => StatusCode::NOT_FOUND,
        Err(FailureCode::HistoryDiverged) => StatusCode::CONFLICT,
        Err(FailureCode::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
        Err(FailureCode::Busy) => StatusCode::SERVICE_UNAVAILABLE,
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let (result, error) = match reply {
        Ok(result) => (Some(result), None),
        Err(failure) => (None, Some(failure)),
    };
    let envelope = Envelope { request, time: server.engine().environment().now(), result, error };
    let body = serde_json::to_vec(&envelope).expect("plain data serialises");
    let mut response = (status, JSON, body).into_response();
    let extra = match status {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
        _ => None,
    };
    response
        .headers_mut()
        .extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
