//! The protocol as an OpenAPI document, made from the types that the server reads and writes.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use sync_core::{Envelope, Pull, PullReply, Push, PushReply};

fn call<Request: JsonSchema, Reply: JsonSchema>(
    schemas: &mut SchemaGenerator,
    name: &str,
    summary: &str,
) -> Value {
    let answer =
        json!({"application/json": {"schema": schemas.subschema_for::<Envelope<Reply>>()}});
    json!({"post": {
        "operationId": name,
        "summary": summary,
        "parameters": [{
            "name": "request", "in": "query", "schema": {"type": "string"},
            "description": "A fresh random text. Only a response that repeats it is the server's own.",
        }],
        "requestBody": {
            "required": true,
            "content": {"application/json": {"schema": schemas.subschema_for::<Request>()}},
        },
        "responses": {
            "200": {"description": "It has a `result`.", "content": answer},
            "default": {"description": "It has an `error`.", "content": answer},
        },
    }})
}

pub(crate) fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let schemas = &mut settings.into_generator();
    json!({
        "openapi": "3.1.0",
        "info": {"title": "The sync protocol", "version": "1"},
        "security": [{"token": []}],
        "paths": {
            "/v1/push": call::<Push, PushReply>(schemas, "push", "Decide a batch of writes"),
            "/v1/pull": call::<Pull, PullReply>(schemas, "pull", "Get the next page of each view"),
        },
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}},
            "schemas": schemas.take_definitions(true),
        },
    })
}
