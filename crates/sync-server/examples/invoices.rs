//! A host with its own sign-in and its own tables on PostgreSQL. Invoices that devices write reach its
//! `invoice` table, and a price that it changes reaches the devices, each in one transaction.
//!
//! ```sh
//! cargo run --example invoices -- postgres://localhost/shop 127.0.0.1:4680
//! psql shop -c "INSERT INTO session VALUES ('a long random text', 'ana', 'shop-1', true)"
//! curl -X PUT -H 'Authorization: Bearer a long random text' http://127.0.0.1:4680/prices/tea/350
//! ```
//!
//! Devices sync the space `shop-1` with `http://127.0.0.1:4680/sync`, and that text as their token.

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::put;
use sync_core::store::{Source, Veto};
use sync_core::{
    Change, Commit, Engine, Failure, FailureCode, Filter, Kind, Reason, RecordKey, Refusal, Scope,
    SpaceId, UserId,
};
use sync_server::{Identity, Server, SignIn, system_environment};
use sync_store_sql::sqlx::{self, PgConnection, PgPool, Postgres};
use sync_store_sql::{Hook, SqlStore};

const TABLES: &str = "
CREATE TABLE IF NOT EXISTS session (token TEXT PRIMARY KEY, name TEXT, shop TEXT, manager BOOLEAN);
CREATE TABLE IF NOT EXISTS price (shop TEXT, product TEXT, cents BIGINT, PRIMARY KEY (shop, product));
CREATE TABLE IF NOT EXISTS invoice (
  shop TEXT, id TEXT, cents BIGINT NOT NULL CHECK (cents >= 0), PRIMARY KEY (shop, id)
)";

#[derive(Clone)]
struct Sessions(PgPool);

impl Sessions {
    /// The user, their shop, and whether they manage it.
    async fn find(&self, headers: &HeaderMap) -> Result<Option<(UserId, SpaceId, bool)>, Source> {
        let token = headers
            .get(header::AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
        let select = sqlx::query_as("SELECT name, shop, manager FROM session WHERE token = $1");
        let row: Option<(String, String, bool)> =
            select.bind(token).fetch_optional(&self.0).await?;
        row.map(|(name, shop, manager)| Ok((name.parse()?, shop.parse()?, manager))).transpose()
    }
}

impl SignIn for Sessions {
    async fn identify(&self, headers: &HeaderMap) -> Result<Identity, Failure> {
        let session =
            self.find(headers).await.map_err(|_| Failure::new(FailureCode::Busy, "try again"))?;
        let (user, shop, _) =
            session.ok_or_else(|| Failure::new(FailureCode::SignInNeeded, "sign in"))?;
        // Devices read all of their shop, and write only invoices.
        let mut identity = Identity::new(user, [shop]);
        identity.write =
            Scope::Types([("invoice".parse().expect("it is a name"), Filter::everything())].into());
        Ok(identity)
    }
}

struct Invoices;

impl Hook<Postgres> for Invoices {
    async fn before_commit(
        &self,
        connection: &mut PgConnection,
        shop: &SpaceId,
        commits: &[Commit],
    ) -> sqlx::Result<Option<Veto>> {
        for Commit { key, after, receipt, .. } in
            commits.iter().filter(|it| it.key.record_type.as_str() == "invoice")
        {
            let cents =
                after.fields.as_ref().map(|fields| fields.get("cents")?.decode::<i64>().ok());
            let statement = match cents {
                None => {
                    sqlx::query("DELETE FROM invoice WHERE shop = $1 AND id = $2 AND $3 IS NULL")
                }
                Some(Some(_)) => sqlx::query(
                    "INSERT INTO invoice VALUES ($1, $2, $3) ON CONFLICT (shop, id) DO UPDATE SET cents = $3",
                ),
                Some(None) => {
                    let refusal =
                        Refusal::new(Reason::Vetoed, None, "an invoice needs whole `cents`");
                    return Ok(Some(Veto { sequence: receipt.sequence, refusal }));
                }
            };
            // If this breaks the table's check, that one write is refused.
            statement
                .bind(shop.as_str())
                .bind(key.id.as_str())
                .bind(cents.flatten())
                .execute(&mut *connection)
                .await?;
        }
        Ok(None)
    }
}

type App = (Server<SqlStore, Sessions>, Sessions);

async fn set_price(
    (server, sessions): App,
    headers: HeaderMap,
    product: String,
    cents: i64,
) -> Result<StatusCode, Source> {
    let Some((user, shop, true)) = sessions.find(&headers).await? else {
        return Ok(StatusCode::FORBIDDEN);
    };
    let fields = [("cents".parse()?, cents.into())].into();
    let change = Change::setting(Kind::Upsert, RecordKey::new("price", &product)?, fields);

    let (engine, mut tx) = (server.engine(), sessions.0.begin().await?);
    // A rejection is an error, so `?` rolls the transaction back.
    let receipts = engine
        .write_in(engine.store().begin_within(&mut tx, &shop).await?, &user, vec![change])
        .await?;
    let upsert = sqlx::query(
        "INSERT INTO price VALUES ($1, $2, $3) ON CONFLICT (shop, product) DO UPDATE SET cents = $3",
    );
    upsert.bind(shop.as_str()).bind(product).bind(cents).execute(&mut *tx).await?;
    tx.commit().await?;
    engine.announce(&shop, receipts[0].sequence);
    Ok(StatusCode::NO_CONTENT)
}

#[tokio::main]
async fn main() -> Result<(), Source> {
    let [_, database, address] = <[String; 3]>::try_from(Vec::from_iter(std::env::args()))
        .map_err(|_| "usage: invoices DATABASE_URL ADDRESS")?;
    let pool = PgPool::connect(&database).await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    let store = SqlStore::on_pool_with_hook(pool.clone(), Invoices);
    store.migrate().await?;

    let sessions = Sessions(pool);
    let server = Server::new(Engine::new(store, system_environment()), sessions.clone());
    let price = async |State(app), Path((product, cents)), headers| {
        set_price(app, headers, product, cents).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let app = Router::new()
        .route("/prices/{product}/{cents}", put(price))
        .with_state((server.clone(), sessions))
        .nest("/sync", server.router());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("{}", serde_json::json!({"listening": format!("http://{}", listener.local_addr()?)}));
    Ok(axum::serve(listener, app).await?)
}
