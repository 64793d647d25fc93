//! Tokens of an identity provider, which is a mock on loopback.

use std::sync::{Arc, Mutex};

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use crate::harness::{CliHarness, wait_until};

struct Key(&'static str, EncodingKey);

impl Key {
    fn new(id: &'static str) -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self(id, EncodingKey::from_ec_der(&pair.serialize_der()))
    }

    fn public(&self) -> Value {
        let mut key = Jwk::from_encoding_key(&self.1, Algorithm::ES256).unwrap();
        key.common.key_id = Some(self.0.into());
        json!({"keys": [{"kty": 7}, key]})
    }

    fn sign(&self, algorithm: Algorithm, changes: Value) -> String {
        let exp = jsonwebtoken::get_current_timestamp() + 600;
        let mut claims = json!({"sub": "ana", "iss": "id", "aud": "tasks", "exp": exp, "orgs": [7, "x"], "spaces": ["s"]});
        let map = claims.as_object_mut().unwrap();
        map.extend(changes.as_object().unwrap().clone());
        map.retain(|_, value| !value.is_null());
        let header = Header { kid: Some(self.0.into()), ..Header::new(algorithm) };
        jsonwebtoken::encode(&header, &claims, &self.1).unwrap()
    }

    fn token(&self) -> String {
        self.sign(Algorithm::ES256, json!({}))
    }
}

/// The provider's response (`None` during an outage), and its request count.
type Published = Arc<Mutex<(Option<Value>, usize)>>;

fn start(key: &Key) -> (CliHarness, Published) {
    let (mock, published) = (
        tiny_http::Server::http("127.0.0.1:0").unwrap(),
        Arc::new(Mutex::new((Some(key.public()), 0))),
    );
    let harness = CliHarness::configured(&format!(
        "[auth]\njwks_url = 'http://{}'\nissuer = 'id'\naudience = 'tasks'
         spaces = ['user:{{sub}}', 'org:{{orgs}}', 'team:{{absent}}']",
        mock.server_addr()
    ));
    let served = published.clone();
    std::thread::spawn(move || {
        for request in mock.incoming_requests() {
            let (keys, count) = &mut *served.lock().unwrap();
            *count += 1;
            let answer = tiny_http::Response::from_string(json!(keys).to_string());
            _ = request.respond(answer.with_status_code(if keys.is_some() { 200 } else { 502 }));
        }
    });
    (harness, published)
}

fn status(harness: &CliHarness, token: &str, space: &str) -> u16 {
    harness.call("pull", token, json!({"space": space, "device": "d", "views": []})).0
}

#[test]
fn only_a_current_token_of_the_provider_for_this_audience_is_served_its_derived_spaces() {
    let key = Key::new("first");
    let (harness, _) = start(&key);
    let spaces = ["user:ana", "org:7", "org:x", "user:ben", "team:", "s"];
    assert_eq!(
        spaces.map(|space| status(&harness, &key.token(), space)),
        [200, 200, 200, 403, 403, 403]
    );
    assert_eq!(status(&harness, &harness.token("operator", &["--space", "s"]), "s"), 200);

    let now = jsonwebtoken::get_current_timestamp();
    let changed = [
        json!({"exp": now - 2}),
        json!({"exp": null}),
        json!({"nbf": now + 300}),
        json!({"aud": "other"}),
        json!({"aud": null}),
        json!({"iss": "other"}),
        json!({"iss": null}),
        json!({"sub": null}),
    ];
    let public_as_secret =
        Key(key.0, EncodingKey::from_secret(key.public().to_string().as_bytes()).unwrap());
    let others = [
        Key::new(key.0).token(),
        public_as_secret.sign(Algorithm::HS256, json!({})),
        // The header says that the algorithm is `none`.
        format!("eyJhbGciOiJub25lIn0.{}.", key.token().split('.').nth(1).unwrap()),
    ];
    for token in changed.map(|it| key.sign(Algorithm::ES256, it)).iter().chain(&others) {
        assert_eq!(status(&harness, token, "user:ana"), 401, "{token}");
    }
}

#[test]
fn known_keys_serve_through_an_outage_and_a_rotation_is_followed() {
    let (old, new) = (Key::new("old"), Key::new("new"));
    let (harness, published) = start(&old);
    let (status, start) =
        (|key: &Key| status(&harness, &key.token(), "user:ana"), std::time::Instant::now());
    assert_eq!((status(&old), status(&new)), (200, 401));
    published.lock().unwrap().0 = None;
    wait_until(|| status(&new) == 503);
    assert_eq!(status(&old), 200);
    published.lock().unwrap().0 = Some(new.public());
    wait_until(|| status(&new) == 200);
    assert_eq!(status(&old), 401);
    assert!(published.lock().unwrap().1 as u64 <= 1 + start.elapsed().as_secs() / 2);
}
