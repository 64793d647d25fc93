//! `syncd serve`.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::http::{HeaderMap, Method, header};
use axum::routing::get;
use serde_json::json;
use sync_core::Failure;
use sync_core::store::Store;
use sync_server::{Identity, Provider, Secret, Server, SignIn};
use tower_http::cors::CorsLayer;

use super::config::{Config, LogFormat};
use super::connections;
use super::location::{DEFAULT_DATA, Engine, Location};
use crate::output::{Output, count};

/// The database's setting that exists once it has been served with rules.
const SERVED_WITH_RULES: &str = "served_with_rules";

/// Accepts the server's own tokens as well as a provider's, for the operator's devices.
struct Tokens(Secret, Option<Provider>);

impl SignIn for Tokens {
    async fn identify(&self, headers: &HeaderMap) -> Result<Identity, Failure> {
        match &self.1 {
            Some(provider) if Provider::may_have_signed(headers) => {
                provider.identify(headers).await
            }
            _ => self.0.identify(headers).await,
        }
    }
}

pub async fn run(
    location: &Location,
    config: Config,
    address: SocketAddr,
    output: &mut Output,
) -> Result<()> {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    match config.log {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().init(),
    }
    let engine = location.create().await?;
    let (has_rules, rules_text) = (config.types.count() > 0, describe_rules(&config));
    check_rules_are_kept(&engine, &config, location).await?;
    let engine = config.types.apply(engine).with_schema(config.schema);
    let engine = Arc::new(engine.with_minimum_schema(config.minimum_schema));
    let (tokens, capacity) =
        (Tokens(location.secret()?, config.auth.map(|it| it.0)), config.limits.into());
    let server = Server::with_capacity(engine.clone(), tokens, capacity);
    let mut router = server.router();
    if !config.cors_origins.is_empty() {
        let cors = CorsLayer::new()
            .allow_origin(Vec::from_iter(config.cors_origins.into_iter().map(|it| it.0)))
            .allow_methods([Method::POST])
            .allow_headers([header::AUTHORIZATION, header::CONTENT_TYPE, header::CONTENT_ENCODING])
            .expose_headers([header::RETRY_AFTER])
            .max_age(Duration::from_secs(3600));
        router = router.layer(cors);
    }

    let listener = connections::listen(address).with_context(|| {
        format!("cannot listen on {address}; choose another address with --listen")
    })?;
    let url = format!("http://{}", listener.local_addr()?);
    let mut addresses = json!({ "listening": url, "has_rules": has_rules });
    if let Some(address) = config.metrics.map(|metrics| metrics.listen) {
        let listener = connections::listen(address).with_context(|| {
            format!("cannot serve metrics on {address}; change `listen` in [metrics]")
        })?;
        addresses["metrics"] = format!("http://{}/metrics", listener.local_addr()?).into();
        let (server, kind) =
            (server.clone(), "application/openmetrics-text; version=1.0.0; charset=utf-8");
        let metrics = get(async move || ([(header::CONTENT_TYPE, kind)], server.metrics()));
        let router = Router::new().route("/metrics", metrics);
        tokio::spawn(connections::serve(
            listener,
            router,
            capacity.client_timeout,
            std::future::pending(),
        ));
    }
    if let Some(retention) = config.retention {
        tokio::spawn(prune_for_ever(engine, retention.keep.0));
    }
    let stop = stop_signal()?;
    if output.is_json() {
        tracing::info!("{rules_text}");
    }
    output.say(&addresses, welcome(&url, location, &rules_text))?;
    output.flush()?;
    let stop = async {
        stop.await;
        server.close();
    };
    connections::serve(listener, router, capacity.client_timeout, stop).await;
    Ok(())
}

fn describe_rules(config: &Config) -> String {
    match config.types.count() {
        0 => {
            "No rules are in force: a user may read and write every record of their spaces.".into()
        }
        type_count => format!(
            "Rules are in force for {}, and all other types are closed.",
            count(type_count, "type")
        ),
    }
}

/// Records that the database is served with rules, or fails if it was and now would not be.
async fn check_rules_are_kept(engine: &Engine, config: &Config, location: &Location) -> Result<()> {
    let had_rules = engine.store().read_settings().await?.contains_key(SERVED_WITH_RULES);
    if config.types.count() == 0 {
        ensure!(
            !had_rules || config.allow_unrestricted_access,
            "{} has been served with rules, and now there are none, so every user could read and write \
             all of their spaces; name the file with the rules in --config, or set \
             `allow_unrestricted_access = true` in the configuration",
            location.name()
        );
    } else if !had_rules {
        engine.store().write_setting(SERVED_WITH_RULES, "true").await?;
    }
    Ok(())
}

async fn prune_for_ever(engine: Arc<Engine>, keep: Duration) {
    let warn = |error: &dyn std::error::Error| tracing::warn!(%error, "pruning failed, and is tried again later");
    loop {
        let before = SystemTime::now().checked_sub(keep).unwrap_or(SystemTime::UNIX_EPOCH);
        for space in engine.store().spaces().await.inspect_err(|it| warn(it)).unwrap_or_default() {
            _ = engine.prune_before(&space, before.into()).await.inspect_err(|it| warn(it));
        }
        tokio::time::sleep(keep.min(Duration::from_secs(3600))).await;
    }
}

#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

fn welcome(url: &str, location: &Location, rules_text: &str) -> String {
    let (data, database) = (&location.data, location.name());
    let quoted = |text: &str| shlex::try_quote(text).map_or_else(|_| text.to_owned(), Into::into);
    let syncd = quoted(&std::env::args_os().next().unwrap_or_default().to_string_lossy());
    let directory = quoted(&data.to_string_lossy());
    let option = if data == Path::new(DEFAULT_DATA) {
        String::new()
    } else {
        format!(" --data {directory}")
    };
    format!(
        r#"Listening on {url}, with its data in {database}
{rules_text}

Try two devices, in another terminal in this directory:

  for user in ana ben; do
    {syncd} device $user.db init --server {url} --space demo \
      --token "$({syncd} token{option} --user $user --space demo)"
  done
  {syncd} device ana.db create task '{{"title": "Buy milk"}}'
  {syncd} device ana.db sync
  {syncd} device ben.db sync
  {syncd} device ben.db list"#
    )
}
